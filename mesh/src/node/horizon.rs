//! Agreement on the horizon. Each member *promises* to make no write at or below the highest
//! version that it held `horizon_delay` ago. When a member holds all that every member held when
//! promising a version, it waits until they hold all that it does, and is then *ready* for it. The
//! horizon takes effect when all members are ready, so an unreachable member blocks it.
//!
//! The second wait is for a forked origin, where receipts can cover a write that a member lacks.
//! Members that cover each other's receipts have joined the branches. It starts again after an
//! install, and after a write at or below the version, which a rolled-back member can make.
//!
//! Promises are valid only for one set of members and incarnations: a removed or restored member
//! may have sent a write to a peer after that peer's promise, and no longer reports it.

use std::collections::BTreeMap;
use std::time::Duration;

use applyonce::{Receipts, Version};

use super::Node;
use crate::hash::hash_value;
use crate::peer::Peer;
use crate::receipts::ReceiptPage;
use crate::state::JoinStage;
use crate::{HorizonStatus, Result};

#[derive(Default)]
pub struct HorizonAgreement {
    /// A time and the store's highest version then, which is promised after `horizon_delay`.
    sample: Option<(Duration, Version)>,
    pub incarnations_hash: u128,
    pub is_due: bool,
    /// The store's promise as of the latest status.
    pub promised: Option<Version>,
    ready: Option<Version>,
    candidate: Option<Candidate>,
}

/// A version that this node is ready for once its peers hold what it held at `since`.
struct Candidate {
    version: Version,
    since: Duration,
    /// For each peer that has not confirmed that, the receipts that it has not reported.
    unreported: BTreeMap<String, Receipts>,
}

impl HorizonAgreement {
    /// Withdraws the readiness that a new write at `version` invalidates.
    pub fn handle_new_write(&mut self, version: Version) {
        self.ready.take_if(|ready| version <= *ready);
        self.candidate.take_if(|candidate| version <= candidate.version);
    }

    /// `page` is from a status that the peer `name` created after the local time `sent_at`.
    pub fn handle_receipts(&mut self, name: &str, page: &ReceiptPage, sent_at: Option<Duration>) {
        let Some(candidate) = &mut self.candidate else { return };
        let Some(unreported) = candidate.unreported.get_mut(name) else { return };
        unreported.remove_all(&page.receipts);
        // An older status may report a readiness that the peer has withdrawn.
        if unreported.is_empty() && page.is_complete && sent_at >= Some(candidate.since) {
            candidate.unreported.remove(name);
        }
    }
}

impl Node {
    /// Restarts the agreement. Every batch accepted under the old `incarnations_hash` must be
    /// synced.
    pub(super) fn restart_horizon_agreement(&mut self) {
        let incarnation = |name: &str| match self.peers.get(name) {
            Some(peer) => peer.incarnation,
            None => (name == self.node_name).then_some(self.incarnation),
        };
        let incarnations_hash = self
            .membership
            .list_all()
            .map(|(name, is_removed)| (name, is_removed, incarnation(name)));
        self.horizon.incarnations_hash = hash_value(&incarnations_hash.collect::<Vec<_>>());
        self.horizon.ready = None;
        self.horizon.candidate = None;
        for peer in self.peers.values_mut() {
            peer.awaited = None;
            peer.held_promise = None;
        }
        self.schedule_statuses();
    }

    pub(super) fn advance_horizon(&mut self) -> Result<()> {
        let Some(delay) = self.config.horizon_delay else { return Ok(()) };
        let view = self.store.view();
        let limit = self.get_promise_limit();
        let highest = view.highest_version()?.min(limit);
        let horizon = view.horizon()?;
        let (sampled_at, sampled) = *self.horizon.sample.get_or_insert((self.now, highest));
        let is_old_enough = self.now - sampled_at >= delay;
        let own = is_old_enough.then_some(sampled.min(limit)).filter(|version| version.0 > 0);
        let peers_ready =
            self.peers.values().filter_map(|peer| peer.status.as_ref()?.ready_horizon).max();
        let others = peers_ready.max(self.get_promise_to_join());
        if let Some(version) = own.max(others).filter(|version| Some(*version) > horizon.promised) {
            self.store.promise_horizon(version)?;
            self.save_state()?;
        }
        if is_old_enough {
            self.horizon.sample = None;
        }

        self.advance_readiness(horizon.promised);
        if self.get_agreed_horizon() > horizon.effective {
            // An unsynced batch may hold a write that withdraws this node's readiness.
            self.store.sync()?;
            self.refresh_receipts()?;
            if let Some(version) = self.get_agreed_horizon() {
                self.store.advance_horizon(version)?;
            }
        }
        Ok(())
    }

