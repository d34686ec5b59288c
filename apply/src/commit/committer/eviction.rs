//! Evicting the least recently used records of the tables that are over their budget. A writer does
//! this itself before it releases the commit lock, so it cannot outrun eviction.

use std::sync::Arc;

use super::Committer;
use crate::commit::commit_log::catch_panic;
use crate::error::{Error, Result};
use crate::model::RecentReads;
use crate::storage::{RecordUsage, TableUsage, keys};

/// A writer evicts up to this multiple of what it has added. Maintenance evicts any other excess,
/// as after a budget was lowered.
const EVICTION_FACTOR: u64 = 2;
/// One round moves this many records that were read to their new position in the queue, and one
/// more for each `BYTES_PER_REQUEUE` that it must evict. That bounds the delay of a small commit.
const MIN_REQUEUES: u64 = 1024;
const BYTES_PER_REQUEUE: u64 = 64;

/// What a round of eviction may still do in one table.
struct Quota {
    bytes: u64,
    requeues: u64,
}

impl Committer {
    pub fn recent_reads(&self) -> &Arc<RecentReads> {
        &self.stager.hooks().usage.reads
    }

    /// Makes room for what the commits since the last call have added. Those commits stand, so a
    /// failure is only logged.
    #[inline]
    pub fn enforce_budgets(&mut self) {
        if self.stager.hooks().usage.added_bytes > 0
            && let Err(error) = catch_panic(|| self.evict_for_writes())
        {
            tracing::warn!(%error, "eviction failed and will be retried");
        }
    }

    fn evict_for_writes(&mut self) -> Result<()> {
        let max_bytes = self.hooks().usage.added_bytes.saturating_mul(EVICTION_FACTOR);
        let evicted = self.evict_excess(max_bytes);
        // A round that has only requeued leaves its work to the next one.
        if !evicted.as_ref().is_ok_and(|quota| quota.iter().any(|quota| quota.requeues == 0)) {
            self.hooks().usage.added_bytes = 0;
        }
        if self.hooks().usage.needs_checkpoint() {
            self.check_not_poisoned()?;
            self.freeze()?;
            self.hooks().usage.start_checkpoint();
        }
        evicted.map(drop)
    }

    /// Evicts up to about `max_bytes` from each table that is over its budget. Returns whether
    /// that was enough.
    pub fn evict_over_budget(&mut self, max_bytes: u64) -> Result<bool> {
        Ok(self.evict_excess(max_bytes)?.is_empty())
    }

    /// Returns the remaining quota of each table that is still over its budget.
    fn evict_excess(&mut self, max_bytes: u64) -> Result<Vec<Quota>> {
        self.check_not_poisoned()?;
        let mut unfinished = Vec::new();
        let mut result = Ok(());
        for (table, budget_bytes) in self.hooks().usage.budgets().clone() {
            let requeues = MIN_REQUEUES + max_bytes / BYTES_PER_REQUEUE;
            let mut quota = Quota { bytes: max_bytes, requeues };
            match self.evict_from_table(&table, budget_bytes, &mut quota) {
                Ok(true) => {}
                Ok(false) => unfinished.push(quota),
                Err(error) => result = Err(error),
            }
        }
        result.map(|()| unfinished)
    }

    fn evict_from_table(&mut self, table: &[u8], budget: u64, quota: &mut Quota) -> Result<bool> {
        loop {
            let usage = TableUsage::load(self.rows(), table)?;
            if usage.bytes <= budget {
                return Ok(true);
            }
            if quota.bytes == 0 || quota.requeues == 0 {
                return Ok(false);
            }
            let damaged = || Error::DamagedRow("cache usage");
            let (record, tick) = usage.find_oldest(self.rows(), table)?.ok_or_else(damaged)?;
            let oldest = RecordUsage::load(self.rows(), &record)?.ok_or_else(damaged)?;
            self.commit_rows(|journal| TableUsage::raise_first_tick(journal, table, tick))?;

            let (table_name, key) = keys::split_key(&record).ok_or_else(damaged)?;
            let read_tick = self.recent_reads().get_read_tick(&table_name, key);
            if let Some(read_tick) = read_tick.filter(|read_tick| *read_tick > tick) {
                self.requeue_record(&record, oldest, read_tick)?;
                quota.requeues -= 1;
            } else {
                self.evict_oldest(&record, oldest)?;
                quota.bytes = quota.bytes.saturating_sub(oldest.bytes.max(1));
            }
        }
    }

    fn evict_oldest(&mut self, record: &[u8], usage: RecordUsage) -> Result<()> {
        match self.evict_body(record) {
            Ok(true) => {
                metrics::counter!("applyonce_evictions_total").increment(1);
                Ok(())
            }
            // A restore leaves out fills.
            Ok(false) => {
                self.commit_rows(|journal| RecordUsage::replace(journal, record, Some(usage), None))
            }
            // One record on which a hook fails must not block the queue.
            Err(error) => {
                let tick = self.recent_reads().advance_tick();
                self.requeue_record(record, usage, tick)?;
                Err(error)
            }
        }
    }

    fn requeue_record(&mut self, record: &[u8], old: RecordUsage, used_tick: u64) -> Result<()> {
        let new = RecordUsage { used_tick, ..old };
        self.commit_rows(|journal| RecordUsage::replace(journal, record, Some(old), Some(new)))
    }
}
