//! Claims shards from the witness, and renews the claims in the background.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use crate::claims::add_duration;
use crate::inner::FenceInner;
use crate::mount::{MountIdentity, has_mount_changed, save_mount};
use crate::state::{Hosting, ShardState, TermDeadline};
use crate::{Claim, Generation, Phase, Result};

/// Claims the shards at the witness's interval, and releases them when dropped.
pub(crate) struct ClaimRenewer {
    inner: Arc<FenceInner>,
    /// Dropping the sender stops the thread.
    thread: Option<(Sender<()>, JoinHandle<()>)>,
}

impl ClaimRenewer {
    pub fn start(inner: &Arc<FenceInner>) -> Result<Self> {
        let mut renewer = Self { inner: Arc::clone(inner), thread: None };
        let Some(interval) = inner.witness.claim_interval() else {
            let mount = MountIdentity::read(inner.store.path());
            for shard in inner.list_claimable_shards() {
                inner.resume_hosting(shard, mount.as_ref())?;
            }
            return Ok(renewer);
        };
        inner.claim_shards();
        let (stop_sender, stop_receiver) = mpsc::channel();
        let inner = Arc::clone(inner);
        let renew_claims = move || {
            while stop_receiver.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                inner.claim_shards();
            }
        };
        let thread = thread::Builder::new().name("applyonce-fence".into()).spawn(renew_claims);
        renewer.thread = Some((stop_sender, thread.map_err(applyonce::Error::from)?));
        Ok(renewer)
    }
}

impl Drop for ClaimRenewer {
    fn drop(&mut self) {
        if let Some((stop_sender, thread)) = self.thread.take() {
            drop(stop_sender);
            // The thread logs its own errors.
            let _ = thread.join();
        }
        for shard in &self.inner.shards {
            self.inner.lock_shard(shard).set_hosting(Hosting::Remote(None));
        }
        self.inner.witness.release();
    }
}

impl FenceInner {
    fn list_claimable_shards(&self) -> impl Iterator<Item = &ShardState> {
        self.shards.iter().filter(|shard| {
            shard.config.range.host.as_ref().is_none_or(|host| host == self.store.node())
        })
    }

    /// With the store as the witness, continues the stored epoch unless the disk may have been
    /// rolled back.
    fn resume_hosting(&self, shard: &ShardState, mount: Option<&MountIdentity>) -> Result<()> {
        let name = shard.config.name();
        let mut change = self.lock_shard(shard);
        if !shard.is_restored() && has_mount_changed(&self.store, name, mount)? {
            tracing::info!(shard = name, "the epoch ends, because the store is on a new mount");
            let phase = if change.is_reclaiming() { Phase::Reclaiming } else { Phase::Vacant };
            // Each generation takes a sync, so none that a rollback has lost is above the clock.
            change.advance_above(Generation(self.store.now().0), phase)?;
        }
        save_mount(&self.store, name, mount)?;
        change.set_hosting(Hosting::Local { deadline: None });
        Ok(())
    }

    fn claim_shards(&self) {
        for shard in self.list_claimable_shards() {
            if let Err(error) = self.claim_shard(shard) {
                tracing::warn!(shard = shard.config.name(), %error, "a shard could not be claimed");
            }
        }
    }

    fn claim_shard(&self, shard: &ShardState) -> Result<()> {
        let Self { store, witness, .. } = self;
        let name = shard.config.name();
        let request_instant = Instant::now();
        let request_time = store.now();
        let claim = witness.claim(name, store.node())?;
        // Before the term starts, so that no host serves a key that was retired before its claim.
        self.keyring.sync_retired_keys()?;
        let mut change = self.lock_shard(shard);
        let (tenure, term) = match claim {
            Claim::Granted { tenure, term } => (tenure, term),
            Claim::HostedBy(host) => {
                change.set_hosting(Hosting::Remote(Some(host)));
                return Ok(());
            }
            Claim::Pending => {
                change.set_hosting(Hosting::Remote(None));
                return Ok(());
            }
        };
        if *change.tenure != Some(tenure) {
            // A failover: the leases and tokens of the previous tenure end here.
            change.set_hosting(Hosting::Remote(None));
            shard.versions.inherit_limit(store, &**witness, name, &shard.monitor)?;
            let phase = if change.is_reclaiming() { Phase::Reclaiming } else { Phase::Vacant };
            change.advance(phase)?;
            *change.tenure = Some(tenure);
            tracing::info!(shard = name, "this node now hosts a shard");
        }
        if let Some(term) = term {
            shard.versions.extend_limit(store, &**witness, name, term)?;
        }
        let deadline = term.map(|term| TermDeadline {
            monotonic: request_instant + term,
            wall_clock: add_duration(request_time, term),
        });
        change.set_hosting(Hosting::Local { deadline });
        Ok(())
    }
}
