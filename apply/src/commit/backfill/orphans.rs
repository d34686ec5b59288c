//! Deleting the rows of retired hooks, dropped indexes and interrupted backfills. No forget would
//! delete them, so a purge first finishes this sweep.

use applyonce_engine::KeyRange;

use super::{Backfiller, visit_batch};
use crate::error::Result;
use crate::hook::list_live_ranges;
use crate::storage::{Keyspace, has_row};

/// The key from which orphaned rows may exist, or `None` if there are none. It is not stored, since
/// it contains payload, so each open sweeps again.
pub struct OrphanSweep(Option<Vec<u8>>);

impl Default for OrphanSweep {
    fn default() -> Self {
        Self(Some(Vec::new()))
    }
}

impl OrphanSweep {
    pub fn restart(&mut self) {
        *self = Self::default();
    }
}

impl Backfiller<'_> {
    pub fn may_have_orphans(&self) -> bool {
        self.orphans.0.is_some()
    }

    /// Deletes a batch of orphaned rows. Returns whether none is left.
    pub fn delete_orphans(&mut self) -> Result<bool> {
        let is_finished = self.delete_orphans_in(Keyspace::HookRows)?
            && self.delete_orphans_in(Keyspace::IndexEntries)?;
        if is_finished {
            self.orphans.0 = None;
        }
        Ok(is_finished)
    }

    /// As [`delete_orphans`](Self::delete_orphans). Keyspaces must be swept in key order.
    pub(super) fn delete_orphans_in(&mut self, keyspace: Keyspace) -> Result<bool> {
        let Some(sweep_from) = &self.orphans.0 else { return Ok(true) };
        let unswept = keyspace.full_range().at_least(sweep_from);
        if unswept.is_empty() {
            return Ok(true);
        }
        let mut live_ranges = list_live_ranges(self.commit_log.rows(), keyspace)?;
        live_ranges.extend(self.runner.registry.list_backfill_ranges());
        for gap in subtract_ranges(unswept, live_ranges) {
            let mut resume_from = None;
            // An empty commit could still start a checkpoint, which a full disk would fail.
            if has_row(self.commit_log.rows(), gap.clone())? {
                resume_from = self.commit_log.commit_rows(|journal| {
                    visit_batch(journal, gap, |journal, key, _| journal.set(key, None))
                })?;
            }
            if resume_from.is_some() {
                self.orphans.0 = resume_from;
                return Ok(false);
            }
        }
        self.orphans.0 = keyspace.full_range().end;
        Ok(true)
    }
}

/// The parts of `range` that are outside the disjoint ranges `excluded`, in order.
fn subtract_ranges(mut range: KeyRange, mut excluded: Vec<KeyRange>) -> Vec<KeyRange> {
    excluded.sort_by(|left, right| left.start.cmp(&right.start));
    let mut gaps = Vec::new();
    for KeyRange { start, end } in excluded {
        gaps.push(range.clone().below(&start));
        range = range.at_least(&end.unwrap_or_default());
    }
    gaps.push(range);
    gaps
}
