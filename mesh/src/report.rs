//! The status types that are reported to an operator.

use applyonce::{Identity, Time, Version};
use serde::{Deserialize, Serialize};

use crate::{ClusterForget, Error, TransferCounts};

/// The mesh as one member sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MeshStatus {
    /// This member's name.
    pub node: String,
    /// Whether it serves reads: it has joined, has its peers' forgets or has waited for them long
    /// enough, and has not been removed.
    pub is_ready: bool,
    /// Whether it has been removed from the mesh.
    pub is_removed: bool,
    /// Whether it is new, re-seeded or restored, and has not yet caught up with its peers.
    pub is_joining: bool,
    /// Its clock minus its peers', if that is so large that it refuses writes.
    pub clock_skew_ms: Option<i64>,
    /// The other members.
    pub peers: Vec<PeerStatus>,
    /// The horizon, and the members that block it.
    pub horizon: HorizonStatus,
    /// The oldest unacknowledged forgets, up to 100.
    pub pending_forgets: Vec<ClusterForget>,
    /// The number of forgotten keys for which some member may still hold an earlier write.
    pub divergence: usize,
    /// The bodies that it has yet to fetch or release.
    pub transfers: TransferCounts,
    /// How many transactions have had writes discarded here since it started, because a
    /// rolled-back member made them at or below the horizon.
    pub discarded_count: u64,
    /// The member whose snapshot is being installed.
    pub installing_from: Option<String>,
    /// Why the last purge, install, digest or transfer failed, if it did.
    pub job_failure: Option<String>,
}

/// One other member.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PeerStatus {
    /// Its name.
    pub name: String,
    /// Its address.
    pub address: String,
    /// Whether messages go both ways.
    pub is_reachable: bool,
    /// The time since its last response; `None` if it has not responded since this node started.
    pub answered_ms_ago: Option<u64>,
    /// Whether it is unreachable, or has missed a quorum or a batch and not caught up since.
    pub is_lagging: bool,
    /// How many log keys this node has that the peer lacks; `None` until it has sent its receipts.
    pub lacks: Option<u64>,
    /// How many it has that this node lacks.
    pub has_more: Option<u64>,
    /// Transactions of this node's that it refuses, up to 20. They are retried.
    pub stuck_there: Vec<Stuck>,
    /// Transactions from it that this node refuses, up to 20.
    pub stuck_here: Vec<Stuck>,
    /// The bodies that it has yet to fetch or release, as of its latest status.
    pub transfers: TransferCounts,
    /// The latest comparison of digests.
    pub digest: Option<DigestCheck>,
    /// Up to 20 of the keys on which that comparison found the two to differ.
    pub divergent_keys: Vec<DivergentKey>,
    /// Whether it has not yet caught up, and so counts towards no quorum.
    pub is_joining: bool,
    /// Its clock minus this member's.
    pub clock_offset_ms: Option<i64>,
    /// Its protocol version, if that differs from this release's.
    pub incompatible_protocol: Option<u8>,
    /// How its table options differ from this member's. The two then exchange no transactions.
    pub table_mismatch: Option<String>,
}

/// A key whose record differs between two members that have applied the same writes to it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DivergentKey {
    /// The table.
    pub table: String,
    /// The key.
    #[serde(with = "applyonce::json::key")]
    pub key: Vec<u8>,
}

/// A transaction that a member cannot apply. It blocks no other, even of the same origin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stuck {
    /// Its identity.
    pub identity: Identity,
    /// Why it was last refused.
    pub reason: String,
    /// The number of rejected attempts.
    pub attempts: u64,
    /// Whether the member has other writes under this identity. Only a resync repairs that.
    pub is_conflict: bool,
}

/// Why a member rejected a replicated transaction.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Rejection {
    pub reason: String,
    pub is_conflict: bool,
}

impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        let is_conflict = matches!(error, Error::Store(applyonce::Error::IdentityConflict { .. }));
        Self { reason: error.to_string(), is_conflict }
    }
}

impl Stuck {
    /// The maximum length of a peer's lists of stuck transactions and divergent keys.
    pub(crate) const MAX_LISTED: usize = 20;

    pub(crate) fn record_rejection(list: &mut Vec<Self>, identity: Identity, rejection: Rejection) {
        let Rejection { reason, is_conflict } = rejection;
        if let Some(known) = list.iter_mut().find(|known| known.identity == identity) {
            known.reason = reason;
            known.attempts += 1;
        } else if list.len() < Self::MAX_LISTED {
            tracing::warn!(%identity, reason, "a replicated transaction is stuck");
            list.push(Self { identity, reason, attempts: 1, is_conflict });
        }
    }
}

/// The result of a digest comparison, over the keys for which both members had the same writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DigestCheck {
    /// Whether the digests were equal. If not, one member is damaged and needs a resync.
    pub is_equal: bool,
    /// When the comparison finished.
    pub checked_at: Time,
}

/// The mesh's horizon.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HorizonStatus {
    /// The version at or below which this member has promised to make no further write.
    pub promised: Option<Version>,
    /// The horizon in effect on this member.
    pub effective: Option<Version>,
    /// The members that keep `effective` below `promised`.
    pub waiting_for: Vec<String>,
}
