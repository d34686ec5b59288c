//! Reading an index inside a draft. The entries of the draft's writes are staged only when it does
//! so. Their old entries stay, since a scan skips those that no longer match their record.

use applyonce_audit::Write;
use applyonce_engine::{Cursor, KeyRange};

use super::Draft;
use crate::error::Result;
use crate::index::{IndexReader, IndexScan, build_entries};
use crate::storage::{Keyspace, keys, read_row};

impl Draft<'_> {
    /// The records in the index called `name`, with this transaction's writes so far.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownIndex`](crate::Error::UnknownIndex),
    /// [`Error::IndexNotReady`](crate::Error::IndexNotReady), or a storage error.
    pub fn index(&mut self, name: &str) -> Result<IndexScan<'_>> {
        self.preview()?;
        self.preview_index_entries()?;
        let rows = self.committer.rows();
        let decode = self.build_decoder();
        let read_record = move |table: &str, key: &[u8]| {
            let record_key = Keyspace::Records.build_key(table, key);
            decode(&record_key, read_row(rows, &record_key)?)
        };
        Ok(IndexScan::new(IndexReader::open(name, rows, read_record)?))
    }

    pub(super) fn track_indexed_write(&mut self, write: &Write) {
        let indexes = self.committer.hooks().indexes();
        if indexes.is_empty() {
            return;
        }
        let record_key = Keyspace::Records.build_key(write.table, write.key);
        if !indexes.get_indexes(&record_key).is_empty() {
            self.indexed_keys.push(record_key);
        }
    }

    fn preview_index_entries(&mut self) -> Result<()> {
        while let Some(record_key) = self.indexed_keys.get(self.previewed_key_count).cloned() {
            if keys::is_table_tombstone(&record_key) {
                // A truncate leaves the fields that have higher versions, which changes entries.
                let mut cursor = Cursor::forward(KeyRange::prefix(&record_key));
                while let Some((key, row)) = cursor.next(self.committer.rows())? {
                    self.preview_record_entries(key, Some(row.to_vec()))?;
                }
            } else {
                let row = read_row(self.committer.rows(), &record_key)?;
                self.preview_record_entries(&record_key, row)?;
            }
            self.previewed_key_count += 1;
        }
        Ok(())
    }

    fn preview_record_entries(&mut self, record_key: &[u8], row: Option<Vec<u8>>) -> Result<()> {
        debug_assert!(self.preview_count > 0, "dropping the draft must roll the entries back");
        let record = self.build_decoder()(record_key, row)?;
        let indexes = self.committer.hooks().indexes().get_indexes(record_key);
        let entries: Vec<_> =
            indexes.iter().flat_map(|index| build_entries(index, &record)).collect();
        entries.iter().try_for_each(|entry| self.committer.preview_index_entry(entry))
    }
}
