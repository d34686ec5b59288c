//! The errors of a fence, and their conversion to and from those of the store.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::Generation;

/// The result of a fence operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The error of a fence operation. No message contains a token or a private key.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A check of the token, lease or host failed.
    #[error(transparent)]
    Refused(Refusal),
    /// The store failed.
    #[error(transparent)]
    Store(applyonce::Error),
    /// A call to the witness failed. A retry may succeed.
    #[error("the witness failed: {0}")]
    Witness(#[source] Arc<dyn std::error::Error + Send + Sync>),
    /// The marker file or the counter file could not be read or written.
    #[error("{}: {cause}", path.display())]
    File {
        /// The path of the file.
        path: PathBuf,
        /// The operating system's error.
        #[source]
        cause: Arc<io::Error>,
    },
    /// A setting or argument is invalid.
    #[error("{0}")]
    Invalid(String),
}

/// The reason that a read, a write or a lease operation was refused.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The token cannot be parsed, or lacks a claim.
    #[error("the token is not a PASETO v4.public token with the expected claims")]
    MalformedToken,
    /// The keyring does not have the token's key under the token's issuer.
    #[error("the token's key is not trusted for its issuer")]
    UnknownKey,
    /// The token has been altered.
    #[error("the token's signature does not verify")]
    BadSignature,
    /// The token's key has been retired.
    #[error("the token's key has been retired")]
    RetiredKey,
    /// The token is meant for another service.
    #[error("the token is for another audience")]
    WrongAudience,
    /// The time is before the token's `nbf`.
    #[error("the token is not valid yet")]
    NotYetValid,
    /// The time is at or after the token's `exp`.
    #[error("the token has expired")]
    Expired,
    /// The token does not cover the shard and the operation.
    #[error("the token's scope does not cover this operation on this shard")]
    OutOfScope,
    /// The token's issuer has no right to the shard.
    #[error("the token's issuer may not grant this shard")]
    IssuerMayNotGrant,
    /// The fence has no shard with that name.
    #[error("the shard does not exist")]
    UnknownShard,
    /// The key lies outside the shard.
    #[error("the key is not in this shard")]
    OutsideShard,
    /// This node does not host the shard, or cannot be sure that it still does.
    #[error("this node is not the shard's host; {}", describe_host(host.as_deref()))]
    NotHost {
        /// The shard's host, if it is known.
        host: Option<String>,
    },
    /// The store has been restored or replaced by a copy, so its generation may have been issued before.
    #[error(
        "the shard is closed after a restore or a copy of its store, until it is given a generation above any issued"
    )]
    ClosedAfterRestore,
    /// A reclaim of the shard has begun and has not finished.
    #[error("the shard is being reclaimed")]
    ReclaimInProgress,
    /// The token's epoch is not the fence generation.
    #[error("the token is for epoch {epoch}, and the shard is at {generation}")]
    EpochFenceViolation {
        /// The token's epoch.
        epoch: Generation,
        /// The shard's generation.
        generation: Generation,
    },
    /// The epoch ended while a scan, history or feed was being read.
    #[error("the shard's epoch ended during the read")]
    FenceMoved,
    /// The lease has expired, been transferred or reclaimed, or another host's write has ended it.
    #[error("the lease is no longer the shard's current one")]
    LeaseLost,
    /// The shard already has a lease.
    #[error("the shard is leased to {holder:?}")]
    LeaseHeld {
        /// The holder of that lease.
        holder: String,
    },
}

fn describe_host(host: Option<&str>) -> String {
    match host {
        Some(host) => format!("the host is {host:?}"),
        None => "the host is unknown".into(),
    }
}

impl Refusal {
    /// Returns a stable name, which also labels the counter `applyonce_fence_refusals_total`.
    pub fn code(&self) -> &'static str {
        match self {
            Self::MalformedToken => "malformed_token",
            Self::UnknownKey => "unknown_key",
            Self::BadSignature => "bad_signature",
            Self::RetiredKey => "retired_key",
            Self::WrongAudience => "wrong_audience",
            Self::NotYetValid => "not_yet_valid",
            Self::Expired => "expired",
            Self::OutOfScope => "out_of_scope",
            Self::IssuerMayNotGrant => "issuer_may_not_grant",
            Self::UnknownShard => "unknown_shard",
            Self::OutsideShard => "outside_shard",
            Self::NotHost { .. } => "not_host",
            Self::ClosedAfterRestore => "closed_after_restore",
            Self::ReclaimInProgress => "reclaim_in_progress",
            Self::EpochFenceViolation { .. } => "epoch_fence_violation",
            Self::FenceMoved => "fence_moved",
            Self::LeaseLost => "lease_lost",
            Self::LeaseHeld { .. } => "lease_held",
        }
    }

    /// Whether a newly issued token with the same scope would pass the check that failed.
    pub fn fresh_token_helps(&self) -> bool {
        matches!(
            self,
            Self::RetiredKey | Self::Expired | Self::EpochFenceViolation { .. } | Self::FenceMoved
        )
    }
}

/// Every refusal becomes an error here, so this is where it is counted.
impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        metrics::counter!("applyonce_fence_refusals_total", "reason" => refusal.code())
            .increment(1);
        Self::Refused(refusal)
    }
}

/// Lets `?` return a refusal from a write closure.
impl From<Error> for applyonce::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Store(error) => error,
            other => Self::abort(other),
        }
    }
}

/// Recovers a fence error that a write closure returned.
impl From<applyonce::Error> for Error {
    fn from(error: applyonce::Error) -> Self {
        let applyonce::Error::Aborted(cause) = &error else { return Self::Store(error) };
        cause.downcast_ref::<Self>().cloned().unwrap_or(Self::Store(error))
    }
}

impl Error {
    /// Wraps a witness's own error.
    pub fn witness(cause: impl Into<applyonce::BoxError>) -> Self {
        Self::Witness(cause.into().into())
    }

    pub(crate) fn with_path(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { path: path.into(), cause: cause.into() }
    }

    pub(crate) fn build_corrupt_state_error() -> Self {
        Self::Store(applyonce::Error::DamagedRow("row of fence state"))
    }
}
