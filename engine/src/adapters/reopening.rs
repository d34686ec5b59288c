//! Recovery from the errors after which LMDB or RocksDB must be closed and opened again.
//!
//! Neither can open a directory twice, so every snapshot is released first. Those of the latest
//! state then continue on the new instance. Older states do not survive a close, so their snapshots
//! expire.

use std::path::Path;
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

use crate::{Batch, Direction, Engine, Error, KeyRange, Result, Snapshot, VisitRow};

/// An engine from one open to the following close.
pub(crate) trait Instance: Engine {
    /// Identifies the stored rows across a reopen: equal versions have equal rows. It is called
    /// only after an open or a successful write.
    fn get_version(&self) -> u64;

    /// Whether an error has made the instance unusable.
    fn has_failed(&self) -> bool;

    /// Whether it was opened for reading only, because opening it for writing failed.
    fn is_degraded(&self) -> bool {
        false
    }
}

type OpenInstance = dyn Fn(&Path) -> Result<Box<dyn Instance>> + Send;

/// An engine that replaces its instance when needed, and names its directory in every error.
pub(crate) struct ReopeningEngine {
    directory: Arc<Path>,
    /// `None` if the engine is read-only.
    reopen_instance: Option<Box<OpenInstance>>,
    /// The error of the last reopen, if that failed.
    instance: Result<Box<dyn Instance>>,
    version: u64,
    slots: Mutex<Vec<Weak<SnapshotSlot>>>,
}

struct SnapshotSlot {
    version: u64,
    snapshot: RwLock<Result<Box<dyn Snapshot>>>,
}

impl ReopeningEngine {
    pub fn open(
        directory: &Path,
        open_instance: impl Fn(&Path) -> Result<Box<dyn Instance>> + Send + 'static,
    ) -> Result<Box<dyn Engine>> {
        let mut engine = Self::new(directory, open_instance(directory))?;
        engine.reopen_instance = Some(Box::new(open_instance));
        Ok(Box::new(engine))
    }

    pub fn open_read_only(
        directory: &Path,
        open_instance: impl FnOnce(&Path) -> Result<Box<dyn Instance>>,
    ) -> Result<Box<dyn Engine>> {
        Ok(Box::new(Self::new(directory, open_instance(directory))?))
    }

    fn new(directory: &Path, opened: Result<Box<dyn Instance>>) -> Result<Self> {
        let instance = opened.map_err(|error| error.add_context("open", directory))?;
        Ok(Self {
            directory: directory.into(),
            reopen_instance: None,
            version: instance.get_version(),
            instance: Ok(instance),
            slots: Mutex::default(),
        })
    }

    fn reopen(&mut self) {
        let Some(reopen_instance) = &self.reopen_instance else { return };
        tracing::warn!(directory = %self.directory.display(), "reopening the storage engine");
        let slots = Vec::from_iter(self.slots.get_mut().iter().filter_map(Weak::upgrade));
        // Readers wait on these locks until the new instance is open.
        let mut snapshots = Vec::from_iter(slots.iter().map(|slot| slot.snapshot.write()));
        for snapshot in &mut snapshots {
            **snapshot = Err(Error::ViewExpired);
        }
        self.instance = Err(Error::engine("the engine panicked while it was being reopened"));
        self.instance = reopen_instance(&self.directory);
        if let Ok(instance) = &self.instance {
            self.version = instance.get_version();
        }
        for (slot, snapshot) in slots.iter().zip(&mut snapshots) {
            if slot.version == self.version {
                **snapshot = self.take_instance_snapshot();
            }
        }
    }

    fn take_instance_snapshot(&self) -> Result<Box<dyn Snapshot>> {
        self.instance.as_ref().map_err(Error::clone)?.snapshot()
    }
}

impl Engine for ReopeningEngine {
    fn write(&mut self, batch: &dyn Batch) -> Result<()> {
        if self.reopen_instance.is_none() {
            return Err(Error::ReadOnly);
        }
        let is_writable = match &self.instance {
            Ok(instance) => !instance.has_failed() && !instance.is_degraded(),
            Err(_) => false,
        };
        if !is_writable {
            self.reopen();
        }
        let instance = match &mut self.instance {
            Ok(instance) => instance,
            Err(error) => return Err(error.clone().add_context("reopen", &self.directory)),
        };
        let written = instance.write(batch);
        if written.is_ok() {
            self.version = instance.get_version();
        } else if instance.has_failed() {
            // Not left to the next write, because a failed instance may also refuse reads.
            self.reopen();
        }
        written.map_err(|error| error.add_context("write to", &self.directory))
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>> {
        let taken = self.take_instance_snapshot();
        let snapshot = taken.map_err(|error| error.add_context("read", &self.directory))?;
        let snapshot = RwLock::new(Ok(snapshot));
        let slot = Arc::new(SnapshotSlot { version: self.version, snapshot });
        let mut slots = self.slots.lock();
        slots.retain(|slot| slot.strong_count() > 0);
        slots.push(Arc::downgrade(&slot));
        Ok(Box::new(ReplaceableSnapshot { slot, directory: Arc::clone(&self.directory) }))
    }
}

struct ReplaceableSnapshot {
    slot: Arc<SnapshotSlot>,
    directory: Arc<Path>,
}

impl ReplaceableSnapshot {
    fn with_snapshot<T>(&self, read: impl FnOnce(&dyn Snapshot) -> Result<T>) -> Result<T> {
        let result = match &*self.slot.snapshot.read() {
            Ok(snapshot) => read(&**snapshot),
            Err(error) => Err(error.clone()),
        };
        result.map_err(|error| error.add_context("read", &self.directory))
    }
}

impl Snapshot for ReplaceableSnapshot {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.with_snapshot(|snapshot| snapshot.get(key))
    }

    fn scan(&self, range: &KeyRange, direction: Direction, visit: &mut VisitRow) -> Result<()> {
        self.with_snapshot(|snapshot| snapshot.scan(range, direction, visit))
    }
}

impl Drop for ReplaceableSnapshot {
    fn drop(&mut self) {
        // Released while `reopen` can still find the slot and wait for its lock. Otherwise the old
        // instance could outlive the start of the new one.
        *self.slot.snapshot.write() = Err(Error::ViewExpired);
    }
}
