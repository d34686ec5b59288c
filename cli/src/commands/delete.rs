//! `applyonce delete`, which deletes one record.

use applyonce::{Op, Write};

use crate::error::Result;
use crate::output::Output;
use crate::record::{self, RecordArgs};
use crate::store::{ExistingStore, VersionOptions};

/// Delete one record, as a local write
///
/// It leaves a tombstone even on an absent key, so an older write that arrives later is rejected.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: ExistingStore,
    #[command(flatten)]
    record: RecordArgs,
    #[command(flatten)]
    versions: VersionOptions,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let key = self.record.decode_key()?;
        let store = self.store.open_with(|builder| self.versions.configure(builder))?;
        record::commit_write(store, Write::new(&self.record.table, &key, Op::Delete), output)
    }
}
