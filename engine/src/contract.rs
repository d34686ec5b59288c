//! The traits that a storage engine implements.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::Path;

use crate::{Direction, Error, KeyRange, Result};

/// The longest key an engine must accept. Keys are never empty.
pub const MAX_KEY_BYTES: usize = 1920;

/// Receives the rows of a scan, and returns `Break` to stop it.
pub type VisitRow<'a> = dyn FnMut(&[u8], &[u8]) -> ControlFlow<()> + 'a;

/// Receives the changes of a batch: a key with its new value, or with `None` to delete it.
pub type VisitChange<'a> = dyn FnMut(&[u8], Option<&[u8]>) -> Result<()> + 'a;

/// Opens engines of one kind, with the host's options.
pub trait Driver: Send + Sync + 'static {
    /// The name that a store records in its manifest, so that it is never opened with another
    /// driver.
    fn name(&self) -> &str;

    /// Opens the engine in `directory`, which exists and is empty on first use.
    ///
    /// Once the engine and its snapshots are dropped, the same process can open it again.
    ///
    /// # Errors
    ///
    /// If the engine's files cannot be created or opened, or are corrupt.
    fn open(&self, directory: &Path) -> Result<Box<dyn Engine>>;

    /// Opens the existing engine in `directory` without creating or modifying any file. The caller
    /// excludes writers for as long as the engine or one of its snapshots exists.
    ///
    /// # Errors
    ///
    /// [`Error::ReadOnlyUnsupported`], unless the driver overrides this method.
    fn open_read_only(&self, directory: &Path) -> Result<Box<dyn Engine>> {
        Err(Error::ReadOnlyUnsupported { driver: self.name().into(), directory: directory.into() })
    }

    /// The disk space to plan for a row whose key and value have `row_bytes`. Cache budgets count it.
    fn estimate_disk_bytes(&self, row_bytes: usize) -> usize {
        row_bytes
    }

    /// Removes `directory` and all other data of its engine, which the caller has closed.
    ///
    /// A purge copies the live rows to a new engine and erases the old one. So an engine that
    /// keeps anything outside its directory must remove that here, and none may write to its files
    /// any bytes but those that it was given.
    ///
    /// # Errors
    ///
    /// If a file cannot be removed. The call may be retried.
    fn erase(&self, directory: &Path) -> Result<()> {
        std::fs::remove_dir_all(directory)
            .map_err(|error| Error::from(error).add_context("remove", directory))
    }
}

/// One map from keys to values, in byte order of the keys.
pub trait Engine: Send + 'static {
    /// Applies all of `batch` or none of it, and returns once it would survive a power loss.
    ///
    /// `batch` may be larger than memory.
    ///
    /// # Errors
    ///
    /// If the engine or [`Batch::for_each`] fails. After an engine's error `batch` may have been
    /// applied, and the caller may retry it. No error is permanent: an engine that must be reopened
    /// does so itself. Snapshots of a state that the reopen loses return [`Error::ViewExpired`].
    fn write(&mut self, batch: &dyn Batch) -> Result<()>;

    /// Takes a snapshot of the map, which stays valid after later writes and after the engine is
    /// dropped.
    ///
    /// # Errors
    ///
    /// If the engine has failed, or has no resources for another snapshot.
    fn snapshot(&self) -> Result<Box<dyn Snapshot>>;
}

/// An immutable state of an [`Engine`], which many threads read concurrently.
pub trait Snapshot: Send + Sync + 'static {
    /// The value of `key`.
    ///
    /// # Errors
    ///
    /// If the read fails, or [`Error::ViewExpired`] if a reopen has lost this state.
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>>;

    /// Visits the rows of `range` in order. `visit` never calls back into the engine.
    ///
    /// # Errors
    ///
    /// As for [`get`](Self::get).
    fn scan(&self, range: &KeyRange, direction: Direction, visit: &mut VisitRow) -> Result<()>;
}

/// Changes to distinct keys, in ascending key order.
pub trait Batch {
    /// Visits every change, stopping at the first error. An engine may call it more than once.
    ///
    /// # Errors
    ///
    /// The error of `visit`, or of reading the changes.
    fn for_each(&self, visit: &mut VisitChange) -> Result<()>;

    /// The approximate total size of the keys and values, or 0 if it is unknown.
    fn estimate_bytes(&self) -> usize {
        0
    }

    /// Whether it may replace many values by much smaller ones, whose space should be reused.
    fn has_shrunk_rows(&self) -> bool {
        false
    }
}

impl Batch for BTreeMap<Vec<u8>, Option<Vec<u8>>> {
    fn for_each(&self, visit: &mut VisitChange) -> Result<()> {
        self.iter().try_for_each(|(key, value)| visit(key, value.as_deref()))
    }
}
