//! `applyonce get`, which prints one record.

use crate::error::Result;
use crate::output::Output;
use crate::record::RecordArgs;
use crate::store::ExistingStore;

/// Print one record, with its state
///
/// The state is absent, live, stub, relocated, expired, deleted or forgotten. The exit status is 0
/// for all of them.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: ExistingStore,
    #[command(flatten)]
    record: RecordArgs,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let record = self.store.open()?.get(&self.record.table, self.record.decode_key()?)?;
        output.write_record(&record)
    }
}
