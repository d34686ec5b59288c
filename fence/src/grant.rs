//! A verified token, and the checks of its key, validity period and scope.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use applyonce::Time;

use crate::issuer::Issuer;
use crate::path::path_covers;
use crate::{Claims, Operation, Refusal};

/// A token whose signature and audience have been verified. Reuse it to avoid verifying them for
/// each read. Its validity period, its key and its issuer's permissions are still checked each
/// time.
#[derive(Clone)]
pub struct Grant {
    claims: Claims,
    key_id: String,
    issuer: Arc<Issuer>,
    /// The fence that verified the token. No other fence accepts the grant.
    pub(crate) fence_id: u64,
    /// For each operation, the index of the shard that last passed [`authorize`](Self::authorize),
    /// and the issuer's revision at that time. Both are in one word, so that they are read
    /// atomically.
    authorizations: Arc<[AtomicU64; Operation::ALL.len()]>,
}

/// Matches no issuer revision, as those start at 1.
const NOT_AUTHORIZED: u64 = 0;
const SHARD_INDEX_BITS: u32 = 24;
pub(crate) const MAX_SHARDS: usize = 1 << SHARD_INDEX_BITS;

impl Grant {
    pub(crate) fn new(claims: Claims, key_id: String, issuer: Arc<Issuer>, fence_id: u64) -> Self {
        Self { claims, key_id, issuer, fence_id, authorizations: Arc::default() }
    }

    /// Returns the token's payload.
    pub fn claims(&self) -> &Claims {
        &self.claims
    }

    /// Checks the key, the validity period and the scope, and returns the issuer revision for which
    /// the result is valid.
    pub(crate) fn authorize(
        &self,
        now: Time,
        shard: &str,
        operation: Operation,
    ) -> Result<u64, Refusal> {
        // Load the revision first, so that it is never newer than the status that is checked.
        let revision = self.issuer.get_revision();
        let issuer = self.issuer.status.read();
        issuer.find_key(&self.key_id)?;
        self.check_time(now)?;
        if !self.claims.allows(shard, operation) {
            Err(Refusal::OutOfScope)
        } else if !issuer.may_grant.iter().any(|path| path_covers(path, shard)) {
            Err(Refusal::IssuerMayNotGrant)
        } else {
            Ok(revision)
        }
    }

    pub(crate) fn check_time(&self, now: Time) -> Result<(), Refusal> {
        if (self.claims.not_before..self.claims.expires_at).contains(&now) {
            return Ok(());
        }
        // Clear the cache, so that the next read is refused before it accesses the store.
        for entry in self.authorizations.iter() {
            entry.store(NOT_AUTHORIZED, Ordering::Relaxed);
        }
        Err(if now < self.claims.not_before { Refusal::NotYetValid } else { Refusal::Expired })
    }

    pub(crate) fn cache_authorization(
        &self,
        operation: Operation,
        shard_index: usize,
        revision: u64,
    ) {
        debug_assert!(shard_index < MAX_SHARDS);
        let entry = revision << SHARD_INDEX_BITS | shard_index as u64;
        self.authorizations[operation as usize].store(entry, Ordering::Relaxed);
    }

    /// Returns the index of the shard last authorized for `operation`, unless the issuer has
    /// changed.
    pub(crate) fn get_cached_shard_index(&self, operation: Operation) -> Option<usize> {
        let entry = self.authorizations[operation as usize].load(Ordering::Relaxed);
        (entry >> SHARD_INDEX_BITS == self.issuer.get_revision())
            .then_some(entry as usize % MAX_SHARDS)
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Grant")
            .field("claims", &self.claims)
            .field("key_id", &self.key_id)
            .finish_non_exhaustive()
    }
}
