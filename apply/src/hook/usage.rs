//! Counting what the records of a table take of its budget, in the commit that changes them.

use std::sync::Arc;

use applyonce_engine::{Driver, Rows};
use foldhash::HashMap;

use crate::error::Result;
use crate::merge::Row;
use crate::model::RecentReads;
use crate::record::Record;
use crate::storage::{Journal, Key, Keyspace, RecordUsage, StoredTables, TableUsage, keys};
use crate::table::Tables;

/// The size of a record's two usage rows, without its key.
const USAGE_ROW_BYTES: usize = 32;
/// An engine copies about this much, besides the row, to change one.
const CHANGE_OVERHEAD_BYTES: u64 = 4096;
/// The space that a checkpoint frees is reused only a few checkpoints later. So one checkpoint
/// replaces at most this fraction of the budgets.
const CHECKPOINTS_PER_BUDGET: u64 = 8;
/// In an engine that is much larger than the budgets, it may replace this fraction of the engine.
const CHECKPOINTS_PER_ENGINE: u64 = 64;
const MIN_CHECKPOINT_BYTES: u64 = 64 << 10;

/// Keeps the usage rows of the tables with a budget.
pub struct UsageCounter {
    pub reads: Arc<RecentReads>,
    driver: Arc<dyn Driver>,
    tables: Tables,
    /// By the prefix of the table's record keys.
    budgets: HashMap<Key, u64>,
    /// The usage that commits have added, and eviction has not caught up with.
    pub added_bytes: u64,
    /// The size of the records written since `checkpoint_tick`, each counted once.
    dirty_bytes: u64,
    checkpoint_tick: u64,
    /// The size of the engine's files, when maintenance last measured it.
    pub engine_bytes: u64,
}

impl UsageCounter {
    pub fn new(driver: Arc<dyn Driver>) -> Self {
        Self {
            reads: Arc::default(),
            driver,
            tables: Tables::default(),
            budgets: HashMap::default(),
            added_bytes: 0,
            dirty_bytes: 0,
            checkpoint_tick: 0,
            engine_bytes: 0,
        }
    }

    /// Adopts the `stored` table options.
    pub fn reload(&mut self, rows: &impl Rows, stored: &StoredTables) -> Result<()> {
        self.tables = Tables::without_functions(stored);
        self.budgets.clear();
        for (table, budget_bytes) in stored.list_budgets() {
            let prefix = Keyspace::Records.build_key(table, &[]);
            self.reads.raise_tick(TableUsage::load(rows, &prefix)?.last_tick);
            self.budgets.insert(prefix, budget_bytes);
        }
        self.reads.set_tables(stored.list_budgets().map(|(table, _)| table.into()).collect());
        self.start_checkpoint();
        Ok(())
    }

    /// The budget of each table that has one, by the prefix of its record keys.
    pub fn budgets(&self) -> &HashMap<Key, u64> {
        &self.budgets
    }

    pub fn has_budget(&self, record: &[u8]) -> bool {
        !self.budgets.is_empty() && self.budgets.contains_key(keys::get_table_tombstone_key(record))
    }

    /// Counts the new state of a record as its latest use, if its table has a budget.
    pub fn count_change(&mut self, new: &Record, journal: &mut Journal) -> Result<()> {
        if self.budgets.is_empty() {
            return Ok(());
        }
        let record = Keyspace::Records.build_key(new.table(), new.key());
        self.count_write(journal, &record, &new.row())
    }

    /// As [`count_change`](Self::count_change), for a row.
    pub fn count_write(&mut self, journal: &mut Journal, record: &[u8], row: &Row) -> Result<()> {
        if !self.has_budget(record) || keys::is_table_tombstone(record) {
            return Ok(());
        }
        let old = RecordUsage::load(&journal.buffer, record)?;
        let tick = self.reads.advance_tick();
        let bytes = self.measure_row(record, row);
        let new = bytes.map(|bytes| RecordUsage { bytes, used_tick: tick, written_tick: tick });
        if let Some(bytes) = bytes {
            self.added_bytes = self.added_bytes.saturating_add(bytes);
            if old.is_none_or(|old| old.written_tick < self.checkpoint_tick) {
                self.dirty_bytes += bytes + CHANGE_OVERHEAD_BYTES;
            }
        }
        RecordUsage::replace(journal, record, old, new)
    }

    /// Counts a row that no write has changed. A record keeps its position in the queue.
    pub fn recount_row(&self, journal: &mut Journal, record: &[u8], row: &Row) -> Result<()> {
        if !self.has_budget(record) || keys::is_table_tombstone(record) {
            return Ok(());
        }
        let old = RecordUsage::load(&journal.buffer, record)?;
        let used_tick = old.map_or_else(|| self.reads.advance_tick(), |old| old.used_tick);
        let bytes = self.measure_row(record, row);
        let new = bytes.map(|bytes| RecordUsage { bytes, used_tick, written_tick: 0 });
        RecordUsage::replace(journal, record, old, new)
    }

    /// The disk space of a record, if it has something to evict.
    fn measure_row(&self, record: &[u8], row: &Row) -> Option<u64> {
        let rules = self.tables.get(record).rules();
        let is_evictable = row.fill.is_some() || (rules.is_cache && row.holds_body(&rules));
        if !is_evictable {
            return None;
        }
        let row_bytes = self.driver.estimate_disk_bytes(record.len() + row.encode().len());
        let usage_bytes = 2 * self.driver.estimate_disk_bytes(record.len() + USAGE_ROW_BYTES / 2);
        let value_bytes: u64 = row.list_references().iter().map(|value| value.size_bytes).sum();
        Some((row_bytes + usage_bytes) as u64 + value_bytes)
    }

    #[inline]
    pub fn needs_checkpoint(&self) -> bool {
        if self.dirty_bytes < MIN_CHECKPOINT_BYTES {
            return false;
        }
        let total_budget = self.budgets.values().copied().fold(0, u64::saturating_add);
        self.dirty_bytes >= total_budget / CHECKPOINTS_PER_BUDGET
            && self.dirty_bytes >= self.engine_bytes / CHECKPOINTS_PER_ENGINE
    }

    pub fn start_checkpoint(&mut self) {
        self.dirty_bytes = 0;
        self.checkpoint_tick = self.reads.advance_tick();
    }
}
