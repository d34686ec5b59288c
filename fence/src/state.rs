//! One shard's generation, lease and host, in memory and in the store.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use applyonce::integration::{ForeignWrite, ShardMonitor, codec};
use applyonce::{Position, Store, Time};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use crate::versions::VersionReservation;
use crate::{Error, Generation, Refusal, Result, Shard, Witness};

const STATE_NAME: &str = "fence shards";

/// The state of a shard's lease.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    /// There is no lease. Delegated reads are served, and writes are refused.
    #[default]
    Vacant,
    /// There is a lease, whose epoch is the shard's generation.
    Leased {
        /// The holder of the lease.
        holder: String,
        /// The end of the lease, exclusive.
        expires_at: Time,
    },
    /// A reclaim is in progress. Reads and writes are refused.
    Reclaiming,
    /// The epoch has ended, and the witness has not issued the next generation yet.
    Advancing,
}

/// A shard's row in the host's store.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct StoredShard {
    pub generation: Generation,
    pub phase: Phase,
    /// The latest epochs that ended on this node, each with the log position at its end.
    pub ended_epochs: Vec<(Generation, Position)>,
    /// The value of `Store::restores` when the shard was last reopened.
    pub restore_count: u64,
}

/// Whether this node hosts a shard.
pub(crate) enum Hosting {
    /// It does, until `deadline` if there is one.
    Local { deadline: Option<TermDeadline> },
    /// It does not. The value is the host, if that is known.
    Remote(Option<String>),
}

/// The end of a term by two clocks, because the monotonic one may stop while a machine sleeps.
#[derive(Clone, Copy)]
pub(crate) struct TermDeadline {
    pub monotonic: Instant,
    pub wall_clock: Time,
}

impl TermDeadline {
    fn has_passed(self, now: Time) -> bool {
        Instant::now() >= self.monotonic || now >= self.wall_clock
    }
}

pub(crate) struct State {
    pub stored: StoredShard,
    pub hosting: Hosting,
}

/// The state of a shard on one node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ShardStatus {
    /// Its name.
    pub shard: String,
    /// Its host, if one is known.
    pub host: Option<String>,
    /// The reason that this node does not serve it. If set, the other fields may be out of date.
    pub not_served: Option<String>,
    /// Its fence generation, which is the epoch for a new token.
    pub generation: Generation,
    /// Its lease.
    pub phase: Phase,
}

pub(crate) struct ShardState {
    pub config: Shard,
    pub monitor: Arc<ShardMonitor>,
    pub versions: VersionReservation,
    /// The kinds of foreign write that end an epoch.
    epoch_ending_writes: &'static [ForeignWrite],
    /// Written only by [`update_state`](Self::update_state).
    pub state: RwLock<State>,
    /// A copy of the generation, which a read can load without locking `state`.
    generation: AtomicU64,
    /// A copy of `StoredShard::restore_count`; `None` if the witness is outside the store.
    restore_count: Option<AtomicU64>,
    /// The time before which the shard is open under `generation`, or 0 if a read must lock
    /// `state`.
    open_until: AtomicU64,
    /// Incremented when an epoch ends and when the next begins. If it is equal before and after a
    /// read, that read was within one epoch.
    transition_count: AtomicU64,
    /// Serializes changes, and contains the tenure under which this node last advanced the
    /// generation. Never locked within a commit, because a change waits for commits.
    pub change_lock: Mutex<Option<u64>>,
}

impl State {
    /// Returns 0 if there is a term deadline, because that also needs the monotonic clock.
    fn compute_open_until(&self) -> Time {
        match (&self.hosting, &self.stored.phase) {
            (Hosting::Local { deadline: None }, Phase::Vacant) => Time(u64::MAX),
            (Hosting::Local { deadline: None }, Phase::Leased { expires_at, .. }) => *expires_at,
            _ => Time(0),
        }
    }
}

