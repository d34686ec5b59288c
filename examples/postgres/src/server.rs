//! The queries and replication commands that the follower sends to PostgreSQL.

use std::time::SystemTime;

use pg_walstream::{Lsn, parse_lsn, quote_ident, quote_literal, system_time_to_postgres_timestamp};

use crate::commit::Commit;
use crate::connection::{ConnectionStrings, Upstream, open_connection};
use crate::error::{Error, Result};
use crate::libpq::{Connection, TextRow};
use crate::retry;
use crate::table::{Catalog, Storage, Table};

/// Prepares the statement that [`query_tables`] executes.
pub const PREPARE_TABLES: &str = concat!("PREPARE tables (name) AS\n", include_str!("tables.sql"));
const UNDEFINED_OBJECT: &str = "42704";

/// A connection for queries, and one for replication.
pub struct Server<'a> {
    pub upstream: &'a Upstream,
    pub connection_strings: ConnectionStrings,
    query_connection: Connection,
    pub replication_connection: Connection,
    /// Identifies the WAL, the publication and the slot. It is stored, so its format is fixed.
    pub identity: String,
    /// The end of the flushed WAL at the time of connecting.
    pub flush_lsn: u64,
}

impl<'a> Server<'a> {
    pub fn connect(upstream: &'a Upstream) -> Result<Self> {
        let connection_strings = upstream.resolve_connection_strings()?;
        let mut query_connection = open_connection(&connection_strings.query)?;
        query_connection.execute(PREPARE_TABLES)?;

        let mut replication_connection = open_connection(&connection_strings.replication)?;
        let [system, timeline, flush_lsn, database] =
            require_first_row(replication_connection.execute("IDENTIFY_SYSTEM")?)?;
        let Upstream { publication, slot, .. } = upstream;
        let identity = format!(
            "publication {publication:?} through slot {slot:?} of database {database:?}, \
             on timeline {timeline} of system {system}"
        );
        Ok(Self {
            upstream,
            connection_strings,
            query_connection,
            replication_connection,
            identity,
            flush_lsn: parse_lsn(&flush_lsn)?,
        })
    }

    /// Reads the publication's current tables.
    pub fn read_catalog(&mut self) -> Result<Catalog> {
        self.validate_publication()?;
        let mut catalog = query_tables(&mut self.query_connection, &self.upstream.publication)?;
        catalog.flush_lsn = parse_lsn(&self.query_value("SELECT pg_current_wal_flush_lsn()")?)?;
        Ok(catalog)
    }

    fn validate_publication(&mut self) -> Result {
        let name = &self.upstream.publication;
        let options = self.query_connection.execute(&format!(
            "SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate, pubviaroot
             FROM pg_publication WHERE pubname = {}",
            quote_literal(name)?
        ))?;
        let reason = match get_first_row(options) {
            None => "does not exist",
            Some([publishes_all, _]) if publishes_all != "t" => "must publish every kind of change",
            Some([_, via_root]) if via_root == "t" => "sets publish_via_partition_root",
            Some(_) => return Ok(()),
        };
        Err(Error::Publication { name: name.clone(), reason })
    }

    /// Reads the time at which the server process started.
    pub fn read_start_time(&mut self) -> Result<String> {
        self.query_value("SELECT pg_postmaster_start_time()")
    }

    /// Whether `table` has a row that the transaction `xid` wrote, or that cannot be ruled out.
    pub fn may_have_rows_of(&mut self, table: &Table, xid: u32) -> Result<bool> {
        let query = format!("SELECT EXISTS (SELECT FROM ONLY {} WHERE xmin = '{xid}')", table.name);
        match self.query_value(&query) {
            Err(error) if retry::is_transient(&error) => Err(error),
            // For example, the role may read only some columns.
            result => Ok(!result.is_ok_and(|exists| exists == "f")),
        }
    }

    fn query_value(&mut self, query: &str) -> Result<String> {
        let [value] = require_first_row(self.query_connection.execute(query)?)?;
        Ok(value)
    }

    /// Reads the lowest LSN from which the slot can resume, or `None` if it does not exist. For a
    /// slot that has lost its WAL this is `u64::MAX`.
    pub fn read_slot_lsn(&mut self) -> Result<Option<u64>> {
        let slot = self.query_connection.execute(&format!(
            "SELECT database = current_database(), wal_status, coalesce(confirmed_flush_lsn, '0/0')
             FROM pg_replication_slots WHERE slot_name = {}",
            quote_literal(&self.upstream.slot)?
        ))?;
        let Some([is_in_database, wal_status, confirmed_lsn]) = get_first_row(slot) else {
            return Ok(None);
        };
        if is_in_database != "t" {
            return Err(self.reject_slot("is not this database's; choose another with --slot"));
        }
        if wal_status == "lost" {
            return Ok(Some(u64::MAX));
        }
        Ok(Some(parse_lsn(&confirmed_lsn)?))
    }

