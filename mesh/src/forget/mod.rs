//! The replicated state of a forget across the mesh.
//!
//! The member that receives a forget commits a tombstone and creates a [`ForgetRequest`]. Members
//! exchange and merge requests, so any member can complete one. A member that receives a request
//! *passes its barrier*: it blocks writes to the key, applies the tombstone, and reports any higher
//! write that it holds. A further tombstone then erases that, unless it may have met its quorum
//! after the request (see [`Coverage`]). When all members have passed, or the barrier times out,
//! each purges. The key is unblocked when all have purged.

mod coverage;
mod request_store;

use std::collections::{BTreeMap, BTreeSet};

use applyonce::{EarlierCopy, Header, Identity, LogKey, Time, Transaction, Version};
pub(crate) use coverage::Coverage;
pub(crate) use request_store::ForgetRequestStore;
use serde::{Deserialize, Serialize};

use crate::MemberCopy;
use crate::hash::hash_value;
use crate::membership::Membership;

/// The identity alone is not unique: a machine that is rolled back while it runs reuses one.
pub(crate) type ForgetKey = (Identity, Time);

/// The encoded size at which a message takes no further requests. A request lists every earlier
/// backup, so a limit on their number alone does not bound a message.
pub(crate) const MAX_PAGE_BYTES: usize = 512 << 10;

/// The replicated state of one forget. Merging is monotonic: no field ever decreases.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct ForgetRequest {
    /// The transaction of the first tombstone.
    pub id: Identity,
    pub table: String,
    pub key: Vec<u8>,
    pub requestor: String,
    pub basis: String,
    pub requested_at: Time,
    /// The highest tombstone so far, and its transaction.
    pub tombstone: (Version, Identity),
    /// The members that have passed the barrier, and so have reported their earlier writes.
    pub passed: BTreeSet<String>,
    /// The union of the memberships that the members in `passed` had when they passed.
    pub awaited: BTreeSet<String>,
    pub purged: BTreeMap<String, MemberErasure>,
    /// Whether the forget is acknowledged or superseded. Members that join later do not reset it.
    pub is_complete: bool,
    pub extension: ForgetRequestExtension,
}

/// The fields that protocol version 2 appended to the stored row.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ForgetRequestExtension {
    /// Whether the key of its row ends with `requested_at`.
    pub is_keyed_by_time: bool,
    /// For each member, the members in `awaited` whose removal it has confirmed.
    pub confirmed_removals: BTreeMap<String, BTreeSet<String>>,
    /// The members that had been removed when it became complete.
    pub removed: BTreeSet<String>,
    /// The earlier backups and snapshots, indexed by their hashes.
    pub copies: BTreeMap<u128, MemberCopy>,
    /// For each member, the cursors that had not passed the forget when it purged.
    pub lagging_cursors: BTreeMap<String, BTreeSet<String>>,
    pub coverage: Coverage,
    /// The `prev` of the tombstone's transaction, without which its receipt would leave a gap.
    pub tombstone_prev: Option<LogKey>,
}

/// One member's confirmation that none of its files contains the payloads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemberErasure {
    /// The version up to which it has erased.
    pub version: Version,
    /// When its purge ended, by its own clock.
    pub purged_at: Time,
    /// The backups and snapshots that it made before the forget, which are not erased.
    pub earlier_copies: Vec<EarlierCopy>,
}

impl ForgetRequest {
    pub fn merge(&mut self, other: &Self) {
        self.raise_tombstone(other.tombstone.clone(), other.extension.tombstone_prev);
        self.passed.extend(other.passed.iter().cloned());
        self.awaited.extend(other.awaited.iter().cloned());
        for (member, theirs) in &other.purged {
            let rank = |erasure: &MemberErasure| (erasure.version, erasure.purged_at);
            if self.purged.get(member).is_none_or(|ours| rank(ours) < rank(theirs)) {
                self.purged.insert(member.clone(), theirs.clone());
            }
        }
        self.is_complete |= other.is_complete;
        let ours = &mut self.extension;
        let theirs = &other.extension;
        for (member, removals) in &theirs.confirmed_removals {
            ours.confirmed_removals.entry(member.clone()).or_default().extend(removals.clone());
        }
        for (member, cursors) in &theirs.lagging_cursors {
            ours.lagging_cursors.entry(member.clone()).or_default().extend(cursors.clone());
        }
        ours.removed.extend(theirs.removed.clone());
        ours.copies.extend(theirs.copies.clone());
        ours.coverage.merge(&theirs.coverage);
    }

    /// Replaces the tombstone if `tombstone`, whose transaction has `prev`, is higher.
    pub fn raise_tombstone(&mut self, tombstone: (Version, Identity), prev: Option<LogKey>) {
        if tombstone > self.tombstone {
            self.tombstone = tombstone;
            self.extension.tombstone_prev = prev;
        }
    }

    pub fn get_key(&self) -> ForgetKey {
        (self.id.clone(), self.requested_at)
    }

    /// Adds `copies`, except those that a member made after its purge.
    pub fn add_copies(&mut self, copies: &[MemberCopy]) {
        for copy in copies {
            let purged_at = self.purged.get(&copy.member).map(|erasure| erasure.purged_at);
            let is_later = purged_at.is_some_and(|purged_at| copy.copy.made_at > purged_at);
            if !is_later || !self.is_erased_on(&copy.member) {
                self.extension.copies.insert(hash_value(copy), copy.clone());
            }
        }
    }

