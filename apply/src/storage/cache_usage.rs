//! The rows that order the cached records of a table with a budget by their last use.
//!
//! Each such record has a [`RecordUsage`] and an entry in the *eviction queue*. The table's
//! [`TableUsage`] is always their sum.

use std::collections::BTreeMap;

use applyonce_audit::codec;
use applyonce_engine::{Cursor, KeyRange, Rows};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::journal::Journal;
use super::keys::{self, Key, Keyspace};
use super::metadata::{self, Meta};
use crate::error::{Error, Result};

/// The tables that may have usage rows. Each has the key of the next record to count, until all
/// the records from before its budget are counted.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CountedTables(pub BTreeMap<Box<str>, Option<ByteBuf>>);

impl Meta for CountedTables {
    const NAME: &str = "counted tables";
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct TableUsage {
    pub bytes: u64,
    pub record_count: u64,
    /// No entry of the queue has a lower tick, so a scan need not pass over deleted ones.
    first_tick: u64,
    /// No entry has a higher tick.
    pub last_tick: u64,
}

impl TableUsage {
    /// The usage of the table of `record`.
    pub fn load(rows: &impl Rows, record: &[u8]) -> Result<Self> {
        let row = rows.get(&Self::build_key(record))?;
        row.map_or_else(|| Ok(Self::default()), |row| metadata::decode(&row, "cache usage"))
    }

    fn build_key(record: &[u8]) -> Key {
        keys::with_keyspace(keys::get_table_tombstone_key(record), Keyspace::CacheUsage)
    }

    /// The key and tick of the first record in the queue of the table with the key prefix `table`.
    pub fn find_oldest(&self, rows: &impl Rows, table: &[u8]) -> Result<Option<(Key, u64)>> {
        let queue = KeyRange::prefix(&keys::with_keyspace(table, Keyspace::EvictionQueue));
        let remaining = queue.at_least(&build_queue_key(table, self.first_tick));
        let mut cursor = Cursor::forward(remaining).with_expected_rows(1);
        cursor.next(rows)?.map(|(key, _)| parse_queue_key(key)).transpose()
    }

    /// Records that the queue of `table` has no entry below `tick`.
    pub fn raise_first_tick(journal: &mut Journal, table: &[u8], tick: u64) -> Result<()> {
        Self { first_tick: tick, ..Self::load(&journal.buffer, table)? }.save(journal, table)
    }

    fn save(&self, journal: &mut Journal, record: &[u8]) -> Result<()> {
        let row = (self.record_count > 0).then(|| codec::encode(self));
        journal.set(&Self::build_key(record), row.as_deref())
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RecordUsage {
    /// What the record counts towards the budget.
    pub bytes: u64,
    /// Its position in the queue.
    pub used_tick: u64,
    pub written_tick: u64,
}

impl RecordUsage {
    pub fn load(rows: &impl Rows, record: &[u8]) -> Result<Option<Self>> {
        let row = rows.get(&keys::with_keyspace(record, Keyspace::CacheUsage))?;
        row.map(|row| metadata::decode(&row, "cache usage")).transpose()
    }

    /// Replaces `old`, the stored usage of `record`, by `new`.
    pub fn replace(
        journal: &mut Journal,
        record: &[u8],
        old: Option<Self>,
        new: Option<Self>,
    ) -> Result<()> {
        if old.is_none() && new.is_none() {
            return Ok(());
        }
        let mut table = TableUsage::load(&journal.buffer, record)?;
        if let Some(old) = old {
            journal.set(&build_queue_key(record, old.used_tick), None)?;
            table.bytes = table.bytes.saturating_sub(old.bytes);
            table.record_count = table.record_count.saturating_sub(1);
        }
        if let Some(new) = new {
            journal.set(&build_queue_key(record, new.used_tick), Some(&[]))?;
            table.bytes = table.bytes.saturating_add(new.bytes);
            table.record_count = table.record_count.saturating_add(1);
            if table.record_count == 1 || new.used_tick < table.first_tick {
                table.first_tick = new.used_tick;
            }
            table.last_tick = table.last_tick.max(new.used_tick);
        }
        let row = new.map(|new| codec::encode(&new));
        journal.set(&keys::with_keyspace(record, Keyspace::CacheUsage), row.as_deref())?;
        table.save(journal, record)
    }
}

fn build_queue_key(record: &[u8], tick: u64) -> Key {
    let table = keys::get_table_tombstone_key(record);
    let mut key = keys::with_keyspace(table, Keyspace::EvictionQueue);
    key.extend(tick.to_be_bytes());
    key.extend(keys::get_suffix(record));
    key
}

fn parse_queue_key(key: &[u8]) -> Result<(Key, u64)> {
    let Some((tick, suffix)) = keys::get_suffix(key).split_first_chunk() else {
        return Err(Error::DamagedRow("eviction queue"));
    };
    let mut record = keys::with_keyspace(keys::get_table_tombstone_key(key), Keyspace::Records);
    record.extend(suffix);
    Ok((record, u64::from_be_bytes(*tick)))
}

/// Checks a row of `CacheUsage` or `EvictionQueue` against its counterpart in the other.
pub fn check_usage_row(rows: &impl Rows, key: &[u8]) -> Result<()> {
    let is_valid = if Keyspace::EvictionQueue.contains_key(key) {
        let (record, tick) = parse_queue_key(key)?;
        RecordUsage::load(rows, &record)?.is_some_and(|usage| usage.used_tick == tick)
    } else if keys::is_table_tombstone(key) {
        TableUsage::load(rows, key)?.record_count > 0
    } else if let Some(usage) = RecordUsage::load(rows, key)? {
        rows.get(&build_queue_key(key, usage.used_tick))?.is_some()
    } else {
        false
    };
    if is_valid { Ok(()) } else { Err(Error::DamagedRow("cache usage")) }
}
