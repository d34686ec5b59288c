//! `applyonce backup`, which writes a backup.

use crate::error::Result;
use crate::export::LabelledExport;
use crate::output::Output;

/// Write a backup: the records, log, hook rows, cursors and forget requests
///
/// A later purge does not erase a backup. Certificates list it as a copy that is not erased.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    export: LabelledExport,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        self.export.run(output, "/v1/backup", |store, label, out| store.backup(label, out))
    }
}
