//! Lease operations. Each change of holder advances the generation.

use std::time::Duration;

use applyonce::{Limits, Time};
use serde::{Deserialize, Serialize};

use crate::change::ShardChange;
use crate::claims::add_duration;
use crate::state::StoredShard;
use crate::{Error, Fence, Generation, Phase, Refusal, Result};

/// The right to write to a shard until it expires. It is not a secret: callers of the fence are
/// trusted to present only their own leases.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    /// The name of the shard.
    pub shard: String,
    /// The name of the holder.
    pub holder: String,
    /// The generation that the lease began, and the epoch of the tokens issued under it.
    pub epoch: Generation,
    /// When it expires unless renewed, by the host's clock. The host checks its own stored value.
    pub expires_at: Time,
}

impl StoredShard {
    /// Checks that `lease` is the shard's current lease at `now`.
    pub(crate) fn check_lease(&self, lease: &Lease, now: Time) -> Result<(), Refusal> {
        match &self.phase {
            Phase::Reclaiming => Err(Refusal::ReclaimInProgress),
            Phase::Leased { holder, expires_at }
                if *holder == lease.holder
                    && self.generation == lease.epoch
                    && now < *expires_at =>
            {
                Ok(())
            }
            _ => Err(Refusal::LeaseLost),
        }
    }
}

impl Fence {
    /// Leases a vacant `shard` to `holder` for `duration`, under a new generation.
    ///
    /// # Errors
    /// [`Error::Refused`] if `shard` is unknown, not served here, leased or being reclaimed.
    /// [`Error::Invalid`] if `duration` is zero. [`Error::Store`], [`Error::File`] or
    /// [`Error::Witness`] if the change cannot be recorded.
    pub fn acquire(&self, shard: &str, holder: &str, duration: Duration) -> Result<Lease> {
        let change = self.inner.lock_hosted_shard(shard)?;
        match change.get_stored().phase {
            Phase::Leased { holder, .. } => Err(Refusal::LeaseHeld { holder }.into()),
            Phase::Reclaiming => Err(Refusal::ReclaimInProgress.into()),
            Phase::Vacant | Phase::Advancing => self.grant_lease(change, holder, duration),
        }
    }

    /// Makes `lease` expire `duration` from now, and keeps the generation.
    ///
    /// # Errors
    /// [`Refusal::LeaseLost`] if `lease` is not current, and otherwise as
    /// [`acquire`](Self::acquire).
    pub fn renew(&self, lease: &Lease, duration: Duration) -> Result<Lease> {
        let mut change = self.lock_leased_shard(lease)?;
        let expires_at = self.compute_expiry(duration)?;
        let phase = Phase::Leased { holder: lease.holder.clone(), expires_at };
        change.save(StoredShard { phase, ..change.get_stored() })?;
        Ok(Lease { expires_at, ..lease.clone() })
    }

    /// Ends `lease`, and leases its shard to the holder `to` under a new generation.
    ///
    /// # Errors
    /// As [`renew`](Self::renew).
    pub fn transfer(&self, lease: &Lease, to: &str, duration: Duration) -> Result<Lease> {
        self.grant_lease(self.lock_leased_shard(lease)?, to, duration)
    }

    /// Ends `lease` before it expires, and returns the shard's new generation.
    ///
    /// # Errors
    /// As [`renew`](Self::renew).
    pub fn release(&self, lease: &Lease) -> Result<Generation> {
        self.lock_leased_shard(lease)?.advance(Phase::Vacant)
    }

    /// Revokes any lease of `shard`. Its writes and delegated reads are then refused until
    /// [`finish_reclaim`](Self::finish_reclaim), even after a crash.
    ///
    /// # Errors
    /// [`Error::Refused`] if `shard` is unknown or not served here. [`Error::Store`],
    /// [`Error::File`] or [`Error::Witness`] if the change cannot be recorded.
    pub fn begin_reclaim(&self, shard: &str) -> Result<()> {
        self.inner.lock_hosted_shard(shard)?.end_epoch(Phase::Reclaiming)
    }

    /// Ends a reclaim by leasing `shard` to `holder`, under a new generation.
    ///
    /// # Errors
    /// [`Error::Invalid`] if `shard` is not being reclaimed, and otherwise as
    /// [`acquire`](Self::acquire).
    pub fn finish_reclaim(&self, shard: &str, holder: &str, duration: Duration) -> Result<Lease> {
        let change = self.inner.lock_hosted_shard(shard)?;
        if !change.is_reclaiming() {
            return Err(Error::Invalid(format!("shard {shard:?} is not being reclaimed")));
        }
        self.grant_lease(change, holder, duration)
    }

    /// Ends any lease of `shard`, opens it if a restore has closed it, and returns its new
    /// generation, which is greater than `above`. `above` must be at least the highest generation
    /// ever issued for the shard.
    ///
    /// # Errors
    /// [`Error::Invalid`] if `above` is below the stored generation, and otherwise as
    /// [`begin_reclaim`](Self::begin_reclaim).
    pub fn reopen(&self, shard: &str, above: Generation) -> Result<Generation> {
        let store = &self.inner.store;
        let mut change = self.inner.lock_shard(self.inner.find_shard(shard)?);
        match change.advance_if_due() {
            Err(Error::Refused(Refusal::ClosedAfterRestore)) => {}
            result => result?,
        }
        self.inner.keyring.suspend_keys_after_restore()?;
        let stored = change.get_stored();
        if above < stored.generation {
            return Err(Error::Invalid(format!(
                "`above` is {above}, but shard {shard:?} has already reached generation {}",
                stored.generation
            )));
        }
        // Fails before the epoch ends if `above` has no successor.
        above.next()?;
        change.end_epoch(Phase::Advancing)?;
        // The end positions of the skipped epochs are unknown, so none can be read stale.
        change.save(StoredShard {
            generation: above,
            phase: Phase::Advancing,
            ended_epochs: Vec::new(),
            restore_count: store.restores()?,
        })?;
        let generation = change.advance(Phase::Vacant)?;
        change.save(StoredShard { ended_epochs: Vec::new(), ..change.get_stored() })?;
        Ok(generation)
    }

    fn lock_leased_shard(&self, lease: &Lease) -> Result<ShardChange<'_>> {
        let change = self.inner.lock_hosted_shard(&lease.shard)?;
        change.get_stored().check_lease(lease, self.inner.store.now())?;
        Ok(change)
    }

    fn grant_lease(
        &self,
        mut change: ShardChange,
        holder: &str,
        duration: Duration,
    ) -> Result<Lease> {
        Limits::check_name("holder", holder).map_err(applyonce::Error::from)?;
        let expires_at = self.compute_expiry(duration)?;
        let epoch = change.advance(Phase::Leased { holder: holder.into(), expires_at })?;
        Ok(Lease {
            shard: change.shard.config.name().into(),
            holder: holder.into(),
            epoch,
            expires_at,
        })
    }

    fn compute_expiry(&self, duration: Duration) -> Result<Time> {
        if duration.is_zero() {
            return Err(Error::Invalid("a lease's duration must be greater than zero".into()));
        }
        Ok(add_duration(self.inner.store.now(), duration))
    }
}
