//! Maintaining index entries inside a commit, and enforcing uniqueness at its end.

use std::sync::Arc;

use applyonce_audit::Version;
use applyonce_engine::{BufferWriter, Cursor, KeyRange};
use foldhash::HashMap;

use super::catalog::{IndexCatalog, StoredIndex};
use super::encoding::{encode_record, has_null, list_sort_keys};
use super::entry::Entry;
use crate::error::{Error, Result};
use crate::record::Record;
use crate::storage::{Journal, Key, Keyspace, keys};

const KEPT_SORT_KEY_BYTES: usize = 64 << 10;

/// A store's indexes, as the commit path needs them.
#[derive(Default)]
pub struct IndexUpdater {
    /// The indexes of each table, by the prefix of its row keys.
    by_table: HashMap<Key, Vec<Arc<StoredIndex>>>,
    /// The entries that the current local transaction has added to unique indexes.
    unchecked: Vec<(Arc<StoredIndex>, Entry)>,
    old_sort_key: Vec<u8>,
    new_sort_key: Vec<u8>,
    entry: Entry,
}

impl IndexUpdater {
    pub fn new(catalog: IndexCatalog) -> Self {
        let mut updater = Self::default();
        for index in catalog.indexes {
            let table_prefix = Keyspace::Records.build_key(&index.definition.table, &[]);
            updater.by_table.entry(table_prefix).or_default().push(Arc::new(index));
        }
        updater
    }

    pub fn is_empty(&self) -> bool {
        self.by_table.is_empty()
    }

    /// The indexes on the table of `record_key`.
    pub fn get_indexes(&self, record_key: &[u8]) -> &[Arc<StoredIndex>] {
        if self.is_empty() {
            return &[];
        }
        self.by_table.get(keys::get_table_tombstone_key(record_key)).map_or(&[], Vec::as_slice)
    }

    /// Replaces the entries of `old` by those of `new`, in the indexes where they differ. For a
    /// local write, `local_now` is the version by which records have expired.
    pub fn update_entries(
        &mut self,
        old: &Record,
        new: &Record,
        local_now: Option<Version>,
        journal: &mut Journal,
    ) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let Self { by_table, unchecked, old_sort_key, new_sort_key, entry } = self;
        let table_prefix = Keyspace::Records.build_key(new.table(), &[]);
        for index in by_table.get(&table_prefix).into_iter().flatten() {
            let fields = &index.definition.fields;
            let is_checked = local_now.is_some() && index.definition.is_unique;
            // An expired record keeps its entry for a moment, but not its claim to the values.
            let has_lost_claim =
                || is_checked && old.expires_at().is_some_and(|at| Some(at) <= local_now);
            // This spares loading an indexed large value that has not changed.
            if old.has_large_values()
                && old.has_same_stored_fields(new, fields)
                && !has_lost_claim()
            {
                continue;
            }
            if index.definition.is_multi_entry {
                update_element_entries(index, old, new, journal)?;
                continue;
            }
            let was_indexed = encode_record(old_sort_key, fields, old);
            let is_indexed = encode_record(new_sort_key, fields, new);
            if was_indexed && is_indexed && old_sort_key == new_sort_key {
                if !has_lost_claim() {
                    continue;
                }
            } else if was_indexed {
                entry.assign(index, old_sort_key, old.key());
                journal.set(&entry.key, None)?;
            }
            if is_indexed {
                entry.assign(index, new_sort_key, new.key());
                journal.set(&entry.key, Some(&entry.encode_value()))?;
                if is_checked && !has_null(fields, new) {
                    unchecked.push((Arc::clone(index), entry.clone()));
                }
            }
        }
        for sort_key in [old_sort_key, new_sort_key] {
            sort_key.clear();
            sort_key.shrink_to(KEPT_SORT_KEY_BYTES);
        }
        Ok(())
    }

    /// Fails if a record to which the transaction has given new values shares them with another.
    pub fn check_unique(
        &mut self,
        rows: &BufferWriter,
        read_record: impl Fn(&str, &[u8]) -> Result<Record>,
    ) -> Result<()> {
        for (index, added) in self.unchecked.drain(..) {
            let definition = &index.definition;
            let read_sort_key = |entry: &Entry| {
                let record = read_record(&definition.table, entry.get_record_key())?;
                let mut sort_key = Vec::new();
                let is_indexed = encode_record(&mut sort_key, &definition.fields, &record);
                Result::<_>::Ok(is_indexed.then_some(sort_key))
            };
            let mut cursor = Cursor::forward(KeyRange::prefix(added.get_value_prefix()));
            while let Some((key, value)) = cursor.next(rows)? {
                // The records decide: either may have expired, or have only the same hash.
                if *key != *added.key
                    && let Some(other) = read_sort_key(&Entry::decode(key, value)?)?
                    && Some(other) == read_sort_key(&added)?
                {
                    return Err(Error::UniqueViolation {
                        index: definition.name.as_str().into(),
                        table: definition.table.as_str().into(),
                    });
                }
            }
        }
        Ok(())
    }

    /// Drops the checks of a transaction that has failed.
    pub fn clear_checks(&mut self) {
        self.unchecked.clear();
    }
}

/// Writes the rows of a multi-entry index for the elements that only one of the records has.
fn update_element_entries(
    index: &StoredIndex,
    old: &Record,
    new: &Record,
    journal: &mut Journal,
) -> Result<()> {
    let field = index.definition.fields.first().map_or("", String::as_str);
    if old.field(field) == new.field(field) {
        return Ok(());
    }
    let old_keys = list_sort_keys(&index.definition, old);
    let new_keys = list_sort_keys(&index.definition, new);
    for removed in old_keys.iter().filter(|key| new_keys.binary_search(key).is_err()) {
        journal.set(&Entry::new(index, removed, old.key()).key, None)?;
    }
    for added in new_keys.iter().filter(|key| old_keys.binary_search(key).is_err()) {
        let entry = Entry::new(index, added, new.key());
        journal.set(&entry.key, Some(&entry.encode_value()))?;
    }
    Ok(())
}
