//! `applyonce fetch`, which reads one record through a node.

use std::path::PathBuf;

use applyonce_server::client::{BlockingClient, Method};
use serde_json::value::RawValue;

use crate::error::Result;
use crate::output::Output;
use crate::record::RecordArgs;

/// Print one record with its body, from whichever member of a running cluster holds that
///
/// It fails if the record does not exist, or no reachable member has the body.
#[derive(clap::Args)]
pub struct Args {
    /// The config file of a running member
    config: PathBuf,
    #[command(flatten)]
    record: RecordArgs,
    /// Also store the body on that member, even if the residency excludes it
    #[arg(long)]
    keep: bool,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let (method, suffix) =
            if self.keep { (Method::POST, "/fetch") } else { (Method::GET, "?fetch=true") };
        let path = self.record.build_path(suffix)?;
        let client = BlockingClient::connect(&self.config)?;
        let record: Box<RawValue> = client.parse_json(client.open_response(method, &path)?)?;
        output.write_line(|out| out.extend_from_slice(record.get().as_bytes()))
    }
}
