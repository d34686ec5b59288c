//! Readiness. A member with an intact store is ready when it has its peers' forgets, or after a
//! timeout. A new, wiped or restored member is ready only when it has caught up.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Event, Node};
use crate::Result;
use crate::peer::Peer;
use crate::state::JoinStage;
use crate::writer::Availability;

impl Node {
    /// Whether the node may serve reads. [`Event::Ready`] says when this becomes true. It becomes
    /// false again if the member is removed, or finds that it has to catch up.
    pub fn is_ready(&self) -> bool {
        self.availability.is_ready
    }

    /// Records the store's backups outside it, so that certificates list them after a re-seed. The
    /// node also does this by itself, at every status interval.
    ///
    /// # Errors
    /// If the store or the membership file cannot be written.
    pub fn record_copies(&mut self) -> Result<()> {
        self.is_state_dirty |= self.copies.add_own_copies()?;
        if self.is_state_dirty { self.save_state() } else { Ok(()) }
    }

    /// Saves the state under a new generation, so that any earlier copy of the store is detected.
    pub(super) fn save_state(&mut self) -> Result<()> {
        self.is_state_dirty = true;
        self.state.degraded = self.list_degraded();
        self.state_storage.save(&mut self.state, &self.membership, self.copies.copies())?;
        self.is_state_dirty = false;
        Ok(())
    }

    pub(super) fn save_changed_state(&mut self) -> Result<()> {
        // Compare `degraded` only once per status interval, as it changes several times in every
        // forget.
        self.is_state_dirty |= self.horizon.is_due && self.state.degraded != self.list_degraded();
        self.record_copies()
    }

    fn list_degraded(&self) -> BTreeSet<String> {
        let is_degraded = |name: &&str| {
            // A joining member may have lost the request that the name was recorded for.
            let is_retained =
                self.state.stage != JoinStage::Joined && self.state.degraded.contains(*name);
            is_retained
                || self.requests.list_pending().any(|request| !request.passed.contains(*name))
        };
        self.membership.names().filter(is_degraded).map(Into::into).collect()
    }

    pub(super) fn set_stage(&mut self, stage: JoinStage) {
        if self.state.stage != stage {
            tracing::info!(?stage, "the member's join stage has changed");
            self.state.stage = stage;
            self.is_state_dirty = true;
            self.store_access.has_work = true;
            self.availability.is_ready &= stage == JoinStage::Joined;
            self.schedule_statuses();
            self.publish_availability();
        }
    }

    /// Keeps a bootstrapping member from becoming ready before `end_first_dial` has been called
    /// for each peer, because a peer that is slow to complete its handshake may hold data.
    #[cfg(feature = "net")]
    pub(crate) fn begin_first_dials(&mut self) {
        self.connecting_peers = self.peers.keys().cloned().collect();
    }

    #[cfg(feature = "net")]
    pub(crate) fn end_first_dial(&mut self, peer: &str) {
        self.connecting_peers.remove(peer);
    }

    /// Ends the `Bootstrapping` stage, because a peer has been contacted.
    pub(super) fn end_bootstrap(&mut self, peer_has_data: bool) {
        let stage = self.state.stage;
        if !matches!(stage, JoinStage::Joining | JoinStage::Joined)
            && self.membership.was_added(&self.node_name)
        {
            self.set_stage(JoinStage::Joining);
        } else if stage == JoinStage::Bootstrapping {
            let is_complete = self.is_ready() && !peer_has_data;
            self.set_stage(if is_complete { JoinStage::Joined } else { JoinStage::InitialSync });
        }
    }

    /// Whether to accept batches and snapshots. A joining member may have missed a removal or a
    /// forget, so it first needs the forgets of a majority that includes a joined, non-degraded
    /// peer.
    pub(super) fn may_accept_data(&self) -> bool {
        if self.state.stage != JoinStage::Joining {
            return true;
        }
        let has_reported = |peer: &Peer| peer.is_reachable && peer.has_reported_forgets;
        let reported_count = self.peers.values().filter(|peer| has_reported(peer)).count();
        let has_majority = 2 * (reported_count + 1) > self.peers.len() + 1;
        reported_count == self.peers.len()
            || has_majority
                && self.list_sources().any(|peer| has_reported(peer) && peer.is_joined())
    }

