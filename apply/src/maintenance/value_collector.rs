//! Deleting the large values that neither the log, a row, a view nor a record in memory refers to.

use std::sync::Arc;
use std::time::Instant;

use applyonce_audit::Position;
use applyonce_engine::{Cursor, KeyRange};
use foldhash::HashMap;

use crate::error::Result;
use crate::inner::{STEP_VALUES, StoreInner};
use crate::model::ValueId;
use crate::storage::{Keyspace, LoggedValueBytes, ValueOwner};

/// Sweeps the owner rows, a few in each round of maintenance, while the store changes.
pub struct ValueCollector {
    inner: Arc<StoreInner>,
    /// The owner rows that the current sweep has yet to read.
    unswept: Option<KeyRange>,
    is_full_sweep_requested: bool,
    /// The first and the next log position when the last sweep began.
    swept_positions: Option<(Position, Position)>,
    /// The values that wait for views or records, and when a checkpoint outdated the last view
    /// that can refer to each.
    unreferenced: HashMap<ValueId, Instant>,
}

impl ValueCollector {
    pub fn new(inner: Arc<StoreInner>) -> Self {
        Self {
            inner,
            unswept: None,
            is_full_sweep_requested: false,
            swept_positions: None,
            unreferenced: HashMap::default(),
        }
    }

    /// Makes the next round sweep all owner rows.
    pub fn request_full_sweep(&mut self) {
        self.is_full_sweep_requested = true;
    }

    /// Runs one round, which ends with the first step that finds little garbage.
    pub fn collect(&mut self) -> Result<()> {
        let is_exhaustive = std::mem::take(&mut self.is_full_sweep_requested);
        let files = &self.inner.node.values;
        if !files.is_used() {
            return Ok(());
        }
        if files.take_orphan_sweep_request() {
            self.inner.delete_orphaned_values().inspect_err(|_| files.request_orphan_sweep())?;
        }
        let positions = self.inner.log.positions();
        let has_changed = self.swept_positions != Some((positions.start, positions.end));
        if is_exhaustive || (has_changed && self.unswept.is_none()) {
            self.swept_positions = Some((positions.start, positions.end));
            self.unswept = Some(Keyspace::ValueOwners.full_range());
        }
        let swept = self.sweep(positions.start, is_exhaustive);
        self.delete_released_values()?;
        swept?;
        self.delete_pruned_sizes(positions.start)
    }

    fn sweep(&mut self, log_start: Position, is_exhaustive: bool) -> Result<()> {
        let mut found = Vec::new();
        let mut unswept = self.unswept.clone();
        while let Some(range) = &unswept {
            let is_candidate = |id, owner: &ValueOwner| {
                owner.position < Some(log_start) && !self.unreferenced.contains_key(&id)
            };
            let (ids, remaining) = self.inner.find_unreferenced_values(range, is_candidate)?;
            unswept = remaining;
            found.extend_from_slice(&ids);
            if !is_exhaustive && ids.len() < STEP_VALUES / 8 {
                break;
            }
        }
        if !found.is_empty() {
            // A pruned segment whose file still exists is part of the log again after a crash.
            self.inner.log.delete_pruned()?;
            self.inner.checkpoint()?;
            let now = Instant::now();
            self.unreferenced.extend(found.into_iter().map(|id| (id, now)));
        }
        self.unswept = unswept;
        Ok(())
    }

    fn delete_released_values(&mut self) -> Result<()> {
        let now = Instant::now();
        let outdated_views = self.inner.buffer.list_outdated_views();
        let oldest_age = outdated_views.iter().map(|views| views.age).max();
        let is_released = |id: ValueId, outdated_at: Instant| {
            oldest_age < Some(now - outdated_at) && !self.inner.node.values.is_pinned(id)
        };
        let released = self.unreferenced.iter().filter(|(id, time)| is_released(**id, **time));
        let ids: Vec<_> = released.map(|(id, _)| *id).collect();
        self.inner.delete_values(&ids)?;
        for id in &ids {
            self.unreferenced.remove(id);
        }
        metrics::counter!("applyonce_collected_values_total").increment(ids.len() as u64);
        Ok(())
    }

    fn delete_pruned_sizes(&self, log_start: Position) -> Result<()> {
        loop {
            let keys = self.inner.read(|rows| {
                let mut cursor = Cursor::forward(LoggedValueBytes::build_range_before(log_start));
                let mut keys = Vec::new();
                while keys.len() < STEP_VALUES
                    && let Some((key, _)) = cursor.next(rows)?
                {
                    keys.push(key.to_vec());
                }
                Ok(keys)
            })?;
            if keys.is_empty() {
                return Ok(());
            }
            self.inner.with_commit_lock_synced(|committer| {
                committer
                    .commit_rows(|journal| keys.iter().try_for_each(|key| journal.set(key, None)))
            })?;
        }
    }
}
