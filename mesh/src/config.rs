//! The settings of one member.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use crate::{JoinSecret, Member};

/// 100 years. Adding a longer timeout to a time could overflow.
const MAX_TIMEOUT: Duration = Duration::from_hours(100 * 365 * 24);

/// The settings of one member. Use the same values on every member.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The initial members, including this node. Later membership changes are stored, and take
    /// precedence.
    pub members: Vec<Member>,
    /// The file that keeps the membership when the store is lost. By default it is the store's
    /// directory with `.members` appended. Keep it when the store is deleted or restored.
    pub membership_file: Option<PathBuf>,
    /// Set this on a member that is added to an existing mesh: it is then never ready before it
    /// has caught up with a member that has. It has no effect once the member has joined.
    pub is_joining: bool,
    /// Set this only at the first start of a new mesh, to let a member be ready while it reaches no
    /// peer. Otherwise a node with no store and no `membership_file` waits for a majority, because
    /// it may have lost both. `is_joining` takes precedence.
    pub is_founder: bool,
    /// Lets a new member introduce itself if the member that added it is lost before their first
    /// contact.
    pub join_secret: Option<JoinSecret>,
    /// How many members, this one included, must hold a write; by default a majority.
    pub write_quorum: Option<usize>,
    /// Tables with a quorum of their own. A transaction needs the highest of its tables'.
    pub table_quorums: BTreeMap<String, usize>,
    /// How long a write waits for its quorum; 2 s by default.
    pub quorum_timeout: Duration,
    /// How long it waits instead while a reachable peer is in a long commit; 30 s by default.
    pub long_commit_timeout: Duration,
    /// Under load, the batching delay for a *spare* peer, which the last quorum did not need; 5 ms
    /// by default. It is also the extra latency of a write if a non-spare peer stalls.
    pub spare_peer_delay: Duration,
    /// How long a forget waits for every member to report, and a starting node for its peers'
    /// forgets; 2 s by default.
    pub barrier_timeout: Duration,
    /// How long a forget waits for the purges of reachable members; 60 s by default.
    pub purge_timeout: Duration,
    /// The interval between status messages to each peer; 200 ms by default.
    pub status_interval: Duration,
    /// How long after its last response a peer counts as reachable; 2 s by default.
    pub peer_timeout: Duration,
    /// The delay before a rejected transaction or failed job is retried; 5 s by default.
    pub retry_interval: Duration,
    /// A member whose clock is further than this from most of its peers' refuses writes; 24 hours
    /// by default.
    pub max_clock_skew: Duration,
    /// The minimum time by which the horizon trails the writes; 10 minutes by default. `None`
    /// disables the horizon, so that tombstones are never collected.
    pub horizon_delay: Option<Duration>,
    /// The interval between digest comparisons with each peer, which read every record; 10 minutes
    /// by default. Two members also compare when either starts. `None` disables comparisons.
    pub digest_interval: Option<Duration>,
}

impl Config {
    /// The defaults, for a mesh of `members`.
    pub fn new(members: impl IntoIterator<Item = Member>) -> Self {
        Self {
            members: members.into_iter().collect(),
            membership_file: None,
            is_joining: false,
            is_founder: false,
            join_secret: None,
            long_commit_timeout: Duration::from_secs(30),
            max_clock_skew: Duration::from_secs(24 * 3600),
            write_quorum: None,
            table_quorums: BTreeMap::new(),
            quorum_timeout: Duration::from_secs(2),
            spare_peer_delay: Duration::from_millis(5),
            barrier_timeout: Duration::from_secs(2),
            purge_timeout: Duration::from_secs(60),
            status_interval: Duration::from_millis(200),
            peer_timeout: Duration::from_secs(2),
            retry_interval: Duration::from_secs(5),
            horizon_delay: Some(Duration::from_secs(600)),
            digest_interval: Some(Duration::from_secs(600)),
        }
    }

    /// Limits the durations that are added to a time to `MAX_TIMEOUT`.
    pub(crate) fn clamp_timeouts(mut self) -> Self {
        for timeout in [
            &mut self.spare_peer_delay,
            &mut self.barrier_timeout,
            &mut self.status_interval,
            &mut self.peer_timeout,
            &mut self.retry_interval,
        ] {
            *timeout = MAX_TIMEOUT.min(*timeout);
        }
        self
    }
}
