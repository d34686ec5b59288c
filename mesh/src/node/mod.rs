//! The state machine of one member. Each submodule implements one part of [`Node`].

mod bodies;
mod clocks;
mod confirmations;
mod divergence;
mod forgets;
mod horizon;
mod inbound;
mod installs;
mod jobs;
mod markers;
mod members;
mod quorums;
mod readiness;
mod receive;
mod reconcile;
mod reporting;
mod schemas;
mod status_exchange;
mod store_access;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use applyonce::Store;

use crate::copies::CopyRegistry;
use crate::forget::ForgetRequestStore;
use crate::hash::hash_value;
use crate::membership::Membership;
use crate::message::{Envelope, Incarnation, Message};
use crate::peer::Peer;
use crate::receipts::ReceiptTracker;
use crate::state::{LoadedState, MemberState, StateStorage};
use crate::writer::Availability;
use crate::{ClusterForget, Config, Error, Fetched, JoinSecret, Quorum, Result, Writer};

/// The state machine of one member.
///
/// Each `now` is the time since any fixed instant, on a monotonic clock. After each call that
/// changes the node, call [`drive`](Self::drive), then drain the three `poll_` methods. Calls may
/// block on disk I/O, so run the node on a dedicated thread.
///
/// ```
/// # use std::{task::Waker, time::Duration};
/// # use applyonce::{Store, fields};
/// # use applyonce_mesh::{Config, Member, Node};
/// # let directory = tempfile::tempdir()?;
/// let (names, mut now) = (["a", "b"], Duration::ZERO);
/// let config = Config::new(names.map(|name| Member::new(name, "in this process")));
/// let [a, b] = names.map(|name| Store::builder(directory.path().join(name)).node(name).open());
/// let (a, b) = (a?, b?);
/// let mut nodes = [Node::new(now, a, config.clone(), 1)?, Node::new(now, b.clone(), config, 2)?];
///
/// let mut has_written = false;
/// while !b.get("users", "ada")?.exists() {
///     if nodes[0].is_ready() && !has_written {
///         nodes[0].writer().submit(|tx| tx.put("users", "ada", fields! { "logins": 1 })).wait()?;
///         has_written = true;
///     }
///     now += Duration::from_millis(1);
///     for (from, to) in [(0, 1), (1, 0)] {
///         nodes[from].drive(now, Waker::noop());
///         while let Some(transmit) = nodes[from].poll_transmit() {
///             nodes[to].receive(now, names[from], &transmit.bytes)?;
///         }
///     }
/// #   assert!(now < Duration::from_secs(120));
/// #   std::thread::sleep(Duration::from_millis(1));
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Node {
    node_name: String,
    incarnation: Incarnation,
    store: Store,
    config: Arc<Config>,
    writer: Writer,
    membership: Membership,
    peers: BTreeMap<String, Peer>,
    now: Duration,
    started_at: Duration,
    next_status_at: Duration,
    sent_statuses: status_exchange::SentStatuses,
    /// The last number given to a batch, request, session or comparison.
    counter: u64,

    state: MemberState,
    state_storage: StateStorage,
    is_state_dirty: bool,
    availability: Availability,
    /// The peers to which the transport's first connection attempt is still in progress.
    connecting_peers: BTreeSet<String>,
    was_accepting_data: bool,
    store_access: store_access::StoreAccess,
    tracker: ReceiptTracker,
    copies: CopyRegistry,
    requests: ForgetRequestStore,
    inbound: inbound::Inbound,
    quorums: quorums::Quorums,
    forgets: forgets::Forgets,
    horizon: horizon::HorizonAgreement,
    installs: installs::Installs,
    bodies: bodies::Bodies,
    jobs: jobs::Jobs,
    transmits: VecDeque<Transmit>,
    events: VecDeque<Event>,
}

