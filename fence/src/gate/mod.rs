//! The checks that every leased write and delegated read must pass.

mod reads;
mod stale;

use applyonce::{Committed, Draft, Receipts, Time};
use serde::{Deserialize, Serialize};

pub use reads::FencedFeed;

use crate::inner::FenceInner;
use crate::state::{ShardState, State};
use crate::{Fence, Generation, Grant, Lease, Operation, Phase, Refusal, Result};

/// Bounds a read during a stream of foreign writes, each of which ends an epoch.
const MAX_ADVANCES_PER_READ: u32 = 3;

/// The grant and the shard of a delegated read.
#[derive(Clone, Copy, Debug)]
pub struct Access<'a> {
    grant: &'a Grant,
    shard: &'a str,
    vector: Option<&'a Receipts>,
}

impl<'a> Access<'a> {
    /// Describes a read of `shard` with a verified token.
    pub fn new(grant: &'a Grant, shard: &'a str) -> Self {
        Self { grant, shard, vector: None }
    }

    /// Presents a version vector: the transactions that the delegate has seen. A token of an older
    /// epoch is then served, marked stale, if the log proves that none of their writes has been
    /// overwritten on the keys read since that epoch ended.
    #[must_use]
    pub fn reconciling(self, vector: &'a Receipts) -> Self {
        Self { vector: Some(vector), ..self }
    }
}

/// The result of a delegated read.
#[derive(Debug)]
pub struct Served<T> {
    /// The data that was read.
    pub value: T,
    /// Set if the token was of an older epoch, so that `value` may hold writes of later ones.
    pub stale: Option<Stale>,
}

/// The two epochs of a stale read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stale {
    /// The token's epoch.
    pub epoch: Generation,
    /// The shard's generation.
    pub generation: Generation,
}

impl ShardState {
    /// Checks that this node hosts the shard, and that no reclaim is in progress.
    fn check_open(&self, state: &State, now: Time) -> Result<(), Refusal> {
        self.check_hosted(state, now)?;
        if state.stored.phase == Phase::Reclaiming {
            Err(Refusal::ReclaimInProgress)
        } else {
            Ok(())
        }
    }
}

impl Fence {
    /// Runs [`Store::write`](applyonce::Store::write) under `lease`.
    ///
    /// # Errors
    /// As [`admit`](Self::admit), or the error of `build` or of the commit.
    pub fn write<T>(
        &self,
        lease: &Lease,
        build: impl FnOnce(&mut Draft) -> applyonce::Result<T>,
    ) -> Result<Committed<T>> {
        Ok(self.inner.store.write(|draft| {
            let value = build(draft)?;
            self.admit(lease, draft)?;
            Ok(value)
        })?)
    }

    /// Permits `draft` to write to the shard of `lease`. Call it last in the closure of any write,
    /// such as a mesh's. A concurrent lease change waits until that write has committed.
    ///
    /// # Errors
    /// [`Error::Refused`](crate::Error::Refused) if `lease` is not current, or this node does not
    /// serve its shard.
    pub fn admit(&self, lease: &Lease, draft: &mut Draft) -> Result<()> {
        let shard = self.inner.find_shard(&lease.shard)?;
        let now = self.inner.store.now();
        let state = shard.state.read();
        shard.check_open(&state, now)?;
        state.stored.check_lease(lease, now)?;
        if shard.has_foreign_write() {
            return Err(Refusal::LeaseLost.into());
        }
        shard.versions.check_draft(draft)?;
        draft.permit(&lease.shard);
        Ok(())
    }
}

/// The state in which a read passed the checks.
#[derive(Clone, Copy)]
struct Admission {
    transition_count: u64,
    stale: Option<Stale>,
}

impl FenceInner {
    /// Runs `read` within one epoch, and makes the five checks of docs/fencing.md in their order.
    fn run_read<T>(
        &self,
        access: &Access,
        operation: Operation,
        mut read: impl FnMut(&ShardState) -> Result<T>,
    ) -> Result<(&ShardState, Admission, T)> {
        let mut advance_count = 0;
        loop {
            let shard = self.check_grant(access, operation)?;
            let transition_count = shard.get_transition_count();
            let value = read(shard);
            match self.check_after_read(access, shard)? {
                None if advance_count == MAX_ADVANCES_PER_READ && shard.has_foreign_write() => {
                    return Err(Refusal::FenceMoved.into());
                }
                None => {
                    self.lock_shard(shard).advance_if_due()?;
                    advance_count = MAX_ADVANCES_PER_READ.min(advance_count + 1);
                }
                Some(generation) if shard.get_transition_count() == transition_count => {
                    let stale = check_epoch(access, shard, generation)?;
                    return Ok((shard, Admission { transition_count, stale }, value?));
                }
                // The epoch changed during the read, so repeat the read.
                Some(_) => {}
            }
        }
    }

    /// Checks that a scan, history or feed is still in its epoch. Call it after reading each item.
    fn recheck_read(
        &self,
        access: &Access,
        operation: Operation,
        admission: Admission,
    ) -> Result<()> {
        let shard = self.check_grant(access, operation)?;
        match self.check_after_read(access, shard)? {
            Some(_) if shard.get_transition_count() == admission.transition_count => Ok(()),
            _ => Err(Refusal::FenceMoved.into()),
        }
    }

    /// Checks the key and the scope. The result is cached until the issuer changes.
    #[inline]
    fn check_grant(&self, access: &Access, operation: Operation) -> Result<&ShardState, Refusal> {
        let Access { grant, shard: name, .. } = *access;
        if grant.fence_id != self.id {
            return Err(Refusal::WrongAudience);
        }
        if let Some(index) = grant.get_cached_shard_index(operation)
            && let Some(shard) = self.shards.get(index)
            && shard.config.name() == name
        {
            return Ok(shard);
        }
        let revision = grant.authorize(self.store.now(), name, operation)?;
        let index = self.find_shard_index(name)?;
        grant.cache_authorization(operation, index, revision);
        Ok(&self.shards[index])
    }

    /// Makes the checks that depend on the time. They follow the read, so that a host that was
    /// paused during it detects the end of its term. Returns the generation, or `None` if that must
    /// advance first.
    #[inline]
    fn check_after_read(
        &self,
        access: &Access,
        shard: &ShardState,
    ) -> Result<Option<Generation>, Refusal> {
        let now = self.store.now();
        access.grant.check_time(now)?;
        if let Some(generation) = shard.get_open_generation(now) {
            return Ok(Some(generation));
        }
        let state = shard.state.read();
        shard.check_open(&state, now)?;
        Ok((!shard.is_advance_due(&state, now)).then_some(state.stored.generation))
    }
}

/// Compares the token's epoch with `generation`. If the result is `Some`, the caller must also call
/// [`stale::verify_stale_read`].
fn check_epoch(
    access: &Access,
    shard: &ShardState,
    generation: Generation,
) -> Result<Option<Stale>, Refusal> {
    let epoch = access.grant.claims().epoch;
    if epoch == generation || (epoch > generation && shard.config.shares_epoch_authority) {
        Ok(None)
    } else if epoch < generation
        && access.vector.is_some()
        && generation.0 - epoch.0 <= shard.config.max_stale_gap
    {
        Ok(Some(Stale { epoch, generation }))
    } else {
        Err(Refusal::EpochFenceViolation { epoch, generation })
    }
}
