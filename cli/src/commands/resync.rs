//! `applyonce resync`, which installs a peer's snapshot on a node.

use std::fmt;
use std::path::PathBuf;

use applyonce_server::api::ResyncRequestBody;
use applyonce_server::client::{BlockingClient, Method};
use serde::Serialize;

use crate::error::Result;
use crate::output::Output;
use crate::progress;

/// Install another member's snapshot on a running node
#[derive(clap::Args)]
pub struct Args {
    /// The config file of the node that installs the snapshot
    config: PathBuf,
    /// The member to copy from
    #[arg(long, value_name = "NAME")]
    from: String,
    /// Drop the node's contents instead of merging. Writes that only it has are lost
    #[arg(long)]
    replace: bool,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let _spinner = progress::start_spinner("installing a snapshot");
        let resync = ResyncRequestBody { from: self.from, replace: self.replace };
        let client = BlockingClient::connect(&self.config)?;
        let response = client.send_json(Method::POST, "/v1/resync", &resync)?;
        output.write_report(&Report(response))
    }
}

#[derive(Serialize)]
struct Report(ResyncRequestBody);

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let verb = if self.0.replace { "replaced" } else { "merged" };
        write!(f, "{verb} the node's contents with a snapshot of {}", self.0.from)
    }
}
