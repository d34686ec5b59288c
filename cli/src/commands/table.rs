//! `applyonce table`, which lists and drops tables, and shows and sets their options.

use std::fmt;

use applyonce::{Limits, Op, TableOptions, Write};
use applyonce_server::client::{Method, encode_component};
use applyonce_server::config::BuiltInMerge;
use applyonce_server::tables::{TableList, TableStatus};
use indicatif::HumanBytes;
use serde::Serialize;

use crate::error::Result;
use crate::output::Output;
use crate::source::{Source, StoreOrNode};
use crate::store::CreatableStore;
use crate::{closing, record};

/// List and drop tables, and show and set their options
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List the tables that have records or options
    List(StoreOrNode),
    /// Show one table's options
    Show(Table),
    /// Change a table's options in this store; the others stay as they are
    ///
    /// Give every replica the same --update-only, --merge, --stub-fields and --cache. A change that
    /// would alter existing records is refused. A node takes its options from the [tables] section of
    /// its config.
    Set(SetArgs),
    /// Delete all records of a table, with a truncate that replicates
    ///
    /// The table's options and index declarations stay.
    Drop(Table),
}

#[derive(clap::Args)]
struct Table {
    #[command(flatten)]
    source: StoreOrNode,
    /// The table's name
    table: String,
}

#[derive(clap::Args)]
struct SetArgs {
    #[command(flatten)]
    store: CreatableStore,
    /// The table's name
    table: String,
    #[command(flatten)]
    changes: OptionChanges,
}

#[derive(clap::Args)]
#[group(required = true)]
struct OptionChanges {
    /// A patch changes only a record that exists
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    update_only: Option<bool>,
    /// Record each change with the old and the new record, for `changes`
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    capture_changes: Option<bool>,
    /// The function for `merge` edits
    #[arg(long, value_name = "FUNCTION")]
    merge: Option<BuiltInMerge>,
    /// Remove the merge function
    #[arg(long, conflicts_with = "merge")]
    no_merge: bool,
    /// The fields that every node holds, also outside a record's residency and after an eviction
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    stub_fields: Option<Vec<String>>,
    /// Remove the stub fields
    #[arg(long, conflicts_with = "stub_fields")]
    no_stub_fields: bool,
    /// The bodies are copies of data that lives elsewhere, so eviction may drop the last one
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true")]
    cache: Option<bool>,
    /// Evict the least recently used fills, and the bodies of a cache, above this disk space
    #[arg(long, value_name = "BYTES")]
    budget_bytes: Option<u64>,
    /// Remove the budget
    #[arg(long, conflicts_with = "budget_bytes")]
    no_budget: bool,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        match self.action {
            Action::List(source) => list_tables(&source, output),
            Action::Show(table) => table.show_options(output),
            Action::Set(args) => args.set_options(output),
            Action::Drop(table) => table.drop_records(output),
        }
    }
}

fn list_tables(source: &StoreOrNode, output: &mut Output) -> Result {
    let list = match source.open()? {
        Source::Store(store) => TableList::read(&store.view())?,
        Source::Node(client) => client.get_json("/v1/tables")?,
    };
    list.tables.into_iter().try_for_each(|status| output.write_report(&TableReport(status)))
}

impl Table {
    fn open(&self) -> Result<Source> {
        Limits::check_name("table name", &self.table)?;
        self.source.open()
    }

    fn build_path(&self) -> String {
        format!("/v1/tables/{}", encode_component(&self.table))
    }

    fn show_options(&self, output: &mut Output) -> Result {
        let status = match self.open()? {
            Source::Store(store) => TableStatus::read(&store.view(), &self.table)?,
            Source::Node(client) => client.get_json(&self.build_path())?,
        };
        output.write_report(&TableReport(status))
    }

    fn drop_records(&self, output: &mut Output) -> Result {
        match self.open()? {
            Source::Store(store) => {
                record::commit_write(store, Write::new(&self.table, &[], Op::Truncate), output)
            }
            Source::Node(client) => {
                let response = client.open_response(Method::DELETE, &self.build_path())?;
                output.write_report(&record::QuorumReport(client.parse_json(response)?))
            }
        }
    }
}

impl SetArgs {
    fn set_options(self, output: &mut Output) -> Result {
        Limits::check_name("table name", &self.table)?;
        let store = self.store.open()?;
        let stored = store.view().table_options()?.remove(&self.table).unwrap_or_default();
        store.set_table_options(&self.table, self.changes.apply_to(stored))?;
        let status = TableStatus::read(&store.view(), &self.table)?;
        closing::finish_write(store, TableReport(status), output)
    }
}

impl OptionChanges {
    fn apply_to(&self, stored: TableOptions) -> TableOptions {
        let is_update_only = self.update_only.unwrap_or(stored.is_update_only());
        let captures_changes = self.capture_changes.unwrap_or(stored.captures_changes());
        let is_cache = self.cache.unwrap_or(stored.is_cache());
        let budget_bytes =
            if self.no_budget { None } else { self.budget_bytes.or(stored.get_budget_bytes()) };
        let stub_fields = match &self.stub_fields {
            Some(names) => names.clone(),
            None if self.no_stub_fields => Vec::new(),
            None => stored.get_stub_fields().map(String::from).collect(),
        };
        let options = match self.merge {
            Some(function) => stored.merge(function.into()),
            None if self.no_merge => TableOptions::new(),
            None => stored,
        };
        options
            .set_update_only(is_update_only)
            .set_capture_changes(captures_changes)
            .stub_fields(stub_fields)
            .set_cache(is_cache)
            .set_budget_bytes(budget_bytes)
    }
}

#[derive(Serialize)]
struct TableReport(TableStatus);

impl fmt::Display for TableReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let TableStatus {
            table,
            has_records,
            update_only,
            capture_changes,
            merge,
            stub_fields,
            cache,
            budget_bytes,
        } = &self.0;
        let details = [
            (!has_records).then(|| "no records".to_owned()),
            update_only.then(|| "update-only".to_owned()),
            capture_changes.then(|| "captures changes".to_owned()),
            merge.as_ref().map(|name| format!("merge function {name:?}")),
            (!stub_fields.is_empty()).then(|| format!("stub fields {stub_fields:?}")),
            cache.then(|| "cache".to_owned()),
            budget_bytes.map(|bytes| format!("budget {}", HumanBytes(bytes))),
        ];
        let details = Vec::from_iter(details.into_iter().flatten());
        write!(f, "{table:?}")?;
        if details.is_empty() { Ok(()) } else { write!(f, ": {}", details.join(", ")) }
    }
}
