//! Recognizing a copy of a store that has been put in the original's place.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{LockedDirectory, Manifest, StoreDirectory};
use crate::error::Result;
use crate::storage::io_context::IoContext;

/// Where a store was last opened for writing.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Location {
    path_hash: u64,
    /// The birth time of the log's directory in nanoseconds, or else its inode number. A copy has
    /// neither.
    log_id: u64,
}

impl Location {
    pub(super) fn read(directory: &LockedDirectory) -> Result<Self> {
        let log_path = directory.log_path();
        let metadata = fs::metadata(&log_path).with_path("inspect", &log_path)?;
        let birth_time =
            metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Ok(Self {
            path_hash: xxh3_64(directory.path.as_os_str().as_bytes()),
            log_id: birth_time.map_or(metadata.ino(), |time| time.as_nanos() as u64),
        })
    }
}

impl StoreDirectory {
    /// Saves the store's location if that has changed. It first calls `on_replaced` if the store
    /// is a copy of the one that was at this path.
    pub fn update_location(&self, on_replaced: impl FnOnce() -> Result<()>) -> Result<()> {
        let current = Location::read(&self.locked)?;
        let stored = self.manifest.lock().location;
        if stored == Some(current) {
            return Ok(());
        }
        if stored.is_some_and(|stored| stored.path_hash == current.path_hash) {
            on_replaced()?;
        }
        let mut manifest = self.manifest.lock();
        let updated = Manifest { location: Some(current), ..manifest.clone() };
        match self.locked.save(&updated) {
            Ok(()) => *manifest = updated,
            // The store must open on a full disk. The next open repeats this.
            Err(error) => tracing::warn!(%error, "cannot record the store's location"),
        }
        Ok(())
    }
}
