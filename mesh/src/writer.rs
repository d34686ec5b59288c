//! Local writes, which any thread commits directly to the store.

use std::collections::BTreeSet;
use std::sync::Arc;

use applyonce::{Committed, Draft, Header, Op, Store, Unsynced, Version, Write};
use parking_lot::{ReentrantMutex, RwLock};

use crate::hash::hash_key;
use crate::{Config, Error, QuorumClaim, Result};

/// Held around every commit that the mesh makes. Unlike the store's internal lock it supports
/// `try_lock`, so the node's thread keeps exchanging statuses during a long commit.
pub(crate) type CommitLock = Arc<ReentrantMutex<()>>;

/// The conditions that block reads and local writes. The node sets them, and writers check them
/// inside their commit.
#[derive(Default)]
pub(crate) struct WriteGate {
    /// The tables and keys of the forgets that are not yet acknowledged.
    pub blocked_keys: BTreeSet<(String, Vec<u8>)>,
    /// Incremented for each new forget or higher tombstone.
    pub forget_count: u64,
    pub availability: Availability,
    pub members: BTreeSet<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Availability {
    pub is_ready: bool,
    pub is_joining: bool,
    pub is_removed: bool,
    pub clock_skew_ms: Option<i64>,
}

/// Makes this member's writes. Clones may be used from any thread.
#[derive(Clone)]
pub struct Writer {
    pub(crate) store: Store,
    pub(crate) config: Arc<Config>,
    pub(crate) gate: Arc<RwLock<WriteGate>>,
    pub(crate) commit_lock: CommitLock,
}

/// A write that is durable on this member.
#[derive(Debug)]
pub struct Written<T> {
    /// The store's result.
    pub committed: Committed<T>,
    /// The argument for [`Node::await_quorum`](crate::Node::await_quorum); `None` if nothing was
    /// written.
    pub claim: Option<QuorumClaim>,
}

impl std::fmt::Debug for Writer {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Writer").field("node", &self.store.node()).finish_non_exhaustive()
    }
}

impl Writer {
    /// Commits a local write, like [`Store::write_unsynced`].
    ///
    /// # Errors
    /// The store's errors, [`Error::Barrier`] while one of its keys is being forgotten,
    /// [`Error::NoResident`], [`Error::NotReady`], [`Error::ClockSkew`] or [`Error::Removed`].
    pub fn submit<T: Send + Sync + 'static>(
        &self,
        build: impl FnOnce(&mut Draft) -> applyonce::Result<T>,
    ) -> Unsynced<Result<Written<T>>> {
        let mut checked = None;
        let guard = self.commit_lock.lock();
        let pending = self.store.write_unsynced(|draft| {
            let value = build(draft)?;
            match checked.insert(self.check_draft(draft)) {
                Ok(_) => Ok(value),
                Err(error) => Err(applyonce::Error::abort(error.clone())),
            }
        });
        drop(guard);
        pending.map(move |committed| {
            let claim = checked.transpose()?;
            let committed = committed?;
            let claim = if committed.identity.is_some() { claim } else { None };
            Ok(Written { committed, claim })
        })
    }

    fn check_draft(&self, draft: &mut Draft) -> Result<QuorumClaim> {
        let placed_records = draft.list_placed_records()?;
        let gate = self.gate.read();
        self.check_availability(gate.availability)?;
        let is_blocked =
            |write: Write| gate.blocked_keys.contains(&(write.table.into(), write.key.into()));
        if !gate.blocked_keys.is_empty() && draft.writes().any(is_blocked) {
            return Err(Error::Barrier);
        }
        let names_no_member = |write: Write| match write.op {
            Op::Put { residency, .. }
            | Op::Invalidate { residency, .. }
            | Op::Relocate(residency) => !gate.members.iter().any(|name| residency.includes(name)),
            _ => false,
        };
        if draft.writes().any(names_no_member) {
            return Err(Error::NoResident);
        }
        let mut claim = self.claim(draft.identity(), draft.writes().map(|write| write.table));
        claim.forget_count = Some(gate.forget_count);
        claim.key_hashes = draft.writes().map(|write| hash_key(write.table, write.key)).collect();
        claim.lowest_version = find_lowest_version(&draft.header(), draft.writes());
        if !placed_records.is_empty() {
            let options = self.store.view().table_options()?;
            placed_records.iter().for_each(|record| claim.add_record(record, &options));
        }
        Ok(claim)
    }

    pub(crate) fn check_availability(&self, availability: Availability) -> Result<()> {
        if availability.is_removed {
            Err(Error::Removed(self.store.node().into()))
        } else if availability.is_joining {
            Err(Error::NotReady)
        } else if let Some(offset_ms) = availability.clock_skew_ms {
            Err(Error::ClockSkew { offset_ms, limit: self.config.max_clock_skew })
        } else {
            Ok(())
        }
    }

    /// Creates the claim for the earlier transaction `identity`, such as one that a client retries.
    /// It reads the records of its `writes`, for their residencies.
    ///
    /// # Errors
    /// The store's errors.
    pub fn claim_writes<'a>(
        &self,
        identity: applyonce::Identity,
        writes: impl IntoIterator<Item = Write<'a>>,
    ) -> Result<QuorumClaim> {
        let writes: Vec<_> = writes.into_iter().collect();
        let mut claim = self.claim(identity, writes.iter().map(|write| write.table));
        let view = self.store.view();
        if view.may_have_residency()? {
            let options = view.table_options()?;
            for write in writes.iter().filter(|write| write.op.has_payload()) {
                claim.add_record(&view.get(write.table, write.key)?, &options);
            }
        }
        Ok(claim)
    }

    /// As [`claim_writes`](Self::claim_writes), for `tables` whose records have no residency.
    pub fn claim<'a>(
        &self,
        identity: applyonce::Identity,
        tables: impl IntoIterator<Item = &'a str>,
    ) -> QuorumClaim {
        let mut claim = QuorumClaim {
            identity,
            configured_quorum: 1,
            needs_majority: false,
            forget_count: None,
            key_hashes: Vec::new(),
            lowest_version: None,
            placements: Default::default(),
        };
        for table in tables {
            match self.config.table_quorums.get(table).copied().or(self.config.write_quorum) {
                Some(quorum) => claim.configured_quorum = claim.configured_quorum.max(quorum),
                None => claim.needs_majority = true,
            }
        }
        claim
    }
}

/// The lowest version of `writes`, except forgets, which the horizon does not apply to.
pub(crate) fn find_lowest_version<'a>(
    header: &Header,
    writes: impl Iterator<Item = Write<'a>>,
) -> Option<Version> {
    writes.filter(|write| !write.op.forgets()).map(|write| header.version_of(&write)).min()
}
