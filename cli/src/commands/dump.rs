//! `applyonce dump`, which prints every record.

use crate::error::Result;
use crate::output::Output;
use crate::progress;
use crate::store::ExistingStore;

/// Print every record as a JSON line, in byte order of table and key
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: ExistingStore,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let store = self.store.open()?;
        for record in progress::start_line_counter().wrap_iter(store.view().records()) {
            let record = record?;
            output.write_record(&record)?;
        }
        Ok(())
    }
}
