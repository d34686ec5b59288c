//! Changes to a shard's state, which are made one at a time.

use applyonce::Time;
use parking_lot::MutexGuard;

use crate::inner::FenceInner;
use crate::state::{Hosting, ShardState, StoredShard};
use crate::{Generation, Phase, Result};

/// The number of ended epochs for which a stale read can be verified.
const MAX_ENDED_EPOCHS: usize = 64;

/// Exclusive access to change one shard.
pub(crate) struct ShardChange<'a> {
    pub shard: &'a ShardState,
    fence: &'a FenceInner,
    pub tenure: MutexGuard<'a, Option<u64>>,
}

impl FenceInner {
    pub fn lock_shard<'a>(&'a self, shard: &'a ShardState) -> ShardChange<'a> {
        ShardChange { shard, fence: self, tenure: shard.change_lock.lock() }
    }

    /// Locks a shard that this node hosts, and advances its generation if that is due.
    pub fn lock_hosted_shard(&self, name: &str) -> Result<ShardChange<'_>> {
        let mut change = self.lock_shard(self.find_shard(name)?);
        change.advance_if_due()?;
        Ok(change)
    }

    /// Advances the generation if that is due and this node is the host. Only then does it lock.
    pub fn advance_shard_if_due(&self, shard: &ShardState, now: Time) -> Result<()> {
        let state = shard.state.read();
        let is_due = shard.is_advance_due(&state, now) && shard.check_hosted(&state, now).is_ok();
        drop(state);
        if is_due { self.lock_shard(shard).advance_if_due() } else { Ok(()) }
    }
}

impl ShardChange<'_> {
    pub fn get_stored(&self) -> StoredShard {
        self.shard.state.read().stored.clone()
    }

    pub fn is_reclaiming(&self) -> bool {
        self.shard.state.read().stored.phase == Phase::Reclaiming
    }

    /// Advances the generation if the epoch has ended. Fails unless this node hosts the shard.
    pub fn advance_if_due(&mut self) -> Result<()> {
        let now = self.fence.store.now();
        let state = self.shard.state.read();
        self.shard.check_hosted(&state, now)?;
        let is_due = self.shard.is_advance_due(&state, now);
        drop(state);
        if is_due {
            self.advance(Phase::Vacant)?;
        }
        Ok(())
    }

    /// Durably enters `phase`, which stops reads and writes. On return, every write that the lease
    /// admitted has committed, because `save` takes the commit lock after them.
    pub fn end_epoch(&mut self, phase: Phase) -> Result<()> {
        debug_assert!(matches!(phase, Phase::Reclaiming | Phase::Advancing));
        self.shard.update_state(true, |state| state.stored.phase = phase);
        self.save(self.get_stored())
    }

    /// Ends the epoch, and begins the next one in `phase`. After an error or a crash between the
    /// two steps, the old epoch remains ended.
    pub fn advance(&mut self, phase: Phase) -> Result<Generation> {
        self.advance_above(Generation::default(), phase)
    }

    /// As [`advance`](Self::advance), to a generation that is also greater than `above`.
    pub fn advance_above(&mut self, above: Generation, phase: Phase) -> Result<Generation> {
        let FenceInner { store, witness, .. } = self.fence;
        let name = self.shard.config.name();
        self.end_epoch(if self.is_reclaiming() { Phase::Reclaiming } else { Phase::Advancing })?;
        let mut stored = self.get_stored();
        let end_position = store.view().position()?;
        let generation = witness.next_generation(name, stored.generation.max(above))?;
        // After a skipped generation or a foreign write, the epoch may have ended before
        // `end_position`, so no stale read of it can be verified.
        if generation == stored.generation.next()? && !self.shard.has_foreign_write() {
            stored.ended_epochs.push((stored.generation, end_position));
            let excess_count = stored.ended_epochs.len().saturating_sub(MAX_ENDED_EPOCHS);
            stored.ended_epochs.drain(..excess_count);
        }
        store.clear_foreign_writes(name)?;
        self.save(StoredShard { generation, phase, ..stored })?;
        Ok(generation)
    }

    /// Durably writes `stored`, and then makes it visible to reads and writes.
    pub fn save(&mut self, stored: StoredShard) -> Result<()> {
        stored.save(&self.fence.store, self.shard.config.name())?;
        let is_transition = stored.generation != self.shard.state.read().stored.generation;
        let is_own_witness = self.fence.witness.claim_interval().is_none();
        if is_own_witness && (is_transition || stored.phase == Phase::Reclaiming) {
            self.fence.rollback_detector.invalidate_copies()?;
        }
        self.shard.update_state(is_transition, |state| state.stored = stored);
        Ok(())
    }

    pub fn set_hosting(&mut self, hosting: Hosting) {
        self.shard.update_state(false, |state| state.hosting = hosting);
    }
}
