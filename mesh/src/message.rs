//! The wire format: a protocol version byte, then a postcard-encoded [`Envelope`].

use std::collections::BTreeSet;

use applyonce::integration::{Marker, codec};
use applyonce::residency::{self, BodyRequest};
use applyonce::{Identity, MergeSchema, Time, Version};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::bodies::{BodyPage, TransferCounts};
use crate::comparison::ComparisonReport;
use crate::copies::CopyPage;
use crate::forget::ForgetRequest;
use crate::membership::Membership;
use crate::receipts::ReceiptPage;
use crate::report::Rejection;
use crate::{Error, PROTOCOL_VERSION, Result};

/// The random identifier of one run of a node. When it changes, peers discard their state for that
/// node, because it may have been restored to an older store.
pub type Incarnation = u64;

#[derive(Serialize, Deserialize)]
pub struct Envelope<'a> {
    pub incarnation: Incarnation,
    #[serde(borrow)]
    pub message: Message<'a>,
}

#[derive(Serialize, Deserialize)]
pub enum Message<'a> {
    Status(Box<Status>),
    Batch(#[serde(borrow)] Batch<'a>),
    Ack(Ack),
    /// The sender's forget requests whose revision is in `after + 1..=up_to`.
    Forgets {
        after: u64,
        up_to: u64,
        requests: Vec<ForgetRequest>,
        /// A forget must wait for every member known to any member that passed its barrier.
        membership: Membership,
    },
    /// Requests the page of markers that follows `after`. For the first page, `hash` covers the
    /// sender's markers, and the response is empty if the receiver's have the same hash.
    RequestMarkers {
        after: Option<Marker>,
        hash: u128,
    },
    Markers {
        after: Option<Marker>,
        page: Vec<Marker>,
        /// The forget requests for the keys of `page`. Their tombstones raise the markers without a
        /// new local write.
        requests: Vec<ForgetRequest>,
        membership: Membership,
        is_last: bool,
    },
    /// The receiver lacks transactions that are no longer in the sender's log.
    OfferSnapshot {
        /// See [`Batch::required_forgets_revision`].
        required_forgets_revision: u64,
    },
    /// The sender's name and membership, for a receiver that may not know it as a member.
    Introduction {
        name: String,
        membership: Membership,
    },
    /// The receiver has been removed.
    Removed,
    /// Asks which of these the receiver holds.
    RequestConfirmation(Vec<AwaitedWrite>),
    Confirmation(Confirmation),
    RequestBodies {
        id: u64,
        requests: Vec<BodyRequest>,
    },
    Bodies {
        id: u64,
        page: BodyPage,
    },
    /// Asks a resident to confirm the bodies that the sender is to release.
    RequestHoldings {
        id: u64,
        requests: Vec<BodyRequest>,
    },
    /// Each confirmation has the index of its request.
    Holdings {
        id: u64,
        confirmations: Vec<(u32, residency::Confirmation)>,
    },
}

