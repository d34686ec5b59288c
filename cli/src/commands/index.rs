//! `applyonce index`, which manages and reads a store's indexes.

use std::fmt;

use applyonce::index::{Index, IndexStatus};
use applyonce_server::index::{IndexConfig, IndexQuery, parse_value};
use applyonce_server::json::write_violation;
use serde::Serialize;

use crate::error::{Error, Result};
use crate::output::Output;
use crate::store::{CreatableStore, ExistingStore};
use crate::{closing, progress};

/// Create, drop, list or read indexes, which find a table's records by their fields
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Create and build an index, or finish its build; every later write maintains it
    Create(CreateArgs),
    /// Drop an index, and delete its entries
    Drop(NamedIndex),
    /// List the indexes
    List(ExistingStore),
    /// Print the matching records as JSON lines, in the index's order
    ///
    /// Values are JSON, so a string needs its quotes: --equal '"Oslo"' --from 18
    Lookup(LookupArgs),
    /// Print each set of duplicates in a unique index as a JSON line; exit 1 if there is one
    Violations(NamedIndex),
}

#[derive(clap::Args)]
struct CreateArgs {
    #[command(flatten)]
    store: CreatableStore,
    /// The index's name
    name: String,
    /// The table whose records it holds
    table: String,
    /// The fields that it sorts by, most significant first
    #[arg(value_name = "FIELD", required = true)]
    fields: Vec<String>,
    /// Refuse a local write that makes a duplicate; `apply` and `import` are never refused
    #[arg(long)]
    unique: bool,
    /// Index each element of an array; the index must have one field, and cannot be unique
    #[arg(long)]
    multi_entry: bool,
}

#[derive(clap::Args)]
struct NamedIndex {
    #[command(flatten)]
    store: ExistingStore,
    /// The index's name
    name: String,
}

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
struct LookupArgs {
    #[command(flatten)]
    index: NamedIndex,
    /// The value of the first field; repeat it for each further field
    #[arg(long, value_name = "JSON")]
    equal: Vec<String>,
    /// The lowest value of the next field
    #[arg(long, value_name = "JSON")]
    from: Option<String>,
    /// The value that the next field must be below
    #[arg(long, value_name = "JSON")]
    to: Option<String>,
    /// The highest value of the next field
    #[arg(long, value_name = "JSON", conflicts_with = "to")]
    through: Option<String>,
    /// The string or bytes that the next field begins with
    #[arg(long, value_name = "JSON")]
    prefix: Option<String>,
    /// Print in descending order
    #[arg(long)]
    reverse: bool,
    /// Print at most this many records
    #[arg(long, value_name = "COUNT")]
    limit: Option<usize>,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        match self.action {
            Action::Create(args) => args.create_index(output),
            Action::Drop(index) => index.drop_index(output),
            Action::List(store) => {
                let indexes = store.open()?.view().indexes()?;
                indexes.iter().try_for_each(|status| output.write_report(&IndexLine(status)))
            }
            Action::Lookup(args) => args.print_records(output),
            Action::Violations(index) => index.print_violations(output),
        }
    }
}

impl CreateArgs {
    fn create_index(self, output: &mut Output) -> Result {
        let Self { store, name, table, fields, unique, multi_entry } = self;
        let index = IndexConfig { table, fields, unique, multi_entry }.build_index(&name);
        // Checked here too, so that an invalid index does not create a store.
        index.validate()?;
        let store = store.open()?;
        let spinner = progress::start_spinner("building the index");
        store.create_index(index)?;
        let mut violation_count = None;
        if unique {
            let violations = store.view().violations(&name)?;
            let ones = violations.map(|violation| violation.map(|_| 1));
            violation_count = Some(ones.sum::<applyonce::Result<u64>>()?);
        }
        drop(spinner);
        closing::finish_write(
            store,
            CreateReport { index: name, violations: violation_count },
            output,
        )
    }
}

impl NamedIndex {
    fn drop_index(self, output: &mut Output) -> Result {
        let store = self.store.open()?;
        let spinner = progress::start_spinner("deleting the index's entries");
        if !store.drop_index(&self.name)? {
            return Err(applyonce::Error::UnknownIndex(self.name.into()).into());
        }
        drop(spinner);
        closing::finish_write(store, DropReport { dropped: self.name }, output)
    }

    fn print_violations(self, output: &mut Output) -> Result {
        let store = self.store.open()?;
        let mut result = Ok(());
        for violation in store.view().violations(&self.name).map_err(explain_unfinished)? {
            let violation = violation?;
            result = Err(Error::Message("the index has duplicates"));
            match output.write_line(|out| write_violation(&violation, out)) {
                // A violation sets the exit code even if standard output is closed.
                Err(Error::OutputClosed) => break,
                printed => printed?,
            }
        }
        result
    }
}

impl LookupArgs {
    fn print_records(self, output: &mut Output) -> Result {
        let parse = |option, text: &Option<String>| {
            text.as_ref().map(|text| parse_value(option, text)).transpose()
        };
        let equal = self.equal.iter().map(|text| parse_value("--equal", text));
        let query = IndexQuery {
            equal: equal.collect::<Result<_, _>>()?,
            from: parse("--from", &self.from)?,
            to: parse("--to", &self.to)?,
            through: parse("--through", &self.through)?,
            prefix: parse("--prefix", &self.prefix)?,
            is_reverse: self.reverse,
        };
        let store = self.index.store.open()?;
        let mut scan =
            query.narrow(store.view().index(&self.index.name).map_err(explain_unfinished)?);
        if let Some(limit) = self.limit {
            scan = scan.take(limit);
        }
        for record in progress::start_line_counter().wrap_iter(scan) {
            let record = record?;
            output.write_record(&record)?;
        }
        Ok(())
    }
}

/// A command that only reads runs no maintenance, so a retry would not help.
fn explain_unfinished(error: applyonce::Error) -> Error {
    match error {
        applyonce::Error::IndexNotReady(name) => Error::unusable(
            name,
            "the index's build was interrupted; repeat `applyonce index create` to finish it",
        ),
        error => error.into(),
    }
}

/// An index as `index list` and `status` print it.
#[derive(Serialize)]
pub struct IndexLine<'a>(pub &'a IndexStatus);

impl fmt::Display for IndexLine<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Index { name, table, fields, is_unique, is_multi_entry, .. } = &self.0.index;
        let unique = if *is_unique { ", unique" } else { "" };
        let multi_entry = if *is_multi_entry { ", multi-entry" } else { "" };
        let unfinished = if self.0.is_ready { "" } else { ", not built yet" };
        write!(f, "{name:?} on table {table:?}, fields {fields:?}{unique}{multi_entry}{unfinished}")
    }
}

#[derive(Serialize)]
struct CreateReport {
    index: String,
    /// How many values of a unique index several records have.
    violations: Option<u64>,
}

impl fmt::Display for CreateReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "index {:?} is ready", self.index)?;
        if let Some(count @ 1..) = self.violations {
            let violations = crate::output::format_count(count, "violation");
            write!(f, ", with {violations}; `applyonce index violations` lists them")?;
        }
        Ok(())
    }
}

#[derive(Serialize)]
struct DropReport {
    dropped: String,
}

impl fmt::Display for DropReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "dropped index {:?}", self.dropped)
    }
}
