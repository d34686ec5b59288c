//! Reporting the quorum of each write when it is met or times out.

use std::collections::VecDeque;
use std::time::Duration;

use super::{Event, Node, RequestId};
use crate::forget::ForgetRequest;
use crate::hash::hash_key;
use crate::message::QuorumLimits;
use crate::peer::Peer;
use crate::{Quorum, QuorumClaim};

/// The number of recent forgets against which a waiting claim is checked.
const MAX_RECENT_FORGETS: usize = 1 << 16;

#[derive(Default)]
pub struct Quorums {
    waiters: VecDeque<Waiter>,
    /// When a reachable member was last seen in a long commit. Timeouts run from then.
    long_commit_seen_at: Duration,
    /// The gate's `forget_count` and the key hash of each recent forget.
    recent_forgets: VecDeque<(u64, u64)>,
}

struct Waiter {
    id: RequestId,
    claim: QuorumClaim,
    started_at: Duration,
    /// The number of members at `started_at`.
    initial_member_count: usize,
}

impl Waiter {
    /// A removal does not lower the quorum of a waiting write: the smaller quorum could exclude
    /// every member that had received a forget of its keys.
    fn get_required_acks(&self, member_count: usize) -> usize {
        self.claim.get_required_acks(member_count.max(self.initial_member_count))
    }
}

impl Quorums {
    /// Whether a forget of one of its keys has become known since the write was made.
    fn is_forgotten(&self, claim: &QuorumClaim) -> bool {
        let Some(forget_count) = claim.forget_count else { return false };
        let mut later =
            self.recent_forgets.iter().rev().take_while(|(count, _)| *count > forget_count);
        later.any(|(_, key_hash)| claim.key_hashes.contains(key_hash))
    }

    pub fn list_claims(&self) -> impl Iterator<Item = &QuorumClaim> {
        self.waiters.iter().map(|waiter| &waiter.claim)
    }
}

impl Node {
    /// Requests an [`Event::Quorum`] for a write from [`Writer::submit`](crate::Writer::submit).
    /// The write is replicated whether or not this is called.
    pub fn await_quorum(&mut self, now: Duration, claim: QuorumClaim) -> RequestId {
        self.now = self.now.max(now);
        let id = self.allocate_request_id();
        let initial_member_count = self.membership.names().count();
        let needs_confirmation = claim.is_retry() || !claim.placements.is_empty();
        let waiter = Waiter { id, claim, started_at: self.now, initial_member_count };
        self.quorums.waiters.push_back(waiter);
        if needs_confirmation {
            self.list_reachable_peers().iter().for_each(|name| self.request_confirmation(name));
        }
        id
    }

    /// Keeps the writes to the key of `request` that were made before now from meeting a quorum.
    pub(super) fn invalidate_claims(&mut self, request: &ForgetRequest) {
        let mut gate = self.writer.gate.write();
        gate.forget_count += 1;
        let recent_forgets = &mut self.quorums.recent_forgets;
        if recent_forgets.len() == MAX_RECENT_FORGETS {
            recent_forgets.pop_front();
        }
        recent_forgets.push_back((gate.forget_count, hash_key(&request.table, &request.key)));
    }

    /// Whether a waiting write needs more members than those that met the latest quorum.
    pub(super) fn needs_spare_peers(&self) -> bool {
        let member_count = self.membership.names().count();
        let is_active = |peer: &&Peer| peer.is_reachable && !peer.is_spare;
        let active_count = 1 + self.peers.values().filter(is_active).count();
        self.quorums.waiters.iter().any(|waiter| {
            waiter.get_required_acks(member_count) > active_count
                || !waiter.claim.placements.is_empty()
        })
    }

    pub(super) fn get_quorum_deadline(&self) -> Option<Duration> {
        self.quorums.waiters.front().map(|waiter| self.get_waiter_deadline(waiter))
    }