impl ShardState {
    pub fn load(store: &Store, shard: Shard, witness: &dyn Witness) -> Result<Self> {
        let stored = StoredShard::load(store, shard.name())?;
        let hosting = Hosting::Remote(shard.range.host.clone());
        let epoch_ending_writes: &[_] = if witness.claim_interval().is_some() {
            &[ForeignWrite::Peer, ForeignWrite::External]
        } else if shard.range.host.is_some() {
            &[ForeignWrite::Peer]
        } else {
            // A standalone store has no other host, so its own program applied every write.
            &[]
        };
        Ok(Self {
            monitor: store.monitor_shard(shard.name())?,
            versions: VersionReservation::new(),
            epoch_ending_writes,
            config: shard,
            restore_count: witness.claim_interval().is_none().then(|| stored.restore_count.into()),
            state: State { stored, hosting }.into(),
            generation: 0.into(),
            open_until: 0.into(),
            transition_count: 0.into(),
            change_lock: None.into(),
        })
    }

    /// Whether a write that the lease did not admit, such as a deposed host's, has arrived during
    /// this epoch. Replicas must apply it to converge, so the epoch ends instead.
    #[inline]
    pub fn has_foreign_write(&self) -> bool {
        self.epoch_ending_writes.iter().any(|kind| self.monitor.has_foreign_write(*kind))
    }

    /// Whether the store, as the witness, has been restored since the shard was last reopened.
    #[inline]
    pub fn is_restored(&self) -> bool {
        let restore_count = self.restore_count.as_ref();
        restore_count
            .is_some_and(|count| count.load(Ordering::SeqCst) != self.monitor.get_restore_count())
    }

    /// Checks that this node hosts the shard. `state` is its locked state.
    pub fn check_hosted(&self, state: &State, now: Time) -> Result<(), Refusal> {
        match &state.hosting {
            Hosting::Local { deadline: Some(deadline) } if deadline.has_passed(now) => {
                Err(Refusal::NotHost { host: None })
            }
            Hosting::Local { .. } if self.is_restored() => Err(Refusal::ClosedAfterRestore),
            Hosting::Local { .. } => Ok(()),
            Hosting::Remote(host) => Err(Refusal::NotHost { host: host.clone() }),
        }
    }

    /// Whether the generation has to advance before anything is served.
    pub fn is_advance_due(&self, state: &State, now: Time) -> bool {
        match state.stored.phase {
            Phase::Leased { expires_at, .. } => now >= expires_at || self.has_foreign_write(),
            Phase::Vacant => self.has_foreign_write(),
            Phase::Advancing => true,
            Phase::Reclaiming => false,
        }
    }

    pub fn get_transition_count(&self) -> u64 {
        self.transition_count.load(Ordering::SeqCst)
    }

    /// Returns the generation without locking, if the shard is known to be open at `now`. The
    /// result is valid if the transition count has not changed.
    pub fn get_open_generation(&self, now: Time) -> Option<Generation> {
        let is_open = now.0 < self.open_until.load(Ordering::SeqCst)
            && !self.has_foreign_write()
            && !self.is_restored();
        is_open.then(|| Generation(self.generation.load(Ordering::SeqCst)))
    }

    /// Applies `update` to the state and to its lock-free copy. The caller holds `change_lock`.
    pub fn update_state(&self, is_transition: bool, update: impl FnOnce(&mut State)) {
        debug_assert!(self.change_lock.is_locked());
        let mut state = self.state.write();
        update(&mut state);
        // While `open_until` is 0, readers take the lock, so none sees a partial update.
        self.open_until.store(0, Ordering::SeqCst);
        self.transition_count.fetch_add(is_transition.into(), Ordering::SeqCst);
        self.generation.store(state.stored.generation.0, Ordering::SeqCst);
        if let Some(restore_count) = &self.restore_count {
            restore_count.store(state.stored.restore_count, Ordering::SeqCst);
        }
        self.open_until.store(state.compute_open_until().0, Ordering::SeqCst);
    }
}

impl StoredShard {
    fn load(store: &Store, shard: &str) -> Result<Self> {
        match store.node_state(STATE_NAME, shard.as_bytes())? {
            Some(row) => codec::decode(&row).ok_or_else(Error::build_corrupt_state_error),
            None => Ok(Self::default()),
        }
    }

    pub fn save(&self, store: &Store, shard: &str) -> Result<()> {
        Ok(store.set_node_state(STATE_NAME, &[(shard.into(), Some(codec::encode(self)))])?)
    }
}
