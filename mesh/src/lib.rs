//! Replication between applyonce stores: W-of-N quorum writes, reconciliation, and forgets that
//! erase a record on every member. There is no consensus, and reads are local.
//!
//! A [`Node`] is the state machine of one member. It has no sockets and no clock: its host passes
//! it messages and the time, and polls it for outgoing messages, events and background jobs.
//! Messages may be lost, duplicated or reordered; the transport must only authenticate their
//! senders.
//!
//! With the feature `net`, `net::Mesh` is such a host: tokio, and TCP with mutual TLS.
#![warn(clippy::unwrap_used, clippy::expect_used)]

mod batch;
mod bodies;
mod comparison;
mod config;
mod copies;
mod error;
mod forget;
mod hash;
mod job;
mod membership;
mod message;
#[cfg(feature = "net")]
pub mod net;
mod node;
mod outbound;
mod peer;
mod quorum;
mod receipts;
mod report;
mod state;
mod writer;

pub use bodies::{Fetched, LastCopyCheck, TransferCounts};
pub use config::Config;
pub use copies::MemberCopy;
pub use error::{Error, Result};
pub use forget::{ClusterForget, MemberErasure};
pub use job::{Job, JobResult};
pub use membership::{JoinSecret, Member};
pub use node::{Event, Node, RequestId, Transmit};
pub use quorum::{Quorum, QuorumClaim, QuorumMiss};
pub use report::{DigestCheck, DivergentKey, HorizonStatus, MeshStatus, PeerStatus, Stuck};
pub use state::record_copies;
pub use writer::{Writer, Written};

/// The first byte of every message.
const PROTOCOL_VERSION: u8 = 2;
