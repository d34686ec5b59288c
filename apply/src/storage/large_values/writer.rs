//! Writing a value file.

use std::sync::Arc;

use applyonce_audit::fs::File;
use xxhash_rust::xxh3::Xxh3Default;

use super::files::ValueFiles;
use crate::error::Result;
use crate::model::{ValueId, ValueReference};
use crate::storage::IoContext;

/// A file that no committed row or log entry refers to yet. Dropping it removes the file.
pub struct NewValue {
    pub files: Arc<ValueFiles>,
    id: ValueId,
    is_kept: bool,
}

impl NewValue {
    pub fn id(&self) -> ValueId {
        self.id
    }

    /// Leaves the file to its owner row. Without one, the next orphan sweep removes it.
    pub fn keep(mut self) {
        self.is_kept = true;
    }
}

impl Drop for NewValue {
    fn drop(&mut self) {
        let has_failed = !self.is_kept && self.files.remove_file(self.id).is_err();
        self.files.end_value(self.id);
        if has_failed {
            self.files.request_orphan_sweep();
        }
    }
}

/// Appends to a new value file. Dropping it removes the file.
pub struct ValueWriter {
    file: Box<dyn File>,
    value: NewValue,
    is_json: bool,
    size_bytes: u64,
    hasher: Box<Xxh3Default>,
}

impl ValueWriter {
    pub fn create(files: &Arc<ValueFiles>, id: ValueId, is_json: bool) -> Result<Self> {
        files.begin_value(id)?;
        let value = NewValue { files: Arc::clone(files), id, is_kept: false };
        let path = files.get_path(id);
        let file = files.fs.create(&path).with_path("create", &path)?;
        Ok(Self { file, value, is_json, size_bytes: 0, hasher: Box::default() })
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.hasher.update(bytes);
        let path = self.value.files.get_path(self.value.id);
        self.file.write_at(bytes, self.size_bytes).with_path("write", &path)?;
        self.size_bytes += bytes.len() as u64;
        Ok(())
    }

    /// The reference to what has been appended.
    pub fn get_reference(&self) -> ValueReference {
        let Self { is_json, size_bytes, .. } = *self;
        ValueReference { id: self.value.id, is_json, size_bytes, checksum: self.hasher.digest128() }
    }

    /// Syncs the file. The caller syncs the directory.
    pub fn finish_synced(self) -> Result<NewValue> {
        self.file.sync().with_path("sync", &self.value.files.get_path(self.value.id))?;
        Ok(self.value)
    }

    /// Leaves the sync to [`ValueFiles::sync_queued`]. The caller holds the commit lock.
    pub fn finish_queued(self) -> NewValue {
        self.value.files.queue_sync(self.value.id, self.file);
        self.value
    }
}