    fn advance_readiness(&mut self, promised: Option<Version>) {
        self.accept_confirmed_candidate();
        let held = self.peers.values().map(|peer| peer.held_promise).fold(promised, Ord::min);
        if let Some(version) = held
            && held > self.horizon.ready
            && self.horizon.candidate.is_none()
        {
            let get_unreported =
                |(name, peer): (&String, &Peer)| (name.clone(), peer.receipts.local_only().clone());
            let unreported = self.peers.iter().map(get_unreported).collect();
            self.horizon.candidate = Some(Candidate { version, since: self.now, unreported });
            // A member without peers needs no confirmation.
            self.accept_confirmed_candidate();
        }
    }

    fn accept_confirmed_candidate(&mut self) {
        let confirmed = self.horizon.candidate.take_if(|candidate| candidate.unreported.is_empty());
        if let Some(candidate) = confirmed {
            self.horizon.ready = Some(candidate.version);
        }
    }

    fn get_agreed_horizon(&self) -> Option<Version> {
        let peers_ready = self.peers.values().map(|peer| self.get_peer_ready(peer));
        peers_ready.fold(self.get_ready_horizon(), Ord::min)
    }

    /// Returns the version that a member must promise before it joins, so that its writes are above
    /// any horizon agreed without it, regardless of its clock.
    pub(super) fn get_promise_to_join(&self) -> Option<Version> {
        if self.state.stage == JoinStage::Joined || self.config.horizon_delay.is_none() {
            return None;
        }
        self.peers.values().filter_map(|peer| peer.status.as_ref()?.promised).max()
    }

    /// A promise is irrevocable, so it never exceeds the clock of this node or of a reachable peer.
    fn get_promise_limit(&self) -> Version {
        let Some(own_clock) = self.store.clock_version() else { return Version(u64::MAX) };
        let reachable = self.peers.values().filter(|peer| peer.is_reachable);
        let peer_clocks = reachable.filter_map(|peer| peer.status.as_ref()?.clock_version);
        match peer_clocks.min() {
            Some(peer_clock) => own_clock.min(peer_clock),
            None if self.peers.is_empty() => own_clock,
            None => Version(0),
        }
    }

    /// Returns the version that this node is ready for.
    pub(super) fn get_ready_horizon(&self) -> Option<Version> {
        // The job's writes are not yet in the receipts, and may withdraw the readiness.
        if self.installs.is_running() || self.store_access.is_applying {
            return None;
        }
        self.horizon.ready
    }

    fn get_peer_ready(&self, peer: &Peer) -> Option<Version> {
        peer.status
            .as_ref()
            .filter(|status| status.incarnations_hash == self.horizon.incarnations_hash)?
            .ready_horizon
    }

    pub(super) fn get_horizon_status(&self) -> Result<HorizonStatus> {
        let horizon = self.store.view().horizon()?;
        let list_blocking = |version: fn(&Self, &Peer) -> Option<Version>| -> Vec<String> {
            let is_behind = |(_, peer): &(_, &Peer)| {
                horizon.effective < horizon.promised && version(self, peer) < horizon.promised
            };
            self.peers.iter().filter(is_behind).map(|(name, _)| name.clone()).collect()
        };
        // A member that has not promised blocks every later stage, so only the first blocked stage
        // is reported.
        let stages = [
            list_blocking(|_, peer| peer.get_status_if_reachable()?.promised),
            list_blocking(|_, peer| peer.held_promise),
            list_blocking(Self::get_peer_ready),
        ];
        let waiting_for = stages.into_iter().find(|names| !names.is_empty()).unwrap_or_default();
        Ok(HorizonStatus { promised: horizon.promised, effective: horizon.effective, waiting_for })
    }
}
