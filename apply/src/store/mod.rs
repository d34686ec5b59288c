//! The [`Store`] handle and its [`Builder`]. Each file here holds one group of the public methods,
//! and the modules below do their work.

mod builder;
mod changes;
mod indexes;
mod integration;
mod large_values;
mod log;
mod maintenance;
mod residency;
mod snapshots;
mod tables;
mod typed;
mod writes;

pub use builder::Builder;

use std::path::Path;
use std::sync::Arc;
use std::{fmt, thread};

use applyonce_audit::{Limits, Version};

use crate::error::{Error, Result};
use crate::inner::StoreInner;
use crate::maintenance::{Maintenance, Status, read_status};
use crate::model::{Time, Versions};
use crate::read::View;
use crate::record::Record;
use crate::storage::read_receipts;

/// An open store. Clones share it, from any thread; dropping the last one closes it.
///
/// Methods that take a transaction accept a [`Transaction`](crate::Transaction) or its wire
/// encoding.
///
/// ```
/// # use applyonce::{Store, Transaction, fields};
/// # let directory = tempfile::tempdir()?;
/// let store = Store::builder(&directory).open()?;
/// let newer = Transaction::new("b", 2).delete("users", "ada");
/// let older = Transaction::new("b", 1).put("users", "ada", fields! { "plan": "free" });
///
/// store.apply(&newer)?;
/// store.apply(older.as_bytes())?;
/// assert!(!store.get("users", "ada")?.exists());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Store {
    inner: Arc<StoreInner>,
    close_guard: Arc<CloseGuard>,
}

/// Closes the store when the last handle is dropped. Feeds share the store's state too, but do not
/// keep it open.
struct CloseGuard(Arc<Maintenance>);

impl Drop for CloseGuard {
    fn drop(&mut self) {
        let mut result = self.0.close_store();
        // A queued write closure that owned the last handle drops it under the commit lock.
        if matches!(result, Err(Error::Reentered)) {
            let maintenance = Arc::clone(&self.0);
            let builder = thread::Builder::new().name("applyonce-close".into());
            let spawned = builder.spawn(move || log_close_failure(maintenance.close_store()));
            result = spawned.map(drop).map_err(Error::from);
        }
        log_close_failure(result);
    }
}

fn log_close_failure(result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "the store closed without a checkpoint; the next open replays its log");
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Store")
            .field("path", &self.path())
            .field("node", &self.node())
            .finish_non_exhaustive()
    }
}
impl Store {
    fn new(inner: StoreInner) -> Result<Self> {
        let inner = Arc::new(inner);
        let maintenance = Maintenance::start(&inner)?;
        Ok(Self { inner, close_guard: Arc::new(CloseGuard(maintenance)) })
    }

    fn maintenance(&self) -> &Arc<Maintenance> {
        &self.close_guard.0
    }

    /// This node's name.
    pub fn node(&self) -> &str {
        &self.inner.settings.node
    }

    /// The store's directory, as an absolute path without symbolic links.
    pub fn path(&self) -> &Path {
        &self.inner.directory.locked.path
    }

    /// The largest value and transaction that it takes.
    pub fn limits(&self) -> Limits {
        self.inner.settings.limits
    }

    /// The time by the store's [`Clock`](crate::Clock).
    pub fn now(&self) -> Time {
        self.inner.now()
    }

    /// The unit of the store's versions: the one that it remembers, or else microseconds.
    pub fn versions(&self) -> Versions {
        self.inner.settings.versions.unwrap_or_default()
    }

    /// The clock's reading in the unit of the store's versions; `None` for a sequence.
    pub fn clock_version(&self) -> Option<Version> {
        self.versions().version_at(self.now())
    }

    /// Closes the store for all its clones, and expires its views. Dropping the last clone does the
    /// same, but can only log an error.
    ///
    /// # Errors
    ///
    /// If the final checkpoint fails. Every acknowledged commit is durable regardless.
    pub fn close(self) -> Result<()> {
        self.maintenance().close_store()
    }

    /// The store as of the latest durable commit.
    #[track_caller]
    pub fn view(&self) -> View {
        View::new(&self.inner)
    }

    /// One record, as of the latest durable commit.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if `table` or `key` exceeds the limits, or a
    /// storage error.
    pub fn get(&self, table: &str, key: impl AsRef<[u8]>) -> Result<Record> {
        self.inner.sync_deferred();
        self.inner.recent_reads.record_read(table, key.as_ref());
        self.inner
            .read(|rows| Record::read(rows, &self.inner.node, table, key.as_ref(), &*self.inner))
    }

    /// The store's status. It is also available while writes fail.
    ///
    /// # Errors
    ///
    /// On a storage error.
    pub fn status(&self) -> Result<Status> {
        self.inner.sync_deferred();
        read_status(&self.inner, self.maintenance().pruner(), self.inner.read(read_receipts)?)
    }

    /// Checks that the store takes writes. While it is healthy this takes the commit lock and does
    /// no I/O. After a failure of the log, it tries a real write on each call until one succeeds.
    ///
    /// # Errors
    ///
    /// The failure of the log or of the engine's checkpoints, until they recover; `ReadOnly`,
    /// `MissingHook` or `Closed`.
    pub fn check_health(&self) -> Result<()> {
        self.inner.retry_failed_log()?;
        self.inner.with_committer(|committer| {
            committer.check_writable()?;
            self.inner.get_write_failure(committer).map_or(Ok(()), Err)
        })
    }
}
