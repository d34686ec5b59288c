//! `applyonce status`, which shows the status of a store or a node.

mod cluster;
mod store;

use crate::error::Result;
use crate::output::Output;
use crate::source::{Source, StoreOrNode};

/// Show a store's node, engine, log, retention, horizon, pending forgets and receipts
///
/// For a running node it first shows each peer's lag, and what blocks the horizon or a forget.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: StoreOrNode,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        match self.source.open()? {
            Source::Store(store) => output.write_report(&store::Report(&store.status()?)),
            Source::Node(client) => {
                output.write_report(&cluster::Report(client.get_json("/v1/status")?))
            }
        }
    }
}
