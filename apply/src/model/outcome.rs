//! The results of a commit, per transaction and per write.

use applyonce_audit::{Identity, Position, Stamp, Version};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

/// The outcome of a delivered transaction. Both variants are successes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It was new, and is now logged.
    Applied(Commit),
    /// It had been seen before. Nothing was written or logged, and no hook ran.
    Duplicate,
}

impl Outcome {
    /// Whether the transaction was new.
    pub fn is_applied(&self) -> bool {
        matches!(self, Self::Applied(_))
    }

    /// Whether the transaction had been seen before.
    pub fn is_duplicate(&self) -> bool {
        matches!(self, Self::Duplicate)
    }

    /// The outcome of each write; empty for a duplicate.
    pub fn writes(&self) -> &[WriteOutcome] {
        match self {
            Self::Applied(commit) => commit.writes(),
            Self::Duplicate => &[],
        }
    }
}

pub type WriteOutcomes = SmallVec<WriteOutcome, 1>;

/// A transaction that has been logged.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Commit {
    /// Its position in this store's log.
    pub position: Position,
    pub(crate) writes: WriteOutcomes,
}

impl Commit {
    /// The outcome of each write, in the transaction's order.
    pub fn writes(&self) -> &[WriteOutcome] {
        &self.writes
    }
}

/// The result of a local write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Committed<T> {
    /// The closure's return value.
    pub value: T,
    /// The transaction's identity; `None` if the closure wrote nothing, so nothing was logged.
    pub identity: Option<Identity>,
    /// The version of its last write.
    pub version: Version,
    /// Its log position and the outcome of each write; `None` if nothing was logged.
    pub commit: Option<Commit>,
}

impl<T> Committed<T> {
    /// Whether the [host's identity](crate::Draft::set_identity) had been seen before, so that
    /// nothing was written.
    pub fn is_duplicate(&self) -> bool {
        self.identity.is_some() && self.commit.is_none()
    }
}

/// The outcome of one write.
// The order of the variants is part of the log's format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum WriteOutcome {
    /// It took full effect.
    Applied,
    /// It arrived late, and was merged under newer writes.
    Merged,
    /// Newer writes had already replaced all it would have changed.
    Superseded,
    /// It repeats the write before it in the same transaction, and was dropped.
    NoOp,
    /// It lies below a tombstone or forget marker, and was never staged.
    Rejected(Box<Rejection>),
    /// It is a patch with an add, max or min on a field that is not a number. That field stayed as
    /// it was, and the patch's other edits took effect.
    NotANumber,
    /// It was logged in format 1, which did not record outcomes. Only log readers get this.
    Unrecorded,
    /// It is a patch with an operand that the merge function refused. That field stayed as it was,
    /// and the patch's other edits took effect.
    MergeRefused,
    /// It is a patch on an update-only table that found no record. It takes effect only if an
    /// earlier put arrives.
    NoRecord,
}

impl WriteOutcome {
    /// Its name in JSON and in metrics.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Applied => "applied",
            Self::Merged => "merged",
            Self::Superseded => "superseded",
            Self::NoOp => "no_op",
            Self::Rejected(_) => "rejected",
            Self::NotANumber => "not_a_number",
            Self::MergeRefused => "merge_refused",
            Self::NoRecord => "no_record",
            Self::Unrecorded => "unrecorded",
        }
    }

    /// False if the write is known to have changed nothing.
    pub fn has_effect(&self) -> bool {
        !matches!(self, Self::Superseded | Self::NoOp | Self::Rejected(_))
    }
}

/// Why a write was rejected.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rejection {
    /// The kind of barrier that its stamp is below.
    pub reason: RejectionReason,
    /// The write's stamp.
    pub write: Stamp,
    /// The stamp of the tombstone or marker.
    pub barrier: Stamp,
}

/// The kind of barrier that rejected a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RejectionReason {
    /// The key's tombstone.
    Tombstone,
    /// The key's forget marker.
    Forgotten,
    /// The key's forget marker, which has the same version as the write.
    SequenceCollision,
}
