//! A temporary engine for the changes of an oversized commit. It is erased after the commit.

use std::path::PathBuf;
use std::sync::Arc;

use applyonce_engine::{Driver, Engine};

use super::{StoreDirectory, create_directory, path_exists};
use crate::error::Result;

pub struct ScratchEngine {
    driver: Arc<dyn Driver>,
    path: PathBuf,
}

impl StoreDirectory {
    pub fn scratch(&self) -> ScratchEngine {
        ScratchEngine { driver: Arc::clone(&self.driver), path: self.locked.path.join("scratch") }
    }
}

impl ScratchEngine {
    /// Opens it, after erasing any earlier contents.
    pub fn open(&self) -> Result<Box<dyn Engine>> {
        self.erase()?;
        create_directory(&self.path)?;
        Ok(self.driver.open(&self.path)?)
    }

    pub fn erase(&self) -> Result<()> {
        if path_exists(&self.path)? {
            self.driver.erase(&self.path)?;
        }
        Ok(())
    }
}
