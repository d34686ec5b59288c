//! Replacing the engine. A staging engine is built in its own directory, and saving the manifest
//! atomically makes it the store's engine. Engine directories that the manifest does not name are
//! erased.

use std::fs;
use std::sync::atomic::Ordering;

use applyonce_engine::Engine;

use super::{StoreDirectory, create_directory, parse_engine_number};
use crate::error::Result;
use crate::storage::io_context::IoContext;

/// The directory of an engine that is not yet the store's.
pub struct StagingEngine<'a> {
    directory: &'a StoreDirectory,
    number: u64,
}

impl<'a> StagingEngine<'a> {
    fn new(directory: &'a StoreDirectory, number: u64) -> Result<Self> {
        create_directory(&directory.locked.engine_path(number))?;
        Ok(Self { directory, number })
    }

    /// Creates a second staging engine, for an install that needs two.
    pub fn create_sibling(&self) -> Result<Self> {
        Self::new(self.directory, self.number + 1)
    }

    pub fn open(&self) -> Result<Box<dyn Engine>> {
        Ok(self.directory.driver.open(&self.directory.locked.engine_path(self.number))?)
    }

    /// Makes it the store's engine. After a failure the manifest on disk may name either engine,
    /// until [`StoreDirectory::rewrite_manifest`] restores the old one.
    pub fn commit(&self) -> Result<()> {
        let mut manifest = self.directory.manifest.lock();
        let new_manifest = manifest.clone().with_engine_number(self.number);
        let saved = self.directory.locked.save(&new_manifest);
        self.directory.needs_manifest_rewrite.store(saved.is_err(), Ordering::SeqCst);
        saved?;
        *manifest = new_manifest;
        Ok(())
    }
}

impl StoreDirectory {
    /// Runs `build`, and then erases the staging engine or, if it was committed, the old engine.
    pub fn with_staging_engine<T>(
        &self,
        build: impl FnOnce(&StagingEngine) -> Result<T>,
    ) -> Result<T> {
        self.erase_unused_engines()?;
        let number = self.manifest.lock().engine_number + 1;
        let built =
            StagingEngine::new(self, number).and_then(|staging_engine| build(&staging_engine));
        let erased = self.erase_unused_engines();
        let value = built?;
        erased?;
        Ok(value)
    }

    /// Whether the manifest on disk may name an engine other than the one in use.
    pub fn needs_manifest_rewrite(&self) -> bool {
        self.needs_manifest_rewrite.load(Ordering::SeqCst)
    }

    /// Saves the manifest again after a failed [`StagingEngine::commit`]. Until that succeeds,
    /// recovery could open either engine, so nothing may be committed, pruned or erased.
    pub fn rewrite_manifest(&self) -> Result<()> {
        if self.needs_manifest_rewrite() {
            let manifest = self.manifest.lock();
            self.locked.save(&manifest)?;
            self.needs_manifest_rewrite.store(false, Ordering::SeqCst);
        }
        Ok(())
    }

    pub fn erase_unused_engines(&self) -> Result<()> {
        self.rewrite_manifest()?;
        let current = self.locked.engine_path(self.manifest.lock().engine_number);
        let directory = &self.locked.path;
        for entry in fs::read_dir(directory).with_path("list", directory)? {
            let entry = entry.with_path("list", directory)?;
            if parse_engine_number(&entry.file_name()).is_some() && entry.path() != current {
                self.driver.erase(&entry.path())?;
            }
        }
        self.locked.sync()
    }
}
