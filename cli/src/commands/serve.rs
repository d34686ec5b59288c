//! `applyonce serve`, which runs a node.

use std::path::PathBuf;

use applyonce_server::config::ConfigFile;

use crate::error::Result;
use crate::output::{self, Output};

/// Run one node of a cluster
///
/// On SIGTERM or SIGINT it finishes the requests in flight, and closes its store.
#[derive(clap::Args)]
pub struct Args {
    /// The node's config file, from `cluster init` or `member add`
    config: PathBuf,
}

impl Args {
    pub fn run(self, _: &mut Output) -> Result {
        let file = ConfigFile::load(&self.config)?;
        let message = format!("node {} serves {}", file.config.node, file.config.get_url());
        Ok(applyonce_server::run_node(&file, || output::print_message(&message))?)
    }
}
