//! The error type of mesh calls.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::PROTOCOL_VERSION;

/// The result of a mesh call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a mesh call failed. A write that misses its quorum has not failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The store failed, or rejected the operation.
    #[error(transparent)]
    Store(#[from] applyonce::Error),
    /// The key is blocked by an unacknowledged forget.
    #[error("the key is being forgotten, and takes no writes until the forget is acknowledged")]
    Barrier,
    /// The member is starting, or has not caught up with its peers.
    #[error("this member is not ready: it has not yet joined its peers and caught up with them")]
    NotReady,
    /// The member's clock is far from its peers'.
    #[error(
        "writes are refused: this member's clock differs from its peers' by {offset_ms} ms, and max_clock_skew is {limit:?}"
    )]
    ClockSkew {
        /// This member's clock minus its peers'.
        offset_ms: i64,
        /// [`Config::max_clock_skew`](crate::Config::max_clock_skew).
        limit: Duration,
    },
    /// The membership file cannot be read or written.
    #[error("membership file {path:?} cannot be used: {source}; membership_file sets its path")]
    MembershipFile {
        /// The file.
        path: PathBuf,
        /// The cause.
        source: Arc<io::Error>,
    },
    /// The name is not that of a current member.
    #[error("{0:?} is not a member of the mesh")]
    NotAMember(String),
    /// The name is that of a removed member.
    #[error(
        "{0:?} has been removed from the mesh; to rejoin, start an empty store under a new name"
    )]
    Removed(String),
    /// The name is not a valid member name.
    #[error(
        "{0:?} cannot name a member: use up to 63 lower-case letters, digits and inner hyphens"
    )]
    BadName(String),
    /// A setting or request is invalid for this mesh.
    #[error("{0}")]
    Refused(&'static str),
    /// A peer's message cannot be decoded.
    #[error("a message is malformed")]
    MalformedMessage,
    /// A peer uses another protocol version.
    #[error(
        "a peer speaks protocol version {0}, and this release speaks version {PROTOCOL_VERSION}; upgrade every member"
    )]
    Protocol(u8),
    /// The source of a resync did not respond in time.
    #[error(
        "nothing was installed: timed out waiting for the forgets of member {0:?}; is it running and reachable?"
    )]
    SourceTimeout(String),
    /// A local write has a residency that names no member.
    #[error("the residency names no member of the mesh, so no member would hold the body")]
    NoResident,
    /// No reachable member has the whole body of a record.
    #[error("no reachable member holds the record's whole body; its residents are {}", format_residents(.residents))]
    BodyUnavailable {
        /// The record's residency; empty for all members.
        residents: Vec<String>,
    },
    /// A removal or a resync in `Replace` mode could lose bodies.
    #[error(
        "member {member:?} may hold the only copy of {record_count} records; relocate them, and wait until their residents are reachable and hold them"
    )]
    OnlyCopy {
        /// The member whose store would be lost.
        member: String,
        /// The records whose body no other reachable member is known to hold.
        record_count: u64,
    },
    /// Erasure cannot be verified against these members.
    #[error("erasure cannot be verified: this node is not known to be up to date with {}", .0.join(", "))]
    Unverified(Vec<String>),
}

fn format_residents(residents: &[String]) -> String {
    if residents.is_empty() { "all members".into() } else { format!("{residents:?}") }
}

impl Error {
    /// Whether the same call can succeed later.
    pub fn is_retryable(&self) -> bool {
        match self {
            Self::Store(cause) => cause.is_retryable(),
            other => matches!(
                other,
                Self::Barrier
                    | Self::NotReady
                    | Self::ClockSkew { .. }
                    | Self::SourceTimeout(_)
                    | Self::BodyUnavailable { .. }
                    | Self::Unverified(_)
            ),
        }
    }

    pub(crate) fn create_corrupt_state_error() -> Self {
        applyonce::Error::DamagedRow("row of mesh state").into()
    }
}
