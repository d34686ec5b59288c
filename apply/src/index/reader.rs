//! Reading the records that entries refer to.

use applyonce_engine::{Cursor, Rows};

use super::catalog::{IndexCatalog, StoredIndex};
use super::encoding::list_sort_keys;
use super::entry::Entry;
use crate::error::{Error, Result};
use crate::record::Record;
use crate::storage::Meta;

/// Reads the record with a table name and key.
type ReadRecord<'a> = dyn Fn(&str, &[u8]) -> Result<Record> + Send + Sync + 'a;

/// One index, with the rows that hold its entries and records.
pub struct IndexReader<'a> {
    pub index: StoredIndex,
    rows: Box<dyn Rows + Send + Sync + 'a>,
    read_record: Box<ReadRecord<'a>>,
}

impl<'a> IndexReader<'a> {
    pub fn new(
        index: StoredIndex,
        rows: impl Rows + Send + Sync + 'a,
        read_record: impl Fn(&str, &[u8]) -> Result<Record> + Send + Sync + 'a,
    ) -> Self {
        Self { index, rows: Box::new(rows), read_record: Box::new(read_record) }
    }

    /// A reader of the index called `name`, whose build must have finished.
    pub fn open(
        name: &str,
        rows: impl Rows + Send + Sync + 'a,
        read_record: impl Fn(&str, &[u8]) -> Result<Record> + Send + Sync + 'a,
    ) -> Result<Self> {
        let index = IndexCatalog::load(&rows)?.get(name)?.clone();
        if !index.is_ready() {
            return Err(Error::IndexNotReady(name.into()));
        }
        Ok(Self::new(index, rows, read_record))
    }

    pub fn read_entry(&self, cursor: &mut Cursor) -> Result<Option<Entry>> {
        cursor.next(&*self.rows)?.map(|(key, value)| Entry::decode(key, value)).transpose()
    }

    /// The record of `entry` and its whole sort key, unless the entry is stale. It is if the record
    /// has just expired, or if a draft has changed it.
    pub fn resolve(&self, entry: &Entry) -> Result<Option<(Record, Vec<u8>)>> {
        let definition = &self.index.definition;
        let record = (self.read_record)(&definition.table, entry.get_record_key())?;
        let is_match =
            |sort_key: &Vec<u8>| Entry::new(&self.index, sort_key, record.key()) == *entry;
        let sort_key = list_sort_keys(definition, &record).into_iter().find(is_match);
        Ok(sort_key.map(|sort_key| (record, sort_key)))
    }
}