/// A message to send. The transport may drop it.
#[derive(Clone)]
pub struct Transmit {
    /// The recipient: a member, or a removed member that is being notified.
    pub to: String,
    /// The argument for the recipient's [`Node::receive`]. It is at most 1 MiB longer than the
    /// store's transaction size limit.
    pub bytes: Vec<u8>,
    /// Whether it carries transactions or bodies. Let other messages overtake it, as it can be large.
    pub is_bulk: bool,
}

impl std::fmt::Debug for Transmit {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Transmit")
            .field("to", &self.to)
            .field("byte_count", &self.bytes.len())
            .field("is_bulk", &self.is_bulk)
            .finish_non_exhaustive()
    }
}

/// Correlates an [`Event`] with the call that requested it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(u64);

/// A result or state change that the host must handle.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// The node may serve reads, for as long as [`Node::is_ready`] holds.
    Ready,
    /// The result of [`Node::await_quorum`].
    Quorum(RequestId, Quorum),
    /// The result of [`Node::forget`].
    Forget(RequestId, Box<ClusterForget>),
    /// The result of [`Node::resync`].
    Resynced(RequestId, Result<()>),
    /// The result of [`Node::fetch`].
    Fetched(RequestId, Result<Box<Fetched>>),
    /// [`Node::members`] has changed, so the transport must update its connections.
    MembersChanged,
}

impl std::fmt::Debug for Node {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("Node")
            .field("name", &self.node_name)
            .field("is_ready", &self.is_ready())
            .finish_non_exhaustive()
    }
}

impl Node {
    /// Creates the member with the node name of `store`. `incarnation` must be a new random number.
    ///
    /// # Errors
    /// [`Error::Refused`] for a quorum of 0, [`Error::BadName`], [`Error::NotAMember`] if the
    /// store's name is not a member's, [`Error::MembershipFile`], or the store's errors.
    pub fn new(now: Duration, store: Store, config: Config, incarnation: u64) -> Result<Self> {
        if config.table_quorums.values().chain(&config.write_quorum).any(|quorum| *quorum == 0) {
            return Err(Error::Refused(
                "write_quorum and table_quorums must be at least 1, as they count the writing member",
            ));
        }
        let node_name = store.node().to_owned();
        let state_storage = StateStorage::new(&store, config.membership_file.as_deref());
        let LoadedState { state, mut membership, own_copies, is_rolled_back } =
            state_storage.load(&config)?;
        if let Err(error @ Error::NotAMember(_)) = membership.check_member(&node_name) {
            return Err(error);
        }
        if !config.is_joining {
            membership.add_secret_if_none(JoinSecret::new(hash_value(&incarnation).to_le_bytes()));
        }
        if is_rolled_back {
            // Feed positions from the lost store must not be valid in this one.
            store.rebase_positions()?;
        }
        store.start_randomized_origin()?;
        store.declare_partial_replica()?;
        let config = Arc::new(config.clamp_timeouts());
        let mut node = Self {
            node_name,
            incarnation,
            writer: Writer {
                store: store.clone(),
                config: Arc::clone(&config),
                gate: Arc::default(),
                commit_lock: Arc::default(),
            },
            membership: Membership::default(),
            peers: BTreeMap::new(),
            now,
            started_at: now,
            next_status_at: now,
            sent_statuses: Default::default(),
            counter: 0,
            state,
            state_storage,
            is_state_dirty: true,
            availability: Availability::default(),
            connecting_peers: BTreeSet::new(),
            was_accepting_data: false,
            store_access: Default::default(),
            tracker: ReceiptTracker::load(&store)?,
            copies: CopyRegistry::load(&store)?,
            requests: ForgetRequestStore::load(&store)?,
            inbound: Default::default(),
            quorums: Default::default(),
            forgets: Default::default(),
            horizon: Default::default(),
            installs: Default::default(),
            bodies: Default::default(),
            jobs: Default::default(),
            transmits: VecDeque::new(),
            events: VecDeque::new(),
            store,
            config,
        };
        node.adopt_membership(membership);
        node.resume_forgets()?;
        node.update_availability();
        node.copies.add_copies(own_copies)?;
        node.record_copies()?;
        node.membership.save(&node.store)?;
        Ok(node)
    }

