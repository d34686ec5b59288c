//! The temporary stores of a demonstration.

use std::path::PathBuf;

use applyonce::{Builder, Store};
use applyonce_server::config::Engine;
use tempfile::TempDir;

use crate::error::{Error, Result};

/// A temporary directory with a store for each node name.
pub struct DemoStores {
    directory: TempDir,
    engine: Engine,
}

impl DemoStores {
    pub fn new(engine: Engine) -> Result<Self> {
        let directory = tempfile::tempdir().map_err(Error::in_file("the temporary directory"))?;
        Ok(Self { directory, engine })
    }

    pub fn path(&self, node: &str) -> PathBuf {
        self.directory.path().join(node)
    }

    pub fn builder(&self, node: &str) -> Result<Builder> {
        Ok(self.engine.configure(Store::builder(self.path(node)).node(node))?)
    }

    pub fn open(&self, node: &str) -> Result<Store> {
        Ok(self.builder(node)?.open()?)
    }
}
