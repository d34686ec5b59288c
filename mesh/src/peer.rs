//! A node's state for one peer.

use std::collections::BTreeSet;
use std::time::Duration;

use applyonce::integration::Marker;
use applyonce::{Identity, Receipts, Time, Version};

use crate::bodies::BodyWatermark;
use crate::comparison::Comparison;
use crate::message::{Echo, Incarnation, QuorumLimits, Status};
use crate::outbound::Outbound;
use crate::receipts::ReceiptExchange;
use crate::{DigestCheck, DivergentKey, Stuck};

/// The state for one incarnation of a peer. It is reset when the incarnation changes.
pub struct Peer {
    pub incarnation: Option<Incarnation>,
    /// Changes with each reset, so that the peer can detect one and resend its state.
    pub session: u64,
    /// The peer's session for this node.
    pub remote_session: Option<u64>,
    pub incompatible_protocol: Option<u8>,
    /// Whether its table options differ from this node's, and the error once it has sent them.
    pub has_other_schema: bool,
    pub table_mismatch: Option<String>,
    /// Its latest status.
    pub status: Option<Box<Status>>,
    /// Whether to send it a status without waiting for the interval.
    pub is_status_due: bool,
    /// When this node sent the latest status that the peer is known to have seen.
    pub responded_at: Option<Duration>,
    /// Whether `responded_at` is within the peer timeout.
    pub is_reachable: bool,
    /// Whether it has missed a quorum or a batch, and has not been found up to date since.
    pub is_lagging: bool,
    /// Whether the latest quorum was met without it.
    pub is_spare: bool,
    pub clock: Option<ClockSample>,

    /// What it holds durably, by its statuses and acknowledgements.
    pub receipts: ReceiptExchange,
    /// The number of its latest status that had a page of receipts.
    pub page_number: u64,
    /// Whether all of its receipts have been received once.
    pub has_baseline: bool,
    /// This node's own transactions that it has applied from this node's batches.
    pub applied: Receipts,
    /// The awaited transactions that it has found in its log.
    pub confirmed: BTreeSet<Identity>,
    /// Those of which it also holds the bodies that it is a resident for.
    pub confirmed_bodies: BTreeSet<Identity>,
    /// The highest that it has announced.
    pub quorum_limits: QuorumLimits,

    pub bodies: BodyWatermark,
    pub outbound: Option<Outbound>,
    /// Whether a status has arrived since the last reconciliation.
    pub is_reconcile_due: bool,
    /// The earliest time of the next reconciliation.
    pub next_reconcile_at: Duration,
    /// The transactions that it rejected, which are not resent before `retry_at`.
    pub rejected: Receipts,
    pub retry_at: Duration,
    /// The first of those, with the reasons.
    pub stuck: Vec<Stuck>,

    /// The peer's state at an earlier status, which this node has not yet reached.
    pub awaited: Option<CatchUpTarget>,
    /// This node holds all that the peer held at this local time.
    pub caught_up_to: Option<Duration>,
    /// Whether this node has caught up with a status in which the peer was joined.
    pub is_caught_up_with_joined: bool,
    /// This node holds all that the peer held when it promised this version.
    pub held_promise: Option<Version>,

    pub comparison: Option<Comparison>,
    pub compare_at: Duration,
    /// The keys that differed in the last round, for the next to confirm.
    pub suspect_keys: BTreeSet<DivergentKey>,
    pub digest: Option<DigestCheck>,
    pub divergent_keys: Vec<DivergentKey>,

    /// The revision up to which forget requests have been sent, and the number of the last status
    /// that was sent before them.
    pub forgets_sent: u64,
    pub status_number_before_forgets: u64,
    /// The revision up to which this node has merged the peer's forget requests.
    pub forgets_merged: u64,
    pub markers: MarkerFetch,
    /// Whether its markers, and the forgets of one of its statuses, have been merged here.
    pub has_reported_forgets: bool,
    /// How many entries of its list of copies are merged here.
    pub copies_merged: u64,
}

/// A reading of a peer's clock.
#[derive(Clone, Copy)]
pub struct ClockSample {
    pub time: Time,
    pub received_at: Duration,
    /// How long before `received_at` it was read, at most.
    pub max_age: Duration,
}

/// A peer's state at one status, which this node must reach to have caught up.
pub struct CatchUpTarget {
    /// Those of its receipts that this node still lacks.
    pub missing: Receipts,
    pub forgets_revision: u64,
    pub copy_count: u64,
    pub is_joined: bool,
    /// Its promised horizon; `None` if its `incarnations_hash` differed from this node's.
    pub promised: Option<Version>,
    /// A local time that is not later than the status.
    pub since: Duration,
}