    /// Returns the slot's confirmed LSN. Fails unless it can send every commit from `resume_lsn` on.
    pub fn check_slot(&mut self, resume_lsn: u64) -> Result<u64> {
        match self.read_slot_lsn()? {
            Some(slot_lsn) if slot_lsn <= resume_lsn => Ok(slot_lsn),
            Some(_) => Err(self.reject_slot(
                "is past changes that the store lacks: the store was restored, another client \
                 read the slot, or the server dropped its WAL; run once with --recopy",
            )),
            None => Err(self.reject_slot("is missing; run once with --recopy")),
        }
    }

    pub fn reject_slot(&self, reason: &'static str) -> Error {
        Error::Slot { name: self.upstream.slot.clone(), reason }
    }

    /// Drops the slot if it exists, creates it, and returns its start LSN.
    pub fn recreate_slot(&mut self) -> Result<u64> {
        let slot = quote_ident(&self.upstream.slot)?;
        if self.read_slot_lsn()?.is_some() {
            match self.replication_connection.execute(&format!("DROP_REPLICATION_SLOT {slot}")) {
                Ok(_) => {}
                // The server itself drops a slot whose creator was killed during the creation.
                Err(error) if error.sqlstate() == Some(UNDEFINED_OBJECT) => {}
                Err(error) => return Err(error.into()),
            }
        }
        let command =
            format!("CREATE_REPLICATION_SLOT {slot} LOGICAL pgoutput (SNAPSHOT 'nothing')");
        let [_, start_lsn] = require_first_row(self.replication_connection.execute(&command)?)?;
        Ok(parse_lsn(&start_lsn)?)
    }

    /// Decodes the slot's unconfirmed transactions without consuming them, and returns the last one
    /// that commits before `end_lsn`.
    pub fn peek_last_commit(&mut self, end_lsn: u64) -> Result<Option<Commit>> {
        // A Begin message is 'B', the commit LSN, the commit time and the xid, in big-endian order.
        let message = self.query_value(&format!(
            r#"SELECT max(encode(data, 'hex') COLLATE "C")
               FROM pg_logical_slot_peek_binary_changes(
                   {}, '{}', NULL, 'proto_version', '1', 'publication_names', {})
               WHERE get_byte(data, 0) = ascii('B') AND substr(data, 2, 8) < int8send({end_lsn})"#,
            quote_literal(&self.upstream.slot)?,
            Lsn::new(end_lsn),
            quote_literal(&quote_ident(&self.upstream.publication)?)?,
        ))?;
        if message.is_empty() {
            return Ok(None);
        }
        let parse_field = |range| {
            let digits: &str = message.get(range).unwrap_or_default();
            u64::from_str_radix(digits, 16).map_err(|_| Error::Malformed("Begin message"))
        };
        Ok(Some(Commit::new(parse_field(2..18)?, parse_field(18..34)?.cast_signed())))
    }

    /// Requests every commit from `resume_lsn` on.
    pub fn start_replication(&mut self, resume_lsn: u64) -> Result {
        let Upstream { publication, slot, .. } = self.upstream;
        self.replication_connection.execute(&format!(
            "START_REPLICATION SLOT {} LOGICAL {} (proto_version '1', publication_names '{}')",
            quote_ident(slot)?,
            Lsn::new(resume_lsn),
            // The replication grammar has no escape strings, which `quote_literal` can return.
            quote_ident(publication)?.replace('\'', "''"),
        ))?;
        // The server skips what another client has confirmed. Check again while holding the slot.
        self.check_slot(resume_lsn)?;
        Ok(())
    }

    /// Sends a standby status update that reports `durable_lsn` as written, flushed and applied.
    pub fn confirm_lsn(&mut self, durable_lsn: u64) -> Result {
        let mut message = vec![b'r'];
        message.extend(durable_lsn.to_be_bytes().repeat(3));
        message.extend(system_time_to_postgres_timestamp(SystemTime::now()).to_be_bytes());
        // No reply is requested.
        message.push(0);
        Ok(self.replication_connection.send_message(&message)?)
    }
}

/// Reads the tables of `publication`, and leaves `flush_lsn` at 0. Requires [`PREPARE_TABLES`].
pub fn query_tables(connection: &mut Connection, publication: &str) -> Result<Catalog> {
    let mut catalog = Catalog::default();
    for row in connection.execute(&format!("EXECUTE tables ({})", quote_literal(publication)?))? {
        let [json, file_node, xmin] = take_columns(row);
        let table = Table::from_json(json.as_bytes())?;
        let parse = |text: String| text.parse().map_err(|_| Error::Malformed("pg_class row"));
        let storage = Storage { file_node: parse(file_node)?, xmin: parse(xmin)? };
        catalog.storage.insert(table.name.clone(), storage);
        catalog.tables.insert(table.name.clone(), table);
    }
    Ok(catalog)
}

/// The first `N` values of `row`.
pub fn take_columns<const N: usize>(row: TextRow) -> [String; N] {
    let mut values = row.into_iter();
    std::array::from_fn(|_| values.next().unwrap_or_default())
}

fn get_first_row<const N: usize>(rows: Vec<TextRow>) -> Option<[String; N]> {
    rows.into_iter().next().map(take_columns)
}

pub fn require_first_row<const N: usize>(rows: Vec<TextRow>) -> Result<[String; N]> {
    get_first_row(rows).ok_or(Error::Malformed("query result: expected one row"))
}
