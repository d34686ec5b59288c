//! The stored list of a store's indexes.

use applyonce_engine::KeyRange;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::definition::{Index, IndexStatus};
use crate::error::{Error, Result};
use crate::storage::{Keyspace, Meta};

/// The length of the keyspace byte and the index id that begin each entry's key.
pub const KEY_PREFIX_BYTES: usize = 5;

/// The indexes, in order of their ids.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct IndexCatalog {
    /// Ids are not reused, so the entries of a dropped index can be deleted later.
    next_id: u32,
    pub indexes: Vec<StoredIndex>,
}

impl Meta for IndexCatalog {
    const NAME: &str = "indexes";
}

#[derive(Clone, Serialize, Deserialize)]
pub struct StoredIndex {
    pub id: u32,
    pub definition: Index,
    /// The row key from which the build resumes, or `None` once it has finished. Commits maintain
    /// the entries of all records, on either side of it.
    pub build_from: Option<ByteBuf>,
    /// Whether the build replaces entries that a restore or repair has discarded. The host already
    /// relies on such an index, so opening the store finishes it.
    pub is_rebuild: bool,
}

impl StoredIndex {
    pub fn is_ready(&self) -> bool {
        self.build_from.is_none()
    }

    pub fn get_key_prefix(&self) -> [u8; KEY_PREFIX_BYTES] {
        let mut prefix = [Keyspace::IndexEntries as u8; KEY_PREFIX_BYTES];
        prefix[1..].copy_from_slice(&self.id.to_be_bytes());
        prefix
    }

    /// The keys of the entries that continue with `suffix` after the index id.
    pub fn build_range(&self, suffix: &[u8]) -> KeyRange {
        KeyRange::prefix(&self.build_key(suffix))
    }

    pub fn build_key(&self, suffix: &[u8]) -> Vec<u8> {
        [&self.get_key_prefix(), suffix].concat()
    }
}

impl IndexCatalog {
    pub fn get(&self, name: &str) -> Result<&StoredIndex> {
        let found = self.indexes.iter().find(|index| index.definition.name == name);
        found.ok_or_else(|| Error::UnknownIndex(name.into()))
    }

    /// Whether the catalog has `definition`. It fails if it has another with the same name.
    pub fn contains(&self, definition: &Index) -> Result<bool> {
        let Ok(StoredIndex { definition: stored, .. }) = self.get(&definition.name) else {
            return Ok(false);
        };
        if stored == definition {
            return Ok(true);
        }
        let Index { table, fields, is_unique, is_multi_entry, .. } = stored;
        Err(definition.build_error(format!(
            "the store has it with another definition (table {table:?}, fields {fields:?}, \
             unique: {is_unique}, multi-entry: {is_multi_entry}); drop it first, or use another name"
        )))
    }

    /// Adds an index that is not built yet.
    pub fn insert(&mut self, definition: Index, is_rebuild: bool) {
        let build_from = Some(ByteBuf::new());
        self.indexes.push(StoredIndex { id: self.next_id, definition, build_from, is_rebuild });
        self.next_id = self.next_id.wrapping_add(1);
    }

    /// Returns whether the catalog had the index.
    pub fn remove(&mut self, name: &str) -> bool {
        let count_before = self.indexes.len();
        self.indexes.retain(|index| index.definition.name != name);
        self.indexes.len() < count_before
    }

    /// Gives each index a new id, which orphans its entries and restarts its build.
    pub fn restart_builds(&mut self) {
        for index in std::mem::take(&mut self.indexes) {
            let is_rebuild = index.is_ready() || index.is_rebuild;
            self.insert(index.definition, is_rebuild);
        }
    }

    /// The status of each index, in order of their names.
    pub fn into_statuses(self) -> Vec<IndexStatus> {
        let to_status = |stored: StoredIndex| IndexStatus {
            is_ready: stored.is_ready(),
            index: stored.definition,
        };
        let mut statuses: Vec<_> = self.indexes.into_iter().map(to_status).collect();
        statuses.sort_by(|left, right| left.index.name.cmp(&right.index.name));
        statuses
    }
}
