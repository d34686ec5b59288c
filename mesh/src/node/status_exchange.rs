//! The periodic exchange of statuses, which carries reachability, receipts and clocks.

use std::collections::VecDeque;
use std::time::Duration;

use applyonce::Time;

use super::Node;
use super::schemas::hash_schema;
use crate::comparison::Comparison;
use crate::copies::CopyPage;
use crate::hash::hash_value;
use crate::message::{Echo, Incarnation, Message, QuorumLimits, Status};
use crate::peer::{CatchUpTarget, ClockSample, Peer};
use crate::state::JoinStage;
use crate::{Error, Result};

const MAX_SENT_STATUSES: usize = 8192;

/// The number, clock reading and time of each recent status, by which echoes are checked.
#[derive(Default)]
pub struct SentStatuses(VecDeque<(u64, Time, Duration)>);

enum EchoCheck {
    SentAt(Duration),
    TooOld,
    /// This node has no record of the status, so its machine has been rolled back.
    NeverSent,
}

impl SentStatuses {
    pub fn get_last_number(&self) -> u64 {
        self.0.back().map_or(0, |(number, ..)| *number)
    }

    fn record_status(&mut self, clock: Time, now: Duration) -> u64 {
        let number = self.get_last_number() + 1;
        if self.0.len() == MAX_SENT_STATUSES {
            self.0.pop_front();
        }
        self.0.push_back((number, clock, now));
        number
    }

    fn check_echo(&self, echo: &Echo) -> EchoCheck {
        match self.0.binary_search_by_key(&echo.number, |(number, ..)| *number) {
            Ok(index) if self.0[index].1 == echo.clock => EchoCheck::SentAt(self.0[index].2),
            Err(0) if !self.0.is_empty() => EchoCheck::TooOld,
            _ => EchoCheck::NeverSent,
        }
    }
}

impl Node {
    /// Reports a new connection to `peer`, so that the node resends unacknowledged batches without
    /// waiting for their timeout.
    pub fn handle_new_connection(&mut self, peer: &str) {
        if let Some(peer) = self.peers.get_mut(peer) {
            peer.outbound = None;
            peer.is_status_due = true;
            // The peer is running, so a bootstrapping member must wait for its status.
            if !self.is_ready() {
                self.end_bootstrap(false);
            }
        }
    }

    /// Checks that, at some time within `staleness`, this node held all transactions and forgets
    /// that every peer then held. A subsequent read returns nothing that was forgotten by that
    /// time.
    ///
    /// # Errors
    /// [`Error::Unverified`] with the peers for which that is unknown, or [`Error::Removed`].
    pub fn verify_erasure(&self, now: Duration, staleness: Duration) -> Result<()> {
        self.membership.check_member(&self.node_name)?;
        let is_stale =
            |peer: &Peer| peer.caught_up_to.is_none_or(|at| now.saturating_sub(at) > staleness);
        let stale = self.peers.iter().filter(|(_, peer)| is_stale(peer));
        let stale: Vec<_> = stale.map(|(name, _)| name.clone()).collect();
        if stale.is_empty() { Ok(()) } else { Err(Error::Unverified(stale)) }
    }

    /// Makes the next `drive` send a status to every peer.
    pub(super) fn schedule_statuses(&mut self) {
        self.peers.values_mut().for_each(|peer| peer.is_status_due = true);
    }

    pub(super) fn refresh_receipts(&mut self) -> Result<()> {
        let change = self.tracker.refresh()?;
        if let Some(version) = change.lowest_version {
            self.horizon.handle_new_write(version);
        }
        if change.has_lost_receipts {
            self.start_new_incarnation();
        } else if !change.added.is_empty() {
            self.peers.values_mut().for_each(|peer| peer.add_own_receipts(&change.added));
        }
        Ok(())
    }

    /// Changes the incarnation, which resets the state of every peer on both sides.
    pub(super) fn start_new_incarnation(&mut self) {
        self.incarnation = hash_value(&(self.incarnation, self.now, self.store.now())) as u64;
        for peer in self.peers.values_mut() {
            self.counter += 1;
            peer.reset(self.counter, self.tracker.held());
        }
        self.started_at = self.now;
        self.inbound.stuck.clear();
        self.restart_horizon_agreement();
    }

