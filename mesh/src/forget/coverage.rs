//! The state that decides whether a forget may erase the writes above its tombstone.

use std::collections::{BTreeMap, BTreeSet};

use applyonce::Version;
use serde::{Deserialize, Serialize};

/// The members' reports of their writes to a forgotten key.
///
/// A write above the tombstone is either an earlier one from a clock that was ahead, which must be
/// erased, or a later one from members that had not received the request. Nothing distinguishes the
/// two. So the tombstone is raised only if the write cannot have met its quorum, or the forget's
/// caller is still waiting. Otherwise the write is kept, and the forget is *superseded*.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Coverage {
    /// The lowest tombstone that erases every reported write.
    pub required_version: Version,
    /// For each member that was caught up when it passed the barrier, the lowest tombstone that
    /// erases the writes that it then held.
    pub required_by_member: BTreeMap<String, Version>,
    /// The members that will not raise the tombstone. When all have declined, it is final.
    pub declined: BTreeSet<String>,
    /// Whether the request was completed with a tombstone below `required_version`.
    pub is_superseded: bool,
}

impl Coverage {
    pub fn merge(&mut self, other: &Self) {
        self.require_version(other.required_version);
        for (member, version) in &other.required_by_member {
            self.record_member(member, *version);
        }
        self.declined.extend(other.declined.iter().cloned());
        self.is_superseded |= other.is_superseded;
    }

    pub fn require_version(&mut self, version: Version) {
        self.required_version = self.required_version.max(version);
    }

    pub fn record_member(&mut self, member: &str, required_version: Version) {
        let recorded = self.required_by_member.entry(member.into()).or_default();
        *recorded = required_version.max(*recorded);
    }

    /// Whether `member` passed the barrier without a write above `tombstone`. It then counts
    /// towards the quorum of no such write, because it reports the forget before its receipt.
    pub fn is_fence(&self, member: &str, tombstone: Version) -> bool {
        self.required_by_member.get(member).is_some_and(|required| *required <= tombstone)
    }
}
