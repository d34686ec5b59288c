//! `applyonce purge`, which completes physical erasure.

use std::fmt;

use applyonce::{Purge, Store};
use serde::Serialize;

use crate::error::Result;
use crate::output::{Output, format_count};
use crate::store::ExistingStore;
use crate::{closing, progress};

/// Erase all forgotten payloads from the store's files now
///
/// It needs disk space for a second copy of the live records. A failure loses nothing.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: ExistingStore,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let store = self.store.open()?;
        let purges = run_purge(&store)?;
        let purged_forgets =
            purges.iter().map(|purge| purge.last_forget + 1 - purge.first_forget).sum();
        closing::finish_write(store, Report { purged_forgets, purges }, output)
    }
}

pub fn run_purge(store: &Store) -> Result<Vec<Purge>> {
    let _spinner = progress::start_spinner("purging");
    Ok(store.purge()?)
}

#[derive(Serialize)]
struct Report {
    purged_forgets: u64,
    purges: Vec<Purge>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.purged_forgets {
            0 => f.write_str("no forget is pending"),
            count => write!(f, "{} erased from disk", format_count(count, "forget")),
        }
    }
}
