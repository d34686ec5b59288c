//! `applyonce relocate`, which sets one record's residency.

use applyonce::{Op, Residency, Write};
use applyonce_server::api::ResidencyBody;
use applyonce_server::client::Method;

use crate::error::Result;
use crate::output::Output;
use crate::record::{self, QuorumReport, RecordArgs};
use crate::source::{Source, StoreOrNode};

/// Set the nodes that hold one record's body, as a local write
///
/// In a cluster, the new residents fetch the body, and the other members then drop it.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: StoreOrNode,
    #[command(flatten)]
    record: RecordArgs,
    /// The residents
    #[arg(value_name = "NODE", value_delimiter = ',', required_unless_present = "everywhere")]
    nodes: Vec<String>,
    /// Clear the residency, so that every node holds the body
    #[arg(long, conflicts_with = "nodes")]
    everywhere: bool,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        match self.source.open()? {
            Source::Store(store) => {
                let key = self.record.decode_key()?;
                let residency = Residency::from_iter(&self.nodes);
                let write = Write::new(&self.record.table, &key, Op::Relocate(residency.as_ref()));
                record::commit_write(store, write, output)
            }
            Source::Node(client) => {
                let path = self.record.build_path("/residency")?;
                let body = ResidencyBody { residency: self.nodes };
                output.write_report(&QuorumReport(client.send_json(Method::PUT, &path, &body)?))
            }
        }
    }
}
