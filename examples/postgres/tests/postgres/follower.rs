//! Runs the follower as a process, and compares its store with the server.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::PathBuf;

use applyonce::{Store, Value};
use applyonce_tests::{ChildGuard, Engine, spawn_child, wait_until};
use serde_json::Value as Json;
use tempfile::TempDir;

use crate::server::Postgres;

/// With the follower's backoff, this many retries take over 20 seconds.
const MAX_RETRY_COUNT: usize = 8;

/// Each table's rows as JSON objects whose values are text.
type RowsByTable = BTreeMap<String, Vec<String>>;

pub struct Follower<'a> {
    pub server: &'a Postgres,
    directory: TempDir,
    pub connection: String,
    pub publication: String,
}

impl<'a> Follower<'a> {
    pub fn new(server: &'a Postgres) -> Self {
        Self {
            server,
            directory: tempfile::tempdir().unwrap(),
            connection: server.get_connection_string(),
            publication: "everything".into(),
        }
    }

    pub fn get_store_path(&self) -> PathBuf {
        self.directory.path().join("store")
    }

    pub fn open_store(&self) -> Store {
        Store::builder(self.get_store_path()).manual_maintenance().open_existing().unwrap()
    }

    pub fn spawn(&self, options: &[&str]) -> ChildGuard {
        let mut command =
            self.server.create_client_command(env!("CARGO_BIN_EXE_applyonce-postgres"));
        command.arg(self.get_store_path());
        command.args([&self.connection, "--publication", &self.publication]).args(options);
        let stderr = File::create(self.directory.path().join("stderr")).unwrap();
        spawn_child(command.stderr(stderr))
    }

    /// What the latest process has printed.
    pub fn read_stderr(&self) -> String {
        fs::read_to_string(self.directory.path().join("stderr")).unwrap()
    }

    /// Runs with `--once`, and returns the exit code.
    #[track_caller]
    pub fn run_once(&self, options: &[&str]) -> Option<i32> {
        self.wait_for_exit(&mut self.spawn(&[options, &["--once"]].concat()))
    }

    #[track_caller]
    pub fn wait_for_exit(&self, process: &mut ChildGuard) -> Option<i32> {
        let status = wait_until("the follower exits", || {
            let stderr = self.read_stderr();
            assert!(stderr.matches("warning:").count() < MAX_RETRY_COUNT, "retry loop: {stderr}");
            process.try_wait().unwrap()
        });
        status.code()
    }

    /// Catches up, and asserts that the store equals the server. Returns whether it copied a table.
    #[track_caller]
    pub fn catch_up(&self, options: &[&str]) -> bool {
        assert_eq!(self.run_once(options), Some(0), "{}", self.read_stderr());
        self.assert_equal();
        self.read_stderr().contains("copying")
    }

    #[track_caller]
    pub fn assert_fails(&self, options: &[&str], expected_message: &str) {
        assert_eq!(self.run_once(options), Some(1), "{}", self.read_stderr());
        self.assert_printed(expected_message);
    }

    #[track_caller]
    pub fn assert_printed(&self, expected_message: &str) {
        let stderr = self.read_stderr();
        assert!(stderr.contains(expected_message), "expected {expected_message:?} in: {stderr}");
    }

    /// Waits until `condition` holds, and asserts that `process` keeps running.
    #[track_caller]
    pub fn run_until(&self, process: &mut ChildGuard, mut condition: impl FnMut() -> bool) {
        wait_until("the follower progresses", || {
            assert_eq!(process.try_wait().unwrap(), None, "{}", self.read_stderr());
            condition()
        });
    }

    /// Spawns the follower, and waits until it has started replication.
    #[track_caller]
    pub fn start_following(&self) -> ChildGuard {
        let mut process = self.spawn(&[]);
        self.run_until(&mut process, || self.read_stderr().contains("following"));
        process
    }

    /// Waits until the slot is confirmed up to the current end of the WAL.
    #[track_caller]
    pub fn wait_for_confirmation(&self, process: &mut ChildGuard) {
        let end_lsn = self.server.run_sql("SELECT pg_current_wal_flush_lsn()");
        let query = format!(
            "SELECT confirmed_flush_lsn >= '{end_lsn}' FROM pg_replication_slots WHERE NOT temporary"
        );
        self.run_until(process, || self.server.run_sql(&query) == "t");
    }

    /// Compares every row of every table.
    #[track_caller]
    pub fn assert_equal(&self) {
        let mut stored = self.read_stored_rows();
        let mut published = self.read_published_rows();
        assert_eq!(Vec::from_iter(stored.keys()), Vec::from_iter(published.keys()));
        for ((table, actual_rows), expected_rows) in stored.iter_mut().zip(published.values_mut()) {
            actual_rows.sort();
            expected_rows.sort();
            for (actual, expected) in actual_rows.iter().zip(&*expected_rows) {
                assert!(
                    actual == expected,
                    "{table} has {actual:.500} in the store, and {expected:.500} on the server"
                );
            }
            assert_eq!(actual_rows.len(), expected_rows.len(), "row count of {table}");
        }
    }

    pub fn read_stored_rows(&self) -> RowsByTable {
        let mut tables = RowsByTable::new();
        for record in self.open_store().view().records().map(Result::unwrap) {
            let fields = record.fields().unwrap();
            let row = Json::from_iter(fields.iter().map(|(name, value)| (name, to_text(&value))));
            tables.entry(record.table().to_owned()).or_default().push(row.to_string());
        }
        tables
    }

    /// The first query generates the second, which selects the rows of every published table.
    fn read_published_rows(&self) -> RowsByTable {
        let query = self.server.run_sql(&format!(
            "SELECT string_agg(format(
                 'SELECT jsonb_build_array(%L, jsonb_object(%L, ARRAY[%s])) FROM ONLY %1$s WHERE %4$s',
                 format('%I.%I', schemaname, tablename), names, cells, coalesce(rowfilter, 'true')
             ), ' UNION ALL ')
             FROM pg_publication_tables, LATERAL (
                 SELECT array_agg(attname), string_agg(format(
                     'CASE num_nulls(%I) WHEN 0 THEN concat(%1$I) END', attname), ',')
                 FROM pg_attribute
                 WHERE attrelid = format('%I.%I', schemaname, tablename)::regclass
                     AND attname = ANY (attnames)
                     AND (attgenerated = '' OR current_setting('server_version_num')::int >= 180000)
             ) AS columns (names, cells)
             WHERE pubname = $name${}$name$",
            self.publication
        ));
        let lines =
            self.server.run_transactions(&["SET DateStyle = ISO; SET TimeZone = UTC", &query]);
        let mut tables = RowsByTable::new();
        for line in lines.lines() {
            let (table, row): (String, Json) = serde_json::from_str(line).unwrap();
            tables.entry(table).or_default().push(row.to_string());
        }
        tables
    }
}

pub fn format_engine_option(engine: Engine) -> String {
    format!("--engine={}", engine.name())
}

/// PostgreSQL's text for a stored value, or `None` for NULL.
fn to_text(value: &Value) -> Option<String> {
    match value {
        Value::Int(number) => Some(number.to_string()),
        Value::Json(json) if json == "null" => None,
        Value::Json(json) if json == "true" || json == "false" => Some(json[..1].into()),
        other => Some(other.as_str().unwrap().into()),
    }
}
