//! `applyonce compact`, which returns unused space to the file system.

use std::fmt;

use applyonce::Compaction;
use indicatif::HumanBytes;
use serde::Serialize;

use crate::error::Result;
use crate::output::Output;
use crate::store::ExistingStore;
use crate::{closing, progress};

/// Return a store's unused space to the file system
///
/// It collects, prunes the log to its retention, completes pending purges and rewrites the engine's
/// files, so it needs space for a second copy of the live records.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: ExistingStore,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let store = self.store.open()?;
        let spinner = progress::start_spinner("compacting");
        let compaction = store.compact()?;
        drop(spinner);
        closing::close_and_report(store, Report(compaction), output)
    }
}

#[derive(Serialize)]
struct Report(Compaction);

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let before = HumanBytes(self.0.bytes_before);
        let after = HumanBytes(self.0.bytes_after);
        write!(f, "compacted the store from {before} to {after}")
    }
}