impl Message<'_> {
    pub fn get_membership(&self) -> Option<&Membership> {
        match self {
            Self::Status(status) => Some(&status.membership),
            Self::Forgets { membership, .. }
            | Self::Markers { membership, .. }
            | Self::Introduction { membership, .. } => Some(membership),
            _ => None,
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Batch<'a> {
    pub number: u64,
    /// The receiver must first merge the sender's forget requests up to this revision, which lets
    /// it distinguish a write from before a forget from a later one.
    pub required_forgets_revision: u64,
    /// The receiver ignores the batch unless its table options have the same hash.
    pub schema_hash: u64,
    /// Whether it may take long to commit.
    pub is_slow: bool,
    /// Encoded transactions, each after its length.
    #[serde(with = "serde_bytes")]
    pub transactions: &'a [u8],
}

/// Confirms that batch `number` of `incarnation` is durable, except for `rejected`.
#[derive(Serialize, Deserialize)]
pub struct Ack {
    pub incarnation: Incarnation,
    pub number: u64,
    pub limits: QuorumLimits,
    /// The sorted indexes of the rejected transactions. `reasons` covers the first few.
    pub rejected: Vec<u32>,
    pub reasons: Vec<Rejection>,
    /// The sorted indexes of the transactions that the sender already had a receipt for.
    pub duplicates: Vec<u32>,
}

/// The response to [`Message::RequestConfirmation`] from the receiver's `incarnation`.
#[derive(Serialize, Deserialize)]
pub struct Confirmation {
    pub incarnation: Incarnation,
    pub limits: QuorumLimits,
    pub logged: Vec<Identity>,
    /// Those of `logged` of which the sender also holds every listed body.
    pub with_bodies: Vec<Identity>,
}

/// A transaction, and those of its records whose body the receiver is a resident for.
#[derive(Serialize, Deserialize)]
pub struct AwaitedWrite {
    pub identity: Identity,
    pub records: Vec<(String, ByteBuf)>,
    /// The hashes of all its keys that had a residency. Any other must have arrived in full.
    pub placed_key_hashes: BTreeSet<u64>,
}

/// What may keep a member from counting towards the quorum of a write that it holds.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct QuorumLimits {
    /// The revision of its forget requests, one of which may have erased the write.
    pub forgets_revision: u64,
    /// Its promised horizon. Another member may already refuse a write at or below that.
    pub promised: Option<Version>,
}

impl QuorumLimits {
    pub fn raise_to(&mut self, other: Self) {
        self.forgets_revision = self.forgets_revision.max(other.forgets_revision);
        self.promised = self.promised.max(other.promised);
    }
}

/// A node's replication state, which it sends to every peer at each status interval.
#[derive(Serialize, Deserialize)]
pub struct Status {
    /// A sequence number within one incarnation.
    pub number: u64,
    pub clock: Time,
    /// The clock in the store's version unit.
    pub clock_version: Option<Version>,
    pub echo: Option<Echo>,
    /// The receiver's session that `receipts` and `comparison` belong to.
    pub receiver_session: Option<u64>,
    pub membership: Membership,
    /// A hash of the members and their incarnations. `promised` and `ready_horizon` are valid only
    /// for a receiver with the same hash.
    pub incarnations_hash: u128,
    /// The peers that the sender can reach in both directions.
    pub reachable: BTreeSet<String>,
    /// Changes to the sender's receipts, read after `promised` was durable.
    pub receipts: Option<ReceiptPage>,
    pub promised: Option<Version>,
    /// The sender holds every transaction that any member held when it promised this version, and
    /// every member holds all that the sender then held.
    pub ready_horizon: Option<Version>,
    pub forgets_revision: u64,
    pub copies: CopyPage,
    pub comparison: Option<ComparisonReport>,
    pub schema_hash: u64,
    /// Only sent to a receiver that has reported another `schema_hash`.
    pub schema: Option<MergeSchema>,
    pub transfers: TransferCounts,
    /// Read after `receipts`.
    pub may_lack_bodies: bool,
    pub has_data: bool,
    pub is_joined: bool,
    /// Whether the sender is in a long commit, during which it applies no batch.
    pub is_committing: bool,
    pub is_installing: bool,
}

/// The sender's confirmation of what it has received from the receiver.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Echo {
    /// `incarnation`, `number` and `clock` repeat those of the receiver's latest status.
    pub incarnation: Incarnation,
    pub number: u64,
    pub clock: Time,
    /// Changes whenever the sender resets its state for the receiver.
    pub session: u64,
    /// The number of the latest status whose receipts it has merged.
    pub page_number: u64,
    pub forgets_merged: u64,
    pub copies_merged: u64,
    /// False until the sender has merged the receiver's markers and may accept data.
    pub accepts_batches: bool,
}

impl<'a> Envelope<'a> {
    pub fn encode(&self) -> Vec<u8> {
        codec::encode(&(PROTOCOL_VERSION, self))
    }

    pub fn decode(bytes: &'a [u8]) -> Result<Self> {
        match bytes.split_first() {
            Some((&PROTOCOL_VERSION, rest)) => codec::decode(rest).ok_or(Error::MalformedMessage),
            Some((&other, _)) => Err(Error::Protocol(other)),
            None => Err(Error::MalformedMessage),
        }
    }
}
