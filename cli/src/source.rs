//! The argument that names either a store's directory or a running node's config file.

use std::path::{Path, PathBuf};

use applyonce::{Builder, Store};
use applyonce_server::client::BlockingClient;

use crate::error::Result;
use crate::store::ExistingStore;

#[derive(clap::Args)]
pub struct StoreOrNode {
    /// A store's directory, or the config file of a running node
    #[arg(value_name = "STORE|CONFIG")]
    path: PathBuf,
}

pub enum Source {
    Store(Store),
    Node(Box<BlockingClient>),
}

impl Source {
    pub fn get_node_name(&self) -> &str {
        match self {
            Self::Store(store) => store.node(),
            Self::Node(client) => &client.file.config.node,
        }
    }
}

impl StoreOrNode {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn open(&self) -> Result<Source> {
        self.open_with(|builder| builder)
    }

    pub fn open_with(&self, configure: impl FnOnce(Builder) -> Builder) -> Result<Source> {
        if self.path.is_file() {
            Ok(Source::Node(BlockingClient::connect(&self.path)?.into()))
        } else {
            ExistingStore::new(&self.path).open_with(configure).map(Source::Store)
        }
    }
}
