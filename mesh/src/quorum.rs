//! The required and the achieved replication of a write.

use std::collections::BTreeMap;

use applyonce::{Identity, Record, TableOptions, Version};
use serde::Serialize;

/// A durable local write and its quorum requirement.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuorumClaim {
    pub(crate) identity: Identity,
    /// The highest quorum that is configured for any of its tables.
    pub(crate) configured_quorum: usize,
    /// Whether one of its tables has no configured quorum, and so requires a majority.
    pub(crate) needs_majority: bool,
    /// `WriteGate::forget_count` at its commit; `None`
    /// for a retry.
    pub(crate) forget_count: Option<u64>,
    pub(crate) key_hashes: Vec<u64>,
    /// The lowest version that the horizon applies to; `None` for a retry.
    pub(crate) lowest_version: Option<Version>,
    /// Its records that have a residency, by their residents.
    pub(crate) placements: BTreeMap<Vec<String>, Placement>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Placement {
    /// Tables and keys.
    pub records: Vec<(String, Vec<u8>)>,
    /// Whether this member lacks part of any of their bodies.
    pub lacks_body: bool,
}

impl QuorumClaim {
    /// Requires the residents of `record`, if it has any, to hold its body.
    pub(crate) fn add_record(&mut self, record: &Record, options: &BTreeMap<String, TableOptions>) {
        if !record.residency().is_empty() {
            let residents = record.residency().iter().map(Into::into).collect();
            let placement = self.placements.entry(residents).or_default();
            placement.records.push((record.table().into(), record.key().into()));
            let is_cache = options.get(record.table()).is_some_and(TableOptions::is_cache);
            placement.lacks_body |= record.lacks_body() && !is_cache;
        }
    }

    pub(crate) fn is_retry(&self) -> bool {
        self.forget_count.is_none()
    }

    pub(crate) fn get_required_acks(&self, member_count: usize) -> usize {
        self.configured_quorum.max(if self.needs_majority { member_count / 2 + 1 } else { 1 })
    }
}

/// How far a write has been replicated. One that misses its quorum is still durable here, is never
/// rolled back, and reaches the other members when they can be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Quorum {
    /// Whether `acks` reached `needed`, and no concurrent forget erases the write.
    pub quorum_met: bool,
    /// How many current members hold it durably, this one included. For a record with a residency,
    /// this and `needed` count the residents that hold its body, unless fewer members hold the
    /// transaction than its own quorum requires.
    pub acks: usize,
    /// How many members the quorum requires.
    pub needed: usize,
    /// Why the quorum was missed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<QuorumMiss>,
    /// `quorum` or `local`.
    pub durability: &'static str,
}

/// Why a write is under-replicated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum QuorumMiss {
    /// Too few members confirmed it in time.
    QuorumNotMet,
    /// A forget that this member had not yet received erases it.
    Forgotten,
}

impl Quorum {
    pub(crate) fn mark_forgotten(&mut self) {
        self.quorum_met = false;
        self.reason = Some(QuorumMiss::Forgotten);
        self.durability = "local";
    }

    pub(crate) fn new(acks: usize, needed: usize) -> Self {
        let quorum_met = acks >= needed;
        let reason = (!quorum_met).then_some(QuorumMiss::QuorumNotMet);
        Self {
            quorum_met,
            acks,
            needed,
            reason,
            durability: if quorum_met { "quorum" } else { "local" },
        }
    }
}
