//! Checking that index entries and records match.

use applyonce_engine::Rows;

use super::report::{Problem, RecordKey};
use crate::error::{Error, Result};
use crate::index::{Entry, IndexCatalog, StoredIndex, build_entries};
use crate::record::{HookTime, LocalNode, Record};
use crate::storage::{Keyspace, Meta};

/// Checks the rows of one view against its indexes.
pub struct IndexChecker<'a, R> {
    rows: &'a R,
    node: &'a LocalNode,
    indexes: Vec<StoredIndex>,
}

impl<'a, R: Rows> IndexChecker<'a, R> {
    pub fn new(rows: &'a R, node: &'a LocalNode) -> Result<Self> {
        let indexes = ignore_damage(IndexCatalog::load(rows))?.indexes;
        Ok(Self { rows, node, indexes })
    }

    /// The problems of a record that lacks an entry, or of an entry that matches no record.
    pub fn check_row(&self, key: &[u8], value: &[u8]) -> Result<Vec<Problem>> {
        if self.indexes.is_empty() {
            return Ok(Vec::new());
        }
        ignore_damage(match Keyspace::from_key(key) {
            Some(Keyspace::Records) => self.check_record(key, value),
            Some(Keyspace::IndexEntries) => self.check_entry(key, value),
            _ => Ok(Vec::new()),
        })
    }

    fn check_record(&self, key: &[u8], row: &[u8]) -> Result<Vec<Problem>> {
        let record = Record::new(self.node, key, Some(row.to_vec()), &HookTime(self.rows))?;
        let mut problems = Vec::new();
        for index in &self.indexes {
            if !index.is_ready() || index.definition.table != record.table() {
                continue;
            }
            for entry in build_entries(index, &record) {
                if self.rows.get(&entry.key)?.is_none() {
                    problems.push(build_problem(index, record.key()));
                    break;
                }
            }
        }
        Ok(problems)
    }

    fn check_entry(&self, key: &[u8], value: &[u8]) -> Result<Vec<Problem>> {
        let is_owner = |index: &&StoredIndex| key.starts_with(&index.get_key_prefix());
        // The entries of a dropped index wait for their deletion.
        let Some(index) = self.indexes.iter().find(is_owner) else { return Ok(Vec::new()) };
        let entry = Entry::decode(key, value)?;
        let record_key = entry.get_record_key();
        let table = &index.definition.table;
        let record = Record::read(self.rows, self.node, table, record_key, &HookTime(self.rows))?;
        if build_entries(index, &record).contains(&entry) {
            return Ok(Vec::new());
        }
        Ok(vec![build_problem(index, record_key)])
    }
}

fn build_problem(index: &StoredIndex, key: &[u8]) -> Problem {
    let record = RecordKey { table: index.definition.table.clone(), key: key.into() };
    Problem::Index { index: index.definition.name.clone(), record }
}

/// A row that does not decode is reported when the scan reaches it.
fn ignore_damage<T: Default>(result: Result<T>) -> Result<T> {
    match result {
        Err(Error::DamagedRow(_) | Error::DamagedRecord { .. }) => Ok(T::default()),
        result => result,
    }
}