/// This node's progress in fetching a peer's forget markers.
#[derive(Clone, Default, PartialEq)]
pub enum MarkerFetch {
    #[default]
    NotStarted,
    After(Marker),
    Done,
}

impl Peer {
    /// Creates the initial state. `held` is this node's receipts.
    pub fn new(session: u64, held: &Receipts) -> Self {
        Self {
            incarnation: None,
            session,
            remote_session: None,
            incompatible_protocol: None,
            has_other_schema: false,
            table_mismatch: None,
            status: None,
            is_status_due: true,
            responded_at: None,
            is_reachable: false,
            is_lagging: false,
            is_spare: false,
            clock: None,
            receipts: ReceiptExchange::new(held),
            page_number: 0,
            has_baseline: false,
            applied: Receipts::default(),
            confirmed: BTreeSet::new(),
            confirmed_bodies: BTreeSet::new(),
            quorum_limits: QuorumLimits::default(),
            bodies: BodyWatermark::default(),
            outbound: None,
            is_reconcile_due: false,
            next_reconcile_at: Duration::ZERO,
            rejected: Receipts::default(),
            retry_at: Duration::ZERO,
            stuck: Vec::new(),
            awaited: None,
            caught_up_to: None,
            is_caught_up_with_joined: false,
            held_promise: None,
            comparison: None,
            compare_at: Duration::ZERO,
            suspect_keys: BTreeSet::new(),
            digest: None,
            divergent_keys: Vec::new(),
            forgets_sent: 0,
            status_number_before_forgets: 0,
            forgets_merged: 0,
            markers: MarkerFetch::NotStarted,
            has_reported_forgets: false,
            copies_merged: 0,
        }
    }

    /// Resets the state, except for `is_lagging`.
    pub fn reset(&mut self, session: u64, held: &Receipts) {
        let previous = std::mem::replace(self, Self::new(session, held));
        self.is_lagging = previous.is_lagging;
    }

    pub fn create_echo(&self, may_accept_data: bool) -> Option<Echo> {
        let status = self.status.as_ref()?;
        Some(Echo {
            incarnation: self.incarnation?,
            number: status.number,
            clock: status.clock,
            session: self.session,
            page_number: self.page_number,
            forgets_merged: self.forgets_merged,
            copies_merged: self.copies_merged,
            accepts_batches: may_accept_data
                && !self.has_other_schema
                && self.markers == MarkerFetch::Done,
        })
    }

    /// Returns the echo in its latest status, if that is for this node's incarnation `own`.
    pub fn get_echo(&self, own: Incarnation) -> Option<Echo> {
        self.status.as_ref()?.echo.filter(|echo| echo.incarnation == own)
    }

    pub fn get_status_if_reachable(&self) -> Option<&Status> {
        if self.is_reachable { self.status.as_deref() } else { None }
    }

    pub fn is_joined(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.is_joined)
    }

    /// Whether this node has the peer's markers, and its forgets up to `revision`.
    pub fn has_merged_forgets(&self, revision: u64) -> bool {
        self.markers == MarkerFetch::Done && revision <= self.forgets_merged
    }

    /// Whether this node has the peer's forget markers, and the forgets of its latest status.
    pub fn has_merged_latest_forgets(&self) -> bool {
        self.status.as_ref().is_some_and(|status| self.has_merged_forgets(status.forgets_revision))
    }

    /// Records receipts that are new to this node.
    pub fn add_own_receipts(&mut self, added: &Receipts) {
        self.receipts.add_local(added);
        if let Some(awaited) = &mut self.awaited {
            awaited.missing.remove_all(added);
        }
        if let Some(Comparison { awaited: Some(awaited), .. }) = &mut self.comparison {
            awaited.remove_all(added);
        }
    }

    /// Records whether this node has reached `awaited`.
    pub fn update_caught_up(&mut self) {
        self.has_reported_forgets |= self.has_merged_latest_forgets();
        let is_met = self.awaited.as_ref().is_some_and(|awaited| {
            awaited.missing.is_empty()
                && awaited.copy_count <= self.copies_merged
                && self.has_merged_forgets(awaited.forgets_revision)
        });
        if is_met && let Some(awaited) = self.awaited.take() {
            self.caught_up_to = self.caught_up_to.max(Some(awaited.since));
            self.held_promise = self.held_promise.max(awaited.promised);
            self.is_caught_up_with_joined |= awaited.is_joined;
        }
    }
}