    /// A handle for making this member's writes.
    pub fn writer(&self) -> Writer {
        self.writer.clone()
    }

    /// Does all pending work. Call it again when the store wakes `waker` after a sync, and at
    /// [`deadline`](Self::deadline).
    pub fn drive(&mut self, now: Duration, waker: &Waker) {
        self.now = self.now.max(now);
        self.acknowledge_batches(waker);
        let refreshed = self.refresh_receipts();
        self.mark_unreachable_peers();
        if self.now >= self.next_status_at {
            self.next_status_at = self.now + self.config.status_interval;
            log_failure("reading receipts", refreshed);
            self.run_periodic_work();
        }
        self.update_availability();
        if self.store_access.has_work || self.forgets.is_due(self.now) {
            self.try_with_store(Self::run_store_work);
        }
        self.advance_comparisons();
        self.advance_resync();
        log_failure("sending statuses", self.send_statuses());
        self.resolve_quorum_waiters();
        if !self.availability.is_removed {
            self.send_forgets();
            log_failure("sending batches", self.send_batches(waker));
        }
        // Deferred batches were committed after the first call.
        self.acknowledge_batches(waker);
    }

    fn run_periodic_work(&mut self) {
        self.schedule_statuses();
        self.store_access.has_work = true;
        self.horizon.is_due = true;
        self.forgets.is_dirty = true;
        self.inbound.remove_resolved(self.tracker.held());
        log_failure("moving bodies", self.advance_transfers());
        self.advance_body_reads();
        log_failure("starting a comparison", self.start_comparison());
        self.report_gauges();
    }

    /// The latest time at which to call [`drive`](Self::drive) again.
    pub fn deadline(&self) -> Duration {
        let reachable = self.peers.values().filter(|peer| peer.is_reachable);
        let batches = reachable.filter_map(|peer| peer.outbound.as_ref()?.deadline());
        let start = (!self.is_ready()).then(|| self.get_start_deadline());
        // An expired timer is waiting for a peer or a long commit, and must not cause a busy loop.
        let timers = start.into_iter().chain(self.forgets.get_deadline());
        batches
            .chain(self.peers.values().filter_map(|peer| self.get_batching_deadline(peer)))
            .chain(timers.filter(|deadline| *deadline > self.now))
            .chain(self.get_quorum_deadline())
            .chain(self.store_access.get_retry_deadline(self.now))
            .fold(self.next_status_at, Duration::min)
    }

    /// The next message to send.
    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.transmits.pop_front()
    }

    /// The next event.
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    fn encode_message(&self, message: Message) -> Vec<u8> {
        Envelope { incarnation: self.incarnation, message }.encode()
    }

    fn send(&mut self, to: &str, message: Message) {
        let is_bulk = matches!(message, Message::Batch(_) | Message::Bodies { .. });
        self.send_encoded(to, self.encode_message(message), is_bulk);
    }

    fn send_encoded(&mut self, to: &str, bytes: Vec<u8>, is_bulk: bool) {
        self.transmits.push_back(Transmit { to: to.into(), bytes, is_bulk });
    }

    fn allocate_request_id(&mut self) -> RequestId {
        self.counter += 1;
        RequestId(self.counter)
    }

    fn list_reachable_peers(&self) -> Vec<String> {
        self.peers
            .iter()
            .filter(|(_, peer)| peer.is_reachable)
            .map(|(name, _)| name.clone())
            .collect()
    }
}

/// Logs the failure of periodic `work`, which the next interval retries.
fn log_failure(work: &str, result: Result<()>) {
    if let Err(error) = result {
        tracing::warn!(%error, "{work} failed and will be retried");
    }
}
