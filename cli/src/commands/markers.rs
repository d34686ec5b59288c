//! `applyonce markers`, which writes the forget markers.

use applyonce_server::client::Method;

use crate::error::Result;
use crate::export::Export;
use crate::output::Output;

/// Write the forget markers, for `restore --markers`
///
/// They contain the forgotten keys and their versions, and no payload. Write them again after each
/// forget, and keep them with the backups.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    export: Export,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        self.export
            .run(output, (Method::GET, "/v1/markers"), |store, out| store.export_markers(out))
    }
}