    pub(super) fn send_statuses(&mut self) -> Result<()> {
        let mut due = Vec::new();
        for (name, peer) in &mut self.peers {
            if std::mem::take(&mut peer.is_status_due) {
                due.push(name.clone());
            }
        }
        if due.is_empty() {
            return Ok(());
        }
        if self.availability.is_removed {
            // The peers may not yet know of the removal.
            due.iter().for_each(|name| self.send_encoded(name, self.create_introduction(), false));
            return Ok(());
        }
        let view = self.store.view();
        self.horizon.promised = view.horizon()?.promised;
        // A running job's batch was accepted before the promise, but is not yet in the receipts.
        let promised = if self.store_access.is_applying { None } else { self.horizon.promised };
        let has_data = view.highest_version()?.0 > 0;
        let schema = view.merge_schema()?;
        self.compare_schemas(&schema);
        self.refresh_receipts()?;
        let may_lack_bodies =
            self.installs.is_replacing() || self.store.view().may_lack_bodies()?;
        let clock = self.store.now();
        let number = self.sent_statuses.record_status(clock, self.now);
        let ready_horizon = self.get_ready_horizon();
        let reachable = self.list_reachable_peers();
        let may_accept_data = self.may_accept_data();
        for name in due {
            let Some(peer) = self.peers.get_mut(&name) else { continue };
            let echo = if peer.is_reachable { peer.get_echo(self.incarnation) } else { None };
            let mut receipts = None;
            let mut comparison = None;
            if echo.is_some() {
                receipts = peer.receipts.create_page(number);
                comparison = peer.comparison.as_ref().map(Comparison::create_report);
            }
            let status = Status {
                number,
                clock,
                clock_version: self.store.clock_version(),
                echo: peer.create_echo(may_accept_data),
                receiver_session: peer.remote_session,
                membership: self.membership.clone(),
                incarnations_hash: self.horizon.incarnations_hash,
                reachable: reachable.iter().cloned().collect(),
                receipts,
                promised,
                ready_horizon,
                forgets_revision: self.requests.revision(),
                copies: self.copies.create_page(echo.map(|echo| echo.copies_merged)),
                comparison,
                schema_hash: hash_schema(&schema),
                schema: peer.has_other_schema.then(|| schema.clone()),
                transfers: self.bodies.transfers.counts,
                may_lack_bodies,
                has_data,
                is_joined: self.state.stage == JoinStage::Joined,
                is_committing: self.store_access.is_busy(),
                is_installing: self.installs.is_running(),
            };
            self.send(&name, Message::Status(Box::new(status)));
        }
        Ok(())
    }

    pub(super) fn handle_status(
        &mut self,
        from: &str,
        incarnation: Incarnation,
        mut status: Box<Status>,
    ) -> Result<()> {
        self.end_bootstrap(status.has_data);
        self.refresh_receipts()?;
        self.handle_new_incarnation(from, incarnation)?;
        let Some(peer) = self.peers.get_mut(from) else { return Ok(()) };
        if peer.status.as_ref().is_some_and(|latest| latest.number >= status.number) {
            return Ok(());
        }
        let echo = status.echo.filter(|echo| echo.incarnation == self.incarnation);
        let echoes = echo.zip(peer.get_echo(self.incarnation));
        if echoes.is_some_and(|(new, old)| new.session == old.session && new.number < old.number) {
            tracing::warn!(peer = from, "a peer has been rolled back while it was running");
            self.start_new_incarnation();
            return Ok(());
        }
        let mut sent_at = None;
        if let Some(echo) = echo {
            match self.sent_statuses.check_echo(&echo) {
                EchoCheck::SentAt(time) => {
                    sent_at = Some(time);
                    self.handle_echo(from, &echo, time, status.clock);
                }
                EchoCheck::TooOld => {}
                EchoCheck::NeverSent => {
                    tracing::warn!("this member has been rolled back while it was running");
                    self.set_stage(JoinStage::Joining);
                    self.start_new_incarnation();
                    // Peers on another branch refuse the rest of this one until they have joined it.
                    self.store.start_randomized_origin()?;
                    return self.state.record_restore(&self.store);
                }
            }
        }

        let Some(peer) = self.peers.get_mut(from) else { return Ok(()) };
        let is_same_session = echo.is_some() && status.receiver_session == Some(peer.session);
        let has_all_receipts = is_same_session && self.merge_receipts(from, &mut status, sent_at);
        let comparison = status.comparison.take();
        let copies =
            CopyPage { copies: std::mem::take(&mut status.copies.copies), ..status.copies };
        let Some(peer) = self.peers.get_mut(from) else { return Ok(()) };
        let Status { forgets_revision, promised, .. } = *status;
        peer.quorum_limits.raise_to(QuorumLimits { forgets_revision, promised });
        peer.status = Some(status);
        peer.is_reconcile_due |= has_all_receipts;
        self.store_access.has_work |= has_all_receipts;
        self.horizon.is_due |= self.state.stage != JoinStage::Joined;
        self.forgets.is_dirty |= self.forgets.has_waiters();
        if is_same_session && let Some(report) = comparison {
            self.handle_comparison_report(from, report, has_all_receipts)?;
        }
        self.merge_copies(from, copies)?;
        self.request_markers(from)?;
        self.request_confirmation(from);
        self.open_outbound(from)
    }

