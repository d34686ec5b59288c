//! The states in which a read can find a key.

use serde::{Deserialize, Serialize};

/// The state of a key.
// The order of the variants is part of the format of change entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Never written, or its tombstone has been collected.
    Absent,
    /// A record with its body.
    Live,
    /// A record whose body is elsewhere. Its fields are only those kept for search.
    Stub,
    /// A live record or stub whose residency leaves out this node, so only its stub fields are
    /// shown.
    Relocated,
    /// A record whose expiry the clock or the horizon has reached.
    Expired,
    /// A tombstone.
    Deleted,
    /// The tombstone of a forget.
    Forgotten,
}

impl State {
    /// Its name in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Absent => "absent",
            Self::Live => "live",
            Self::Stub => "stub",
            Self::Relocated => "relocated",
            Self::Expired => "expired",
            Self::Deleted => "deleted",
            Self::Forgotten => "forgotten",
        }
    }

    pub(crate) fn exists(self) -> bool {
        matches!(self, Self::Live | Self::Stub | Self::Relocated)
    }
}
