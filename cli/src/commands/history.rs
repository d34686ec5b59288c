//! `applyonce history`, which prints the logged writes to one record.

use super::log::warn_if_incomplete;
use crate::error::Result;
use crate::output::Output;
use crate::progress;
use crate::record::RecordArgs;
use crate::store::ExistingStore;

/// Print the logged writes to one record as JSON lines, oldest first
///
/// After a forget it still shows the provenance and the requestor, but no payload.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: ExistingStore,
    #[command(flatten)]
    record: RecordArgs,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let store = self.store.open()?;
        let history = store.history(&self.record.table, &self.record.decode_key()?)?;
        warn_if_incomplete(&store);
        let _spinner = progress::start_spinner("reading the log");
        for logged in history {
            let logged = logged?;
            output.write_line(|out| applyonce_server::json::write_logged(&logged, out))?;
        }
        Ok(())
    }
}
