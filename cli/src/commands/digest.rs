//! `applyonce digest`, which prints a store's digest.

use std::fmt;

use applyonce_server::client::encode_component;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::output::Output;
use crate::progress;
use crate::source::{Source, StoreOrNode};

/// Print a digest of the records and forget markers
///
/// Stores with equal contents have equal digests, regardless of engine, name or history.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: StoreOrNode,
    /// Also cover the bodies that this node and NODE are both residents for. Compare the result with
    /// the digest of NODE for this one
    #[arg(long, value_name = "NODE")]
    compared_with: Option<String>,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let _spinner = progress::start_spinner("reading the records");
        let report = match (self.source.open()?, &self.compared_with) {
            (Source::Store(store), None) => Report { digest: store.view().digest()?.to_string() },
            (Source::Store(store), Some(node)) => {
                Report { digest: store.view().compared_with(node).digest()?.to_string() }
            }
            (Source::Node(client), None) => client.get_json("/v1/digest")?,
            (Source::Node(client), Some(node)) => {
                client.get_json(&format!("/v1/digest?compared_with={}", encode_component(node)))?
            }
        };
        output.write_report(&report)
    }
}

#[derive(Deserialize, Serialize)]
struct Report {
    digest: String,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.digest)
    }
}
