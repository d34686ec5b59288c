//! Merging two stores' states. Stamps name the transaction of every write that still affects a
//! record, so the records of one state can be decomposed into writes, and those that the staging
//! store has no receipt for are merged into it. This needs no log, so it works however much has
//! been pruned.
//!
//! A write that the staging store has a receipt for is not merged: if it is absent there, it was
//! deleted and collected. The exception is a write above the horizon with a randomized log key,
//! whose receipt may be for [another branch](super::forks). Its stamp shows whether it is new.

use std::collections::BTreeSet;

use applyonce_audit::{Identity, StampRef, Version};
use applyonce_engine::{BufferView, Rows};

use super::forks::has_row_stamp;
use super::staging_store::StagingStore;
use crate::error::{Error, Result};
use crate::merge::{Row, Slot, StampedWrite, WriteSink, decompose};
use crate::model::is_randomized;
use crate::storage::{
    Horizon, Keyspace, ReadOnlyOperands, RecordCopy, for_each_row, has_received, join_copies, keys,
};

/// An error names this many transactions at most.
const MAX_REPORTED_CONFLICTS: usize = 100;

/// What to do with an unseen write at or below the horizon that has a randomized log key.
#[derive(Clone, Copy, PartialEq)]
pub enum LateWrites {
    Fail,
    Discard,
}

pub struct SnapshotMerger<'a> {
    pub staging: &'a mut StagingStore,
    /// The rows of `staging` before the merge.
    original: &'a BufferView,
    /// The horizon of `staging`, which must not be below that of the other state.
    horizon: Option<Version>,
    late_writes: LateWrites,
    conflicts: BTreeSet<Identity>,
    discarded: BTreeSet<Identity>,
}

impl<'a> SnapshotMerger<'a> {
    pub fn new(
        staging: &'a mut StagingStore,
        original: &'a BufferView,
        horizon: Option<Version>,
        late_writes: LateWrites,
    ) -> Self {
        let conflicts = BTreeSet::new();
        Self { staging, original, horizon, late_writes, conflicts, discarded: BTreeSet::new() }
    }

    /// Merges the writes of `other` that the staging store lacks. That must already have the
    /// markers of both. Returns the transactions of which it has discarded a write.
    pub fn run(mut self, other: &impl Rows, other_horizon: Horizon) -> Result<BTreeSet<Identity>> {
        // A new gap records the horizon.
        self.staging.save(&Horizon { effective: self.horizon, ..Horizon::default() })?;
        for_each_row(other, Keyspace::Records.full_range(), |key, row| {
            let row = Row::decode(Some(row))?;
            let operands = &mut ReadOnlyOperands { rows: other, record: key };
            let may_be_ahead = !row.extension.is_empty() && row.decode_extension().may_be_ahead;
            decompose(row, operands, &mut RecordMerger { merger: &mut self, key, may_be_ahead })?;
            self.fill_gaps((other, other_horizon), key, row)
        })?;
        if let Some(horizon) = self.horizon
            && !self.conflicts.is_empty()
        {
            let transactions = self.conflicts.into_iter().collect();
            return Err(Error::UnsharedBelowHorizon { transactions, horizon });
        }
        self.staging.copy(other, Keyspace::Receipts)?;
        Ok(self.discarded)
    }

    /// Records a conflict if the staging store lacks the write at `stamp` and it is at or below the
    /// horizon.
    pub fn check_horizon(&mut self, stamp: StampRef) -> Result<()> {
        if Some(stamp.version) <= self.horizon
            && !stamp.is_forget
            && !self.is_discardable(&stamp)
            && self.conflicts.len() < MAX_REPORTED_CONFLICTS
            && self.is_unseen(&stamp)?
        {
            self.conflicts.insert(Identity { origin: stamp.origin.into(), log_key: stamp.log_key });
        }
        Ok(())
    }

    /// A stamp whose origin was collected is below both horizons, so both states have its write.
    fn is_unseen(&mut self, stamp: &StampRef) -> Result<bool> {
        let StagingStore { receipts, journal, .. } = &mut *self.staging;
        Ok(!stamp.origin.is_empty()
            && receipts.received_up_to(&journal.buffer, stamp.origin, stamp.log_key)?
                < Some(stamp.log_key))
    }

    fn is_discardable(&self, stamp: &StampRef) -> bool {
        self.late_writes == LateWrites::Discard
            && Some(stamp.version) <= self.horizon
            && !stamp.is_forget
            && is_randomized(stamp.origin, stamp.log_key)
    }

    /// Whether to merge the write at `stamp`. `is_held` looks for it in the original rows.
    fn must_merge(
        &mut self,
        stamp: StampRef,
        is_held: impl FnOnce(&BufferView) -> Result<bool>,
    ) -> Result<bool> {
        if self.is_unseen(&stamp)? {
            let is_discarded = self.is_discardable(&stamp);
            if is_discarded {
                self.discarded
                    .insert(Identity { origin: stamp.origin.into(), log_key: stamp.log_key });
            }
            return Ok(!is_discarded);
        }
        let may_be_on_other_branch = Some(stamp.version) > self.horizon
            && !stamp.is_forget
            && is_randomized(stamp.origin, stamp.log_key);
        Ok(may_be_on_other_branch && !is_held(self.original)?)
    }

    /// Takes the parts of the body that the staging store has only as projections from `row`.
    fn fill_gaps(
        &mut self,
        (other, other_horizon): (&impl Rows, Horizon),
        key: &[u8],
        row: Row,
    ) -> Result<()> {
        if !self.staging.has_extended_rows {
            return Ok(());
        }
        let journal = &mut self.staging.journal;
        let stored = journal.buffer.get(key)?;
        let staged_row = Row::decode(stored.as_deref())?;
        if staged_row.gaps().is_empty() {
            return Ok(());
        }
        let staged = RecordCopy::read(&journal.buffer, key, staged_row, self.horizon)?;
        let mut copy = RecordCopy::read(other, key, row, other_horizon.effective)?;
        // A horizon takes effect only once every member that has promised it holds all its writes.
        copy.complete_through = other_horizon.promised.min(self.horizon).max(copy.horizon);
        let record = (key, self.staging.tables.get(key).rules());
        let joined =
            join_copies(journal, record, &staged, &copy, |stamp| has_received(other, stamp))?;
        self.staging.set(key, &joined)
    }
}

/// Merges the unseen writes of one record.
struct RecordMerger<'a, 'b> {
    merger: &'a mut SnapshotMerger<'b>,
    key: &'a [u8],
    may_be_ahead: bool,
}

impl WriteSink for RecordMerger<'_, '_> {
    fn is_needed(&mut self, stamp: StampRef, slot: Option<Slot>) -> Result<bool> {
        self.merger.must_merge(stamp, |rows| match slot {
            None => has_row_stamp(rows, self.key, stamp),
            // A store that holds the whole patch has no gap for it.
            Some(Slot::Gap) => Ok(true),
            Some(slot) => {
                let key = keys::build_slot_key(Keyspace::Operands, self.key, slot, stamp);
                Ok(rows.get(&key)?.is_some())
            }
        })
    }

    fn merge(&mut self, writes: &[StampedWrite]) -> Result<()> {
        // Imported records have no receipts, so one that both states hold is merged again, with no
        // effect.
        if self.merger.staging.merge(self.key, writes.iter().copied(), self.may_be_ahead)? {
            writes.iter().try_for_each(|(stamp, _)| self.merger.check_horizon(*stamp))?;
        }
        Ok(())
    }
}
