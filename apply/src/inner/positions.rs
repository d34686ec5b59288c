//! Publishing which log positions are valid, for readers that do not take the commit lock.

use std::sync::atomic::Ordering;

use applyonce_audit::Position;

use super::StoreInner;
use crate::commit::Committer;
use crate::error::{Error, Result};
use crate::storage::{ImportGaps, Journal, LogBounds, Meta, PositionOffset};

impl StoreInner {
    /// The first internal position from which the log holds every change to records.
    pub fn get_log_complete_from(&self) -> Position {
        Position(self.log_complete_from.load(Ordering::SeqCst))
    }

    pub fn get_position_offset(&self) -> PositionOffset {
        PositionOffset(self.position_offset.load(Ordering::SeqCst))
    }

    /// Makes feeds use `offset`. The rows must durably hold it.
    pub fn publish_position_offset(&self, offset: PositionOffset) {
        self.position_offset.store(offset.0, Ordering::SeqCst);
    }

    /// The error for a reader whose position the log does not cover.
    pub fn build_needs_snapshot_error(&self) -> Error {
        let first = self.log.positions().start.max(self.get_log_complete_from());
        Error::NeedsSnapshot { first: self.get_position_offset().to_public(first) }
    }

    /// Raises the offset, in one commit with the rows that `stage_rows` sets.
    pub fn rebase_positions(
        &self,
        stage_rows: impl FnOnce(&mut Journal) -> Result<()>,
    ) -> Result<()> {
        self.with_commit_lock_synced(|committer| {
            let mut bounds = LogBounds::load(committer.rows())?;
            // Pruned segments that are not yet deleted reappear after a crash.
            bounds.complete_from = bounds.complete_from.max(self.log.positions().start);
            // The entry below is still published under the old offset.
            let end = committer.last_position().next().next();
            let offset = committer.position_offset().rebase(bounds.complete_from, end)?;
            committer.commit_rows(|journal| {
                journal.save(&bounds)?;
                journal.save(&offset)?;
                journal.save(&ImportGaps::default())?;
                stage_rows(journal)
            })?;
            committer.end_frame()?.wait().map_err(|cause| Error::outcome_unknown(None, cause))?;
            committer.set_position_offset(offset);
            self.publish_position_offset(offset);
            Ok(())
        })
    }

    /// Runs `change`, which modifies records without logging them, and makes feeds from earlier
    /// positions fail with `NeedsSnapshot`.
    pub fn run_unlogged_change(
        &self,
        committer: &mut Committer,
        change: impl FnOnce(&mut Committer) -> Result<()>,
    ) -> Result<()> {
        // The first gap entry is durable no later than the change. The second is for a reader that
        // got its position after the first, but together with the old records.
        self.record_log_gap(committer)?;
        change(committer)?;
        self.record_log_gap(committer)
    }

    fn record_log_gap(&self, committer: &mut Committer) -> Result<()> {
        // Saving the bounds appends an entry, so a subscriber at the end of the log also wakes up
        // and fails.
        let complete_from = committer.last_position().next().next();
        let bounds = LogBounds { complete_from, ..LogBounds::load(committer.rows())? };
        committer.commit_rows(|journal| journal.save(&bounds))?;
        self.log_complete_from.store(complete_from.0, Ordering::SeqCst);
        Ok(())
    }
}
