//! Running a backfill's batches while commits continue.

use std::time::Instant;

use super::StoreInner;
use crate::commit::{BATCH_ROWS, Backfiller};
use crate::error::Result;
use crate::model::Counts;

/// A step holds the commit lock for this many batches per batch of writes since the previous step,
/// so that a backfill outpaces any writer.
const BATCHES_PER_WRITE_BATCH: u64 = 4;
const MIN_STEP_BATCHES: u64 = 4;
const MAX_STEP_BATCHES: u64 = 512;

impl StoreInner {
    /// Calls `run_batch` until it returns `true`, or for one step past `deadline`. Returns whether
    /// it has finished. The lock is released, and the log synced, after each step.
    pub fn run_backfill(
        &self,
        deadline: Option<Instant>,
        mut run_batch: impl FnMut(&mut Backfiller) -> Result<bool>,
    ) -> Result<bool> {
        let mut previous_write_count = None;
        loop {
            self.check_open()?;
            let is_finished = self.with_commit_lock_synced(|committer| {
                let Counts { writes_applied, writes_merged, .. } = committer.counts();
                let write_count = writes_applied + writes_merged;
                let new_writes =
                    write_count - previous_write_count.replace(write_count).unwrap_or(write_count);
                let quota = BATCHES_PER_WRITE_BATCH * new_writes / BATCH_ROWS as u64;
                for _ in 0..quota.clamp(MIN_STEP_BATCHES, MAX_STEP_BATCHES) {
                    if run_batch(&mut committer.backfiller())? {
                        return Ok(true);
                    }
                }
                Ok(false)
            })?;
            if is_finished || deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Ok(is_finished);
            }
        }
    }

    /// Deletes the rows of retired hooks, dropped indexes and interrupted backfills.
    pub fn delete_orphans(&self) -> Result<()> {
        self.run_backfill(None, |backfiller| backfiller.delete_orphans()).map(drop)
    }

    /// Resumes unfinished index builds, and deletes orphaned rows. Returns whether all is done.
    pub fn resume_backfills(&self, deadline: Option<Instant>) -> Result<bool> {
        let has_work = self.with_committer(|committer| {
            let backfiller = committer.backfiller();
            Ok(backfiller.may_have_orphans() || backfiller.find_unbuilt_index()?.is_some())
        })?;
        if !has_work {
            return Ok(true);
        }
        self.run_backfill(deadline, |backfiller| match backfiller.find_unbuilt_index()? {
            Some(name) => backfiller.build_index(&name).map(|_| false),
            None => backfiller.delete_orphans(),
        })
    }
}
