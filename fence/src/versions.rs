//! Orders a host's writes above those of every earlier host, whatever their clocks read.
//!
//! A host records a version limit with the witness before each term, and writes nothing above it.
//! Its successor starts above that limit, so a write that arrives late sorts before the new epoch's.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use applyonce::integration::ShardMonitor;
use applyonce::{Draft, Store, Version};

use crate::{Refusal, Result, Witness};

/// Stores refuse versions 24 hours ahead of their clock, so a successor could not write above a
/// limit that far ahead.
const MAX_LIMIT_AHEAD: Duration = Duration::from_hours(23);

/// The versions that this host may give to one shard's writes.
pub(crate) struct VersionReservation {
    limit: AtomicU64,
    /// The next limit must exceed this: an earlier host's limit, or a version that was refused.
    required: AtomicU64,
}

impl VersionReservation {
    pub fn new() -> Self {
        Self { limit: u64::MAX.into(), required: 0.into() }
    }

    /// Refuses a draft above the limit, as after a jump of the clock, until the next claim.
    pub fn check_draft(&self, draft: &Draft) -> Result<(), Refusal> {
        let versions = draft.writes().filter_map(|write| write.version);
        let highest = versions.fold(draft.version(), Version::max);
        if highest.0 <= self.limit.load(Ordering::SeqCst) {
            return Ok(());
        }
        self.required.fetch_max(highest.0, Ordering::SeqCst);
        Err(Refusal::NotHost { host: None })
    }

    /// At a failover, makes the writes to `shard` start above the previous host's limit.
    pub fn inherit_limit(
        &self,
        store: &Store,
        witness: &dyn Witness,
        shard: &str,
        monitor: &ShardMonitor,
    ) -> Result<()> {
        let Some(limit) = witness.get_version_limit(shard)? else { return Ok(()) };
        if limit > store.project_version(store.estimate_next_version()?, MAX_LIMIT_AHEAD) {
            tracing::warn!(shard, %limit, "ignoring a version limit over 23 hours ahead");
            return Ok(());
        }
        monitor.set_min_version(limit.next());
        self.required.fetch_max(limit.next().0, Ordering::SeqCst);
        Ok(())
    }

    /// Records a limit that covers the writes to `shard` during the next `term`.
    pub fn extend_limit(
        &self,
        store: &Store,
        witness: &dyn Witness,
        shard: &str,
        term: Duration,
    ) -> Result<()> {
        let required_version = Version(self.required.load(Ordering::SeqCst));
        let first_version = store.estimate_next_version()?.max(required_version);
        let limit = store.project_version(first_version, term);
        witness.raise_version_limit(shard, limit)?;
        self.limit.store(limit.0, Ordering::SeqCst);
        Ok(())
    }
}