    /// Lists the removed members that never passed the barrier, and whose removal `member` has not
    /// confirmed. `member` could still accept a write from one, and raise the tombstone above it.
    pub fn list_unconfirmed_removals<'a>(
        &'a self,
        member: &str,
        membership: &'a Membership,
    ) -> impl Iterator<Item = &'a String> + use<'a> {
        let confirmed = self.extension.confirmed_removals.get(member);
        self.awaited.difference(&self.passed).filter(move |name| {
            membership.is_removed(name) && confirmed.is_none_or(|names| !names.contains(*name))
        })
    }

    /// Lists the members that prevent the request from completing.
    pub fn list_degraded<'a>(
        &'a self,
        membership: &'a Membership,
    ) -> impl Iterator<Item = &'a str> {
        // With two members a majority is both, so no re-creation meets its quorum before both know
        // of the removal.
        let needs_confirmations = membership.names().count() > 2;
        let is_unconfirmed =
            move |member| self.list_unconfirmed_removals(member, membership).next().is_some();
        let may_raise = move |member| {
            self.has_uncovered_write() && !self.extension.coverage.declined.contains(member)
        };
        membership.names().filter(move |member| {
            !self.is_complete
                && (!self.is_erased_on(member)
                    || may_raise(*member)
                    || needs_confirmations && is_unconfirmed(member))
        })
    }

    fn list_removed(&self, membership: &Membership) -> Vec<String> {
        let mut removed = self.extension.removed.clone();
        if self.is_complete {
            removed.extend(self.awaited.iter().cloned());
        } else {
            removed.extend(membership.list_removed().map(Into::into));
        }
        removed.into_iter().filter(|member| !self.is_erased_on(member)).collect()
    }

    fn list_copies(&self) -> Vec<MemberCopy> {
        let mut copies = self.extension.copies.clone();
        for (member, erasure) in &self.purged {
            for copy in &erasure.earlier_copies {
                let copy = MemberCopy { member: member.clone(), copy: copy.clone() };
                copies.insert(hash_value(&copy), copy);
            }
        }
        let mut copies: Vec<_> = copies.into_values().collect();
        copies.sort_by_key(|copy| copy.copy.made_at);
        copies
    }

    pub fn get_record_key(&self) -> (String, Vec<u8>) {
        (self.table.clone(), self.key.clone())
    }

    /// Rebuilds the highest tombstone, so that it can be applied before log replication delivers
    /// it.
    pub fn create_tombstone_transaction(&self) -> Transaction {
        let (version, Identity { origin, log_key }) = &self.tombstone;
        let header = Header {
            origin,
            log_key: *log_key,
            prev: self.extension.tombstone_prev,
            version: Some(*version),
            ..Header::default()
        };
        Transaction::with_header(&header).forget(
            &self.table,
            &self.key,
            &self.requestor,
            &self.basis,
        )
    }

    /// Whether every earlier write has been reported. Members that joined later hold no write from before the
    /// forget.
    pub fn is_drained(&self) -> bool {
        self.awaited.is_subset(&self.passed)
    }

    /// Whether a member has reported a write above the tombstone.
    pub fn has_uncovered_write(&self) -> bool {
        self.extension.coverage.required_version > self.tombstone.0
    }

    pub fn is_erased_on(&self, member: &str) -> bool {
        self.passed.contains(member)
            && self.purged.get(member).is_some_and(|erasure| erasure.version >= self.tombstone.0)
    }

    pub fn create_report(&self, membership: &Membership) -> ClusterForget {
        let is_superseded = self.extension.coverage.is_superseded;
        let mut erased_on = self.purged.clone();
        erased_on.retain(|_, erasure| erasure.version >= self.tombstone.0);
        if self.has_uncovered_write() {
            erased_on.clear();
        }
        ClusterForget {
            id: self.id.clone(),
            table: self.table.clone(),
            key: self.key.clone(),
            requestor: self.requestor.clone(),
            basis: self.basis.clone(),
            requested_at: self.requested_at,
            version: self.tombstone.0,
            acknowledged: self.is_complete && !is_superseded,
            superseded: is_superseded,
            degraded: self.list_degraded(membership).map(Into::into).collect(),
            removed_members: self.list_removed(membership),
            earlier_copies: self.list_copies(),
            lagging_cursors: self.extension.lagging_cursors.clone(),
            erased_on,
        }
    }
}

/// The state of a forget across the mesh. Once acknowledged, it is the mesh's certificate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ClusterForget {
    /// The identity of its first tombstone.
    pub id: Identity,
    /// The table.
    pub table: String,
    /// The key.
    #[serde(with = "applyonce::json::key")]
    pub key: Vec<u8>,
    /// The requestor.
    pub requestor: String,
    /// The legal basis.
    pub basis: String,
    /// The time of the request, by the clock of the member that received it.
    pub requested_at: Time,
    /// The version of the highest tombstone.
    pub version: Version,
    /// Whether physical erasure holds on every member.
    pub acknowledged: bool,
    /// Whether it has ended without acknowledgement, because a write above `version` may have met
    /// its quorum after the request. That write is kept. Repeat the forget to erase it.
    pub superseded: bool,
    /// The members that have not confirmed erasure. Do not read the key from them.
    pub degraded: Vec<String>,
    /// The members that have confirmed erasure.
    pub erased_on: BTreeMap<String, MemberErasure>,
    /// The removed members that never confirmed erasure. Their stores are not erased.
    pub removed_members: Vec<String>,
    /// Every earlier backup and snapshot that any member has known of. They are not erased.
    pub earlier_copies: Vec<MemberCopy>,
    /// For each member, the cursors that had not passed the forget when it purged. What their
    /// readers keep is not erased.
    pub lagging_cursors: BTreeMap<String, BTreeSet<String>>,
}
