//! The JSON bodies of requests and responses.

use std::collections::BTreeMap;

use applyonce::{Certificate, Status, Time, Verification};
use applyonce_fence::{Generation, IssuerStatus, Lease, ShardStatus};
use applyonce_mesh::{ClusterForget, Member, MeshStatus};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

/// The prefix of the node's internal tables, which clients can neither read nor write.
pub(crate) const RESERVED_PREFIX: &str = "_applyonce";

pub(crate) fn is_reserved(table: &str) -> bool {
    table.starts_with(RESERVED_PREFIX)
}

/// The response to `GET /v1/status`.
#[derive(Debug, Deserialize, Serialize)]
pub struct NodeStatus {
    /// The replication status.
    #[serde(flatten)]
    pub mesh: MeshStatus,
    /// The store's status.
    pub store: Status,
    /// Why the node rejects writes; `None` if it accepts them.
    pub write_failure: Option<String>,
    /// The certificates in use.
    #[serde(default)]
    pub tls: TlsStatus,
}

/// The response of the `/v1/members` routes.
#[derive(Debug, Deserialize, Serialize)]
pub struct MemberList {
    /// The current members.
    pub members: Vec<Member>,
}

/// The body of `PUT /v1/members/{name}`.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct MemberAddressBody {
    /// The member's mesh address, as `host:port`.
    pub address: String,
}

/// The body of `POST /v1/resync`, and of its response.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ResyncRequestBody {
    /// The member whose snapshot is installed.
    pub from: String,
    /// Whether the snapshot replaces the local records instead of merging with them.
    #[serde(default)]
    pub replace: bool,
}

/// The body of `PUT RECORD/residency`.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ResidencyBody {
    /// The members that hold the record's body; empty for all.
    pub residency: Vec<String>,
}

/// The response to `POST RECORD/evict`.
#[derive(Debug, Deserialize, Serialize)]
pub struct EvictionResult {
    /// Whether the record had a body or a fill to drop.
    pub evicted: bool,
}

/// The body of `POST RECORD/forget`.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ForgetRequestBody {
    /// Who requested the erasure.
    pub requestor: String,
    /// Its legal basis.
    pub basis: String,
}

/// The response to `GET RECORD/certificate`.
#[derive(Debug, Deserialize, Serialize)]
pub struct ClusterCertificate {
    /// Whether `forgets` is not empty, and all of them are acknowledged.
    pub acknowledged: bool,
    /// The cluster-wide forgets of the key, oldest first.
    pub forgets: Vec<ClusterForget>,
    /// The responding node's own certificate.
    pub local: Option<Certificate>,
}

/// The response to `GET /v1/shards`.
#[derive(Debug, Deserialize, Serialize)]
pub struct ShardList {
    /// Each configured shard.
    pub shards: Vec<ShardStatus>,
}

/// The body of `POST /v1/shards/{shard}/lease`.
#[derive(Debug, Deserialize, Serialize)]
#[serde(tag = "action", rename_all = "snake_case", deny_unknown_fields)]
pub enum LeaseChange {
    /// Grants the lease of a vacant shard.
    Acquire {
        /// The holder's name.
        holder: String,
        /// The duration of the lease, in milliseconds.
        duration_ms: u64,
    },
    /// Extends the current lease.
    Renew {
        /// The holder's name.
        holder: String,
        /// The epoch of the current lease.
        epoch: Generation,
        /// The duration of the lease, in milliseconds.
        duration_ms: u64,
    },
    /// Passes the lease to another holder, in a new epoch.
    Transfer {
        /// The holder's name.
        holder: String,
        /// The epoch of the current lease.
        epoch: Generation,
        /// The new holder's name.
        to: String,
        /// The duration of the lease, in milliseconds.
        duration_ms: u64,
    },
    /// Ends the current lease.
    Release {
        /// The holder's name.
        holder: String,
        /// The epoch of the current lease.
        epoch: Generation,
    },
    /// Blocks access to the shard until `FinishReclaim`.
    BeginReclaim {},
    /// Ends the reclaim, and grants the lease.
    FinishReclaim {
        /// The holder's name.
        holder: String,
        /// The duration of the lease, in milliseconds.
        duration_ms: u64,
    },
    /// Reopens a shard that was closed after a restore.
    Reopen {
        /// The highest generation that can have been issued.
        above: Generation,
    },
}

/// The response to a [`LeaseChange`].
#[derive(Debug, Deserialize, Serialize)]
#[serde(untagged)]
pub enum LeaseChangeResult {
    /// The resulting lease.
    Lease(Lease),
    /// The shard's status, if the change results in no lease.
    Shard(ShardStatus),
}

/// The response of the `/v1/issuers` routes.
#[derive(Debug, Deserialize, Serialize)]
pub struct IssuerList {
    /// The trusted issuers, by name.
    pub issuers: BTreeMap<String, IssuerStatus>,
}

/// The body of `POST /v1/issuers/{issuer}/keys`.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct IssuerKeyBody {
    /// The public key.
    pub key: String,
    /// The shard paths for which the issuer can sign tokens.
    pub may_grant: Vec<String>,
}

/// The certificates that a node is using.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct TlsStatus {
    /// Changes with the content of `authority_file` and `certificate_file`.
    pub fingerprint: String,
    /// When the member's certificate expires.
    pub certificate_expires_at: Option<Time>,
    /// When the first authority certificate expires.
    pub authority_expires_at: Option<Time>,
    /// Imminent expiries and failed reloads.
    pub warnings: Vec<String>,
}

/// The response to `POST /v1/verify`.
#[derive(Debug, Deserialize, Serialize)]
pub struct VerificationReport {
    /// The number of log segments checked.
    pub segments: u64,
    /// The number of transactions checked.
    pub transactions: u64,
    /// The number of rows checked.
    pub rows: u64,
    /// The number of problems, which can exceed the length of `problems`.
    pub problem_count: u64,
    /// The first problems found.
    pub problems: Vec<ReportedProblem>,
}

/// One problem of a [`VerificationReport`].
#[derive(Debug, Deserialize, Serialize)]
pub struct ReportedProblem {
    /// The problem as text.
    pub description: String,
    /// The fields of the [`applyonce::Problem`].
    #[serde(flatten)]
    pub details: Map<String, Value>,
}

impl From<Verification> for VerificationReport {
    fn from(verification: Verification) -> Self {
        let Verification { segments, transactions, rows, problem_count, problems, .. } =
            verification;
        let describe = |problem: &applyonce::Problem| ReportedProblem {
            description: problem.to_string(),
            details: json!(problem).as_object().cloned().unwrap_or_default(),
        };
        Self {
            segments,
            transactions,
            rows,
            problem_count,
            problems: problems.iter().map(describe).collect(),
        }
    }
}
