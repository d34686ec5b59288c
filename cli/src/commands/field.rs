//! `applyonce field`, which streams one field's bytes into or out of a store.

use std::io::{self, BufRead, IsTerminal};
use std::path::PathBuf;

use applyonce::{Limits, Op, Patch, Write};

use crate::error::{Error, Result};
use crate::input::{Input, TERMINAL_REASON};
use crate::output::{Output, format_record_key};
use crate::record::{self, RecordArgs};
use crate::store::{CreatableStore, ExistingStore};

/// Stream one field's bytes into or out of a store
#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    Get(GetArgs),
    Put(PutArgs),
}

/// Write a field's bytes to standard output; for any other value, its JSON text
#[derive(clap::Args)]
struct GetArgs {
    #[command(flatten)]
    store: ExistingStore,
    #[command(flatten)]
    record: RecordArgs,
    /// The field's name
    field: String,
}

/// Set a field to the bytes of a file, as a local write that keeps the other fields
#[derive(clap::Args)]
struct PutArgs {
    #[command(flatten)]
    store: CreatableStore,
    #[command(flatten)]
    record: RecordArgs,
    /// The field's name
    field: String,
    /// The file to read; - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        match self.action {
            Action::Get(args) => args.run(output),
            Action::Put(args) => args.run(output),
        }
    }
}

impl GetArgs {
    fn run(self, output: &mut Output) -> Result {
        if io::stdout().is_terminal() {
            return Err(Error::unusable("standard output", "it is a terminal; redirect it"));
        }
        let key = self.record.decode_key()?;
        let store = self.store.open()?;
        let record = store.get(&self.record.table, &key)?;
        let Some(mut reader) = record.open_field(&self.field) else {
            let record_key = format_record_key(&self.record.table, &key);
            let state = record.state().name();
            return Err(Error::NoField { record_key, state, field: self.field });
        };
        loop {
            let chunk = reader.fill_buf().map_err(Error::in_file(store.path().display()))?;
            let byte_count = chunk.len();
            if byte_count == 0 {
                return Ok(());
            }
            output.write_binary(chunk)?;
            reader.consume(byte_count);
        }
    }
}

impl PutArgs {
    fn run(self, output: &mut Output) -> Result {
        let table = &self.record.table;
        let key = self.record.decode_key()?;
        // Checked first, so that a refused write does not create a store.
        let names_only = Patch::new().unset(&self.field);
        Limits::default().check_write(&Write::new(table, &key, Op::Patch(names_only.as_ref())))?;
        let input = Input::new(&self.file)?;
        if input.is_terminal() {
            return Err(Error::unusable(input, TERMINAL_REASON));
        }

        let store = self.store.open()?;
        let value = store.stage_value(input.open_binary()?)?;
        record::commit_draft(
            store,
            |draft| draft.set_staged(table, key, &self.field, value),
            output,
        )
    }
}
