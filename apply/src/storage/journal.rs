//! Redo logging for rows that cannot be derived from a transaction, such as a hook's. They are
//! logged in a *local entry*, so that recovery does not need the code that produced them.

use applyonce_audit::{Limits, Value, codec};
use applyonce_engine::BufferWriter;
use serde_bytes::Bytes;

use super::keys::{Key, Keyspace};
use super::metadata::Meta;
use super::progress::Progress;
use super::tables::StoredTables;
use crate::error::{Error, Result};

/// A row of host metadata to set or delete.
pub type MetadataRow = (Key, Option<Vec<u8>>);

pub fn build_metadata_row(
    limits: &Limits,
    name: &str,
    value: Option<&[u8]>,
) -> Result<MetadataRow> {
    Limits::check_name("metadata name", name)?;
    limits.check_value(&Value::from(value.unwrap_or_default()))?;
    Ok((Keyspace::Metadata.build_key(name, &[]), value.map(<[u8]>::to_vec)))
}

/// The write buffer, with the local entry of the current commit. Rows that are set through
/// [`set`](Self::set) are logged; rows that are set on `buffer` directly must be derivable by
/// replay.
pub struct Journal {
    pub buffer: BufferWriter,
    /// The rows set in the current commit, as the local log entry that it will append.
    pub entry: Vec<u8>,
    is_logged: bool,
    /// Whether replay has set the table options or the progress, which the transactions after that
    /// depend on.
    pub has_replayed_state: bool,
}

impl Journal {
    pub fn new(buffer: BufferWriter) -> Self {
        Self { buffer, entry: Vec::new(), is_logged: true, has_replayed_state: false }
    }

    /// A journal for a staging or scratch engine, whose rows are not read until they are complete
    /// and so need no log.
    pub fn unlogged(buffer: BufferWriter) -> Self {
        Self { is_logged: false, ..Self::new(buffer) }
    }

    /// The buffer size for an unlogged journal. Its rows arrive mostly in key order, so a small
    /// buffer is enough.
    pub fn get_unlogged_buffer_bytes(buffer_bytes: usize) -> usize {
        buffer_bytes.clamp(1 << 20, 32 << 20)
    }

    /// Starts a checkpoint if an unlogged journal's buffer is full. A logged one is frozen only
    /// between commits.
    pub fn flush_if_full(&mut self) -> Result<()> {
        if !self.is_logged && self.buffer.is_full() {
            self.buffer.freeze()?;
        }
        Ok(())
    }

    /// Sets or deletes a row. A logged journal must be inside `CommitLog::atomically`.
    pub fn set(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        self.buffer.set(key, value)?;
        if self.is_logged {
            append_row(&mut self.entry, key, value);
        }
        Ok(())
    }

    pub fn set_all(&mut self, rows: &[MetadataRow]) -> Result<()> {
        rows.iter().try_for_each(|(key, value)| self.set(key, value.as_deref()))
    }

    pub fn is_logged(&self) -> bool {
        self.is_logged
    }

    /// Drops the local entry, for rows that a checkpoint makes durable instead of the log.
    pub fn discard_entry(&mut self) {
        self.entry.clear();
    }

    pub fn save<M: Meta>(&mut self, value: &M) -> Result<()> {
        self.set(&M::key(), Some(&codec::encode(value)))
    }

    /// Sets the rows of a local entry. Returns whether the progress is one of them.
    pub fn replay(&mut self, entry: &[u8]) -> Result<bool> {
        let mut has_progress = false;
        for row in decode_local_entry(entry) {
            let (key, value) = row?;
            if Keyspace::Meta.contains_key(key) {
                has_progress |= *key == *Progress::key();
                self.has_replayed_state |= has_progress || *key == *StoredTables::key();
            }
            self.buffer.set(key, value)?;
        }
        Ok(has_progress)
    }
}

/// Adds a row, or its removal, to a local log entry.
pub fn append_row(entry: &mut Vec<u8>, key: &[u8], value: Option<&[u8]>) {
    codec::append(entry, &(Bytes::new(key), value.map(Bytes::new)));
}

/// The rows of a local log entry. It ends after an error.
pub fn decode_local_entry(
    mut entry: &[u8],
) -> impl Iterator<Item = Result<(&[u8], Option<&[u8]>)>> {
    std::iter::from_fn(move || {
        if entry.is_empty() {
            return None;
        }
        let row = codec::take(&mut entry);
        if row.is_none() {
            entry = &[];
        }
        Some(row.ok_or(Error::DamagedRow("log entry")))
    })
}
