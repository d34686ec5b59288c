//! The directory of value files: naming, syncing, pinning and removing them.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use applyonce_audit::fs::{File, FileSystem};
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use crate::error::Result;
use crate::model::{ValueId, ValueReference};
use crate::storage::{IoContext, create_directory};

pub const VALUE_DIRECTORY: &str = "values";

/// Bounds the file descriptors that wait for the log's next sync.
const MAX_UNSYNCED_FILES: usize = 64;

/// The value files of one store.
pub struct ValueFiles {
    pub(super) fs: Arc<dyn FileSystem>,
    path: PathBuf,
    is_used: AtomicBool,
    /// Whether this process has durably created the directory.
    has_directory: Mutex<bool>,
    /// Random for each open, so that no id is used again after a crash.
    id_prefix: u64,
    next_id_suffix: AtomicU64,
    /// The files that have been created, and may yet get an owner row.
    uncommitted: Mutex<HashSet<ValueId>>,
    may_have_orphans: AtomicBool,
    pin_counts: Mutex<HashMap<ValueId, usize>>,
    unsynced: Mutex<Vec<(ValueId, Box<dyn File>)>>,
    /// The error that the next [`sync_queued`](Self::sync_queued) must report. It is locked
    /// throughout a sync, so that no caller returns while another still syncs its files.
    sync_failure: Mutex<Option<io::Error>>,
}

/// Keeps a value from being collected. A purge ignores it.
pub struct ValuePin {
    pub files: Arc<ValueFiles>,
    pub reference: ValueReference,
}

impl ValueFiles {
    pub fn new(fs: Arc<dyn FileSystem>, store_path: &Path) -> Result<Self> {
        let path = store_path.join(VALUE_DIRECTORY);
        let exists = path.try_exists().with_path("access", &path)?;
        Ok(Self {
            fs,
            path,
            is_used: exists.into(),
            has_directory: false.into(),
            id_prefix: getrandom::u64().map_err(io::Error::from)?,
            next_id_suffix: 0.into(),
            uncommitted: Mutex::default(),
            may_have_orphans: exists.into(),
            pin_counts: Mutex::default(),
            unsynced: Mutex::default(),
            sync_failure: Mutex::default(),
        })
    }

    /// False only if no row or log entry has a reference, so that none needs to be searched.
    #[inline]
    pub fn is_used(&self) -> bool {
        self.is_used.load(Ordering::Acquire)
    }

    pub fn mark_as_used(&self) {
        self.is_used.store(true, Ordering::Release);
    }

    pub fn get_directory(&self) -> &Path {
        &self.path
    }

    pub fn get_path(&self, id: ValueId) -> PathBuf {
        self.path.join(id.to_string())
    }

    pub fn generate_id(&self) -> ValueId {
        let suffix = self.next_id_suffix.fetch_add(1, Ordering::Relaxed);
        ValueId(u128::from(self.id_prefix) << 64 | u128::from(suffix))
    }

    /// Creates the directory if need be, and registers `id` as uncommitted.
    pub(super) fn begin_value(&self, id: ValueId) -> Result<()> {
        let mut has_directory = self.has_directory.lock();
        if !*has_directory {
            create_directory(&self.path)?;
            *has_directory = true;
            self.mark_as_used();
        }
        self.uncommitted.lock().insert(id);
        Ok(())
    }

    pub(super) fn end_value(&self, id: ValueId) {
        self.uncommitted.lock().remove(&id);
    }

    pub fn is_uncommitted(&self, id: ValueId) -> bool {
        self.uncommitted.lock().contains(&id)
    }

    /// Records that files without an owner row may be left, as after a failed sync.
    pub fn request_orphan_sweep(&self) {
        self.may_have_orphans.store(true, Ordering::SeqCst);
    }

    pub fn take_orphan_sweep_request(&self) -> bool {
        self.may_have_orphans.swap(false, Ordering::SeqCst)
    }

    pub fn pin(self: &Arc<Self>, reference: ValueReference) -> ValuePin {
        *self.pin_counts.lock().entry(reference.id).or_default() += 1;
        ValuePin { files: Arc::clone(self), reference }
    }

    pub fn is_pinned(&self, id: ValueId) -> bool {
        self.pin_counts.lock().contains_key(&id)
    }

    /// Leaves the sync of `file` to the next [`sync_queued`](Self::sync_queued).
    pub(super) fn queue_sync(&self, id: ValueId, file: Box<dyn File>) {
        file.start_writeback();
        let mut unsynced = self.unsynced.lock();
        unsynced.push((id, file));
        if unsynced.len() >= MAX_UNSYNCED_FILES {
            drop(unsynced);
            // The files may belong to earlier commits, so their sync must report the error.
            let mut failure = self.sync_failure.lock();
            if let Err(error) = self.sync_files() {
                *failure = Some(error);
            }
        }
    }

    /// Makes the queued files and their names durable. The log calls it before it writes a group,
    /// so a durable reference always has its file.
    pub fn sync_queued(&self) -> io::Result<()> {
        if !self.is_used() {
            return Ok(());
        }
        let mut failure = self.sync_failure.lock();
        let result = self.sync_files();
        failure.take().map_or(result, Err)
    }

    fn sync_files(&self) -> io::Result<()> {
        let files = std::mem::take(&mut *self.unsynced.lock());
        for (id, file) in &files {
            file.sync().with_path("sync", &self.get_path(*id))?;
        }
        if files.is_empty() { Ok(()) } else { self.sync_directory() }
    }

    pub fn sync_directory(&self) -> io::Result<()> {
        ignore_not_found(self.fs.sync_directory(&self.path)).with_path("sync", &self.path)
    }

    /// The ids of all files in the directory.
    pub fn list_ids(&self) -> Result<Vec<ValueId>> {
        let paths = ignore_not_found(self.fs.list(&self.path)).with_path("list", &self.path)?;
        Ok(paths.iter().filter_map(|path| ValueId::parse(path.file_name()?.to_str()?)).collect())
    }

    /// Removes a file, if it exists. That is durable once the directory is synced.
    pub fn remove_file(&self, id: ValueId) -> Result<()> {
        self.unsynced.lock().retain(|(queued, _)| *queued != id);
        let path = self.get_path(id);
        Ok(self.fs.remove_if_present(&path).with_path("remove", &path)?)
    }
}

/// A copy of a store may lack the directory if it was empty.
fn ignore_not_found<T: Default>(result: io::Result<T>) -> io::Result<T> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(T::default()),
        result => result,
    }
}

impl Clone for ValuePin {
    fn clone(&self) -> Self {
        self.files.pin(self.reference)
    }
}

impl Drop for ValuePin {
    fn drop(&mut self) {
        let mut pin_counts = self.files.pin_counts.lock();
        if let Some(count) = pin_counts.get_mut(&self.reference.id) {
            *count -= 1;
            if *count == 0 {
                pin_counts.remove(&self.reference.id);
            }
        }
    }
}