    fn get_waiter_deadline(&self, waiter: &Waiter) -> Duration {
        let timeout = self.config.quorum_timeout;
        let extended = self.quorums.long_commit_seen_at.saturating_add(timeout);
        let limit = waiter.started_at.saturating_add(self.config.long_commit_timeout);
        waiter.started_at.saturating_add(timeout).max(extended.min(limit))
    }

    pub(super) fn get_quorum_limits(&self) -> QuorumLimits {
        QuorumLimits { forgets_revision: self.requests.revision(), promised: self.horizon.promised }
    }

    /// Whether `peer` counts towards the quorum of `claim`.
    fn is_held_by(&self, peer: &Peer, claim: &QuorumClaim) -> bool {
        let QuorumLimits { forgets_revision, promised } = peer.quorum_limits;
        self.is_confirmed_by(peer, claim)
            && peer.is_joined()
            && !peer.has_other_schema
            && peer.forgets_merged >= forgets_revision
            && claim.lowest_version.is_none_or(|version| Some(version) > promised)
    }

    pub(super) fn resolve_quorum_waiters(&mut self) {
        let is_in_long_commit = |peer: &Peer| {
            peer.status.as_ref().is_some_and(|status| status.is_committing)
                || peer.outbound.as_ref().is_some_and(|outbound| outbound.has_slow_batch())
                || self.store_access.is_busy()
        };
        if self.peers.values().any(|peer| peer.is_reachable && is_in_long_commit(peer)) {
            self.quorums.long_commit_seen_at = self.now;
        }
        let mut waiters = std::mem::take(&mut self.quorums.waiters);
        waiters.retain(|waiter| !self.try_resolve_quorum_waiter(waiter));
        self.quorums.waiters = waiters;
    }

    /// The weakest of the quorums of the transaction, and of the body for each of its residencies.
    fn count_quorum(&self, waiter: &Waiter) -> Quorum {
        let claim = &waiter.claim;
        let needed = waiter.get_required_acks(self.membership.names().count());
        if self.availability.is_removed {
            return Quorum::new(0, needed);
        }
        let is_held = |peer: &Peer| !self.availability.is_joining && self.is_held_by(peer, claim);
        let acks = 1 + self.peers.values().filter(|peer| is_held(peer)).count();
        let mut weakest = Quorum::new(acks, needed);
        for (residents, placement) in &claim.placements {
            let holds_body = |name: &&String| match self.peers.get(*name) {
                Some(peer) => is_held(peer) && peer.confirmed_bodies.contains(&claim.identity),
                None => !placement.lacks_body && !self.installs.is_replacing(),
            };
            let members =
                residents.iter().filter(|name| self.membership.check_member(name).is_ok());
            let needed = needed.min(members.clone().count().max(1));
            let quorum = Quorum::new(members.filter(holds_body).count(), needed);
            if (quorum.quorum_met, quorum.acks) < (weakest.quorum_met, weakest.acks) {
                weakest = quorum;
            }
        }
        weakest
    }

    fn try_resolve_quorum_waiter(&mut self, waiter: &Waiter) -> bool {
        let claim = &waiter.claim;
        let mut quorum = self.count_quorum(waiter);
        if !quorum.quorum_met && self.now < self.get_waiter_deadline(waiter) {
            return false;
        }
        let is_held: Vec<_> =
            self.peers.values().map(|peer| self.is_held_by(peer, claim)).collect();
        for (peer, is_held) in self.peers.values_mut().zip(is_held) {
            if quorum.quorum_met {
                peer.is_spare = !is_held;
            } else {
                peer.is_lagging |= !is_held;
            }
        }
        if self.quorums.is_forgotten(claim) {
            quorum.mark_forgotten();
        }
        if !quorum.quorum_met {
            metrics::counter!("applyonce_mesh_quorums_missed_total").increment(1);
        }
        self.events.push_back(Event::Quorum(waiter.id, quorum));
        true
    }
}