    fn list_sources(&self) -> impl Iterator<Item = &Peer> {
        let sources = self.peers.iter().filter(|(name, _)| !self.state.degraded.contains(*name));
        sources.map(|(_, peer)| peer)
    }

    pub(super) fn get_start_deadline(&self) -> Duration {
        self.started_at.saturating_add(self.config.barrier_timeout)
    }

    fn has_caught_up(&self) -> bool {
        let is_caught_up = |peer: &Peer| peer.caught_up_to.is_some();
        let promised = self.store.view().horizon().ok().and_then(|horizon| horizon.promised);
        if self.state.stage == JoinStage::AwaitingPeers
            || self.installs.is_running()
            || !self.may_accept_data()
            || promised < self.get_promise_to_join()
        {
            return false;
        }
        if self.peers.values().all(is_caught_up) {
            return true;
        }
        if self.now < self.get_start_deadline()
            || self.peers.values().any(|peer| peer.is_reachable && !is_caught_up(peer))
        {
            return false;
        }
        if self.state.stage == JoinStage::AwaitingMajority {
            let caught_up_count = 1 + self.peers.values().filter(|peer| is_caught_up(peer)).count();
            return 2 * caught_up_count > self.peers.len() + 1
                && self.peers.values().all(|peer| peer.status.is_none() || is_caught_up(peer));
        }
        let has_synced_with_known_peers = self.state.stage == JoinStage::InitialSync
            && self.peers.values().any(is_caught_up)
            && self.peers.values().all(|peer| peer.status.is_none() || is_caught_up(peer));
        has_synced_with_known_peers || self.list_sources().any(|peer| peer.is_caught_up_with_joined)
    }

    pub(super) fn update_availability(&mut self) {
        if self.state.stage == JoinStage::AwaitingPeers && !self.peers.is_empty() {
            self.set_stage(JoinStage::Joining);
        }
        self.peers.values_mut().for_each(Peer::update_caught_up);
        let may_accept_data = self.may_accept_data();
        if std::mem::replace(&mut self.was_accepting_data, may_accept_data) != may_accept_data {
            self.schedule_statuses();
        }
        let is_catching_up =
            !matches!(self.state.stage, JoinStage::Bootstrapping | JoinStage::Joined);
        let has_joined = is_catching_up && self.has_caught_up()
            || self.state.stage == JoinStage::Bootstrapping && self.peers.is_empty();
        if has_joined && !self.availability.is_removed {
            self.set_stage(JoinStage::Joined);
            self.forgets.is_dirty = true;
        }
        let has_started = has_joined
            || self.now >= self.get_start_deadline()
            || self.peers.values().all(|peer| peer.has_reported_forgets);
        let is_connecting = self.connecting_peers.iter().any(|name| self.peers.contains_key(name));
        let is_first_member = self.state.stage == JoinStage::Bootstrapping && !is_connecting;
        let may_serve = (is_first_member || self.state.stage == JoinStage::Joined)
            && !self.availability.is_removed;
        if may_serve && has_started && !self.is_ready() {
            self.availability.is_ready = true;
            self.events.push_back(Event::Ready);
        }
        let clock_skew_ms = self.measure_clock_skew();
        if clock_skew_ms.is_some() && self.availability.clock_skew_ms.is_none() {
            tracing::error!(clock_skew_ms, "the clock is far from the peers'; writes are refused");
        }
        self.availability.clock_skew_ms = clock_skew_ms;
        self.publish_availability();
    }

    pub(super) fn publish_availability(&mut self) {
        let is_removed = self.membership.is_removed(&self.node_name);
        let is_ready = self.availability.is_ready && !is_removed;
        let is_joining = self.state.stage != JoinStage::Joined && !is_ready && !is_removed;
        self.availability = Availability { is_ready, is_joining, is_removed, ..self.availability };
        if self.writer.gate.read().availability != self.availability {
            self.writer.gate.write().availability = self.availability;
        }
    }
}