    /// Handles the `echo` of a status sent at `sent_at`. The peer read `peer_clock` after receiving
    /// it.
    fn handle_echo(&mut self, from: &str, echo: &Echo, sent_at: Duration, peer_clock: Time) {
        let Some(peer) = self.peers.get_mut(from) else { return };
        let round_trip = self.now - sent_at;
        peer.responded_at = peer.responded_at.max(Some(sent_at));
        peer.clock =
            Some(ClockSample { time: peer_clock, received_at: self.now, max_age: round_trip });
        if !peer.is_reachable && round_trip < self.config.peer_timeout {
            // An immediate status lets the peer mark this node reachable without waiting an
            // interval.
            peer.is_reachable = true;
            self.bodies.transfers.schedule_pass();
            peer.is_status_due = true;
        }
        if peer.remote_session.replace(echo.session) != Some(echo.session) {
            peer.receipts.restart_reports(self.tracker.held());
            peer.comparison = None;
            peer.is_status_due = true;
        }
        peer.is_status_due |= peer.receipts.confirm_page(echo.number, echo.page_number);
        // The peer has received a later status, so the requests that it has not merged were lost.
        if echo.number > peer.status_number_before_forgets {
            peer.forgets_sent = echo.forgets_merged;
        }
    }

    /// Returns whether all of the peer's receipts as of `status` are now known.
    fn merge_receipts(
        &mut self,
        from: &str,
        status: &mut Status,
        sent_at: Option<Duration>,
    ) -> bool {
        let Some(peer) = self.peers.get_mut(from) else { return false };
        let Some(page) = status.receipts.take() else { return false };
        let held = self.tracker.held();
        peer.receipts.add_remote(held, &page.receipts);
        peer.page_number = status.number;
        peer.bodies.record_receipts(&page.receipts);
        self.horizon.handle_receipts(from, &page, sent_at);
        peer.stuck
            .retain(|stuck| stuck.is_conflict || !peer.receipts.contains(held, &stuck.identity));
        if !page.is_complete {
            peer.is_status_due = true;
            return false;
        }
        peer.has_baseline = true;
        if let Some(sent_at) = sent_at
            && !status.may_lack_bodies
        {
            peer.bodies.record_complete_status(sent_at);
        }
        peer.bodies.start_if_idle(self.tracker.position(), self.now, peer.receipts.local_only());
        // Keep an older target until it is reached, because under load the newest never is.
        if let (None, Some(since)) = (&peer.awaited, sent_at) {
            peer.awaited = Some(CatchUpTarget {
                missing: peer.receipts.remote_only().clone(),
                forgets_revision: status.forgets_revision,
                copy_count: status.copies.total_count,
                is_joined: status.is_joined,
                promised: if status.incarnations_hash == self.horizon.incarnations_hash {
                    status.promised
                } else {
                    None
                },
                since,
            });
        }
        true
    }

    fn merge_copies(&mut self, from: &str, page: CopyPage) -> Result<()> {
        let Some(peer) = self.peers.get(from) else { return Ok(()) };
        let end = page.first_index.saturating_add(page.copies.len() as u64);
        if !(page.first_index..end).contains(&peer.copies_merged) {
            return Ok(());
        }
        // During a long commit the page is dropped, and the next status repeats it.
        let added = self.try_with_store(|node| node.copies.add_copies(page.copies)).transpose()?;
        if let (Some(()), Some(peer)) = (added, self.peers.get_mut(from)) {
            peer.copies_merged = end;
        }
        Ok(())
    }

    /// Resets the state of the peer `name` if `incarnation` is not its current one.
    fn handle_new_incarnation(&mut self, name: &str, incarnation: Incarnation) -> Result<()> {
        if let Some(peer) = self.peers.get_mut(name)
            && peer.incarnation != Some(incarnation)
        {
            self.store.sync()?;
            self.counter += 1;
            peer.reset(self.counter, self.tracker.held());
            peer.incarnation = Some(incarnation);
            self.restart_horizon_agreement();
        }
        Ok(())
    }

    pub(super) fn mark_unreachable_peers(&mut self) {
        for (name, peer) in &mut self.peers {
            let has_timed_out =
                peer.responded_at.is_none_or(|at| self.now - at >= self.config.peer_timeout);
            if peer.is_reachable && has_timed_out {
                tracing::warn!(peer = name, "a peer has stopped responding");
                peer.is_reachable = false;
                peer.is_lagging = true;
                // Keep a catch-up, whose slow start may itself have caused the timeout.
                peer.outbound.take_if(|outbound| !outbound.is_catching_up());
            }
        }
    }
}
