//! Choosing which transactions to send to each peer. A member pushes its own writes as it commits
//! them. Any other missing transaction has one *supplier*: its origin if the peer can reach that,
//! or else the member with the lowest name that holds it.

use std::task::Waker;
use std::time::Duration;

use applyonce::integration::get_origin_node;
use applyonce::{LogKey, Receipts};

use super::Node;
use crate::message::{Ack, Batch, Message};
use crate::outbound::{EncodedBatch, Outbound, needs_snapshot};
use crate::peer::Peer;
use crate::{Result, Stuck};

/// The delay before the next reconciliation, per receipt interval that the last one read. It bounds
/// the CPU share of a peer that lacks many intervals.
const DELAY_PER_INTERVAL: Duration = Duration::from_micros(20);

impl Node {
    /// Opens, keeps or closes the stream to the peer `name`, according to its latest status.
    pub(super) fn open_outbound(&mut self, name: &str) -> Result<()> {
        let Some(peer) = self.peers.get_mut(name) else { return Ok(()) };
        let accepts_batches =
            peer.get_echo(self.incarnation).is_some_and(|echo| echo.accepts_batches);
        if !peer.is_reachable {
            return Ok(());
        }
        if !accepts_batches {
            peer.outbound = None;
        } else if let Some(outbound) = &mut peer.outbound {
            if peer.status.as_ref().is_some_and(|status| status.is_committing) {
                outbound.extend_deadline(self.now);
            }
        } else {
            let live = self.store.subscribe();
            let session = peer.session;
            self.refresh_receipts()?;
            if let Some(peer) = self.peers.get_mut(name).filter(|peer| peer.session == session) {
                let before_live = peer.receipts.local_only().clone();
                peer.outbound = Some(Outbound::new(live, before_live, self.now));
            }
        }
        Ok(())
    }

    /// Reconciles with each peer whose status has arrived since the last call.
    pub(super) fn reconcile_peers(&mut self) -> Result<()> {
        let mut first_error = None;
        for name in self.list_reachable_peers() {
            let peer = self.peers.get_mut(&name);
            if peer.is_some_and(|peer| std::mem::take(&mut peer.is_reconcile_due)) {
                // A failure with one peer must not starve the others.
                if let Err(error) = self.reconcile_peer(&name) {
                    first_error.get_or_insert(error);
                }
            }
        }
        first_error.map_or(Ok(()), Err)
    }

    fn reconcile_peer(&mut self, name: &str) -> Result<()> {
        if let Some(peer) = self.peers.get_mut(name).filter(|peer| self.now >= peer.retry_at) {
            peer.rejected = Receipts::default();
        }
        let Some(peer) = self.peers.get(name) else { return Ok(()) };
        let Some(outbound) = peer.outbound.as_ref().filter(|stream| !stream.is_catching_up())
        else {
            return Ok(());
        };
        if self.now < peer.next_reconcile_at {
            return Ok(());
        }
        let interval_count = u32::try_from(peer.receipts.local_only().iter().count());
        let delay = DELAY_PER_INTERVAL * interval_count.unwrap_or(u32::MAX);
        let lacking = peer.receipts.local_only().without(&peer.rejected);
        let not_before_live = lacking.without(&outbound.before_live);
        let live =
            not_before_live.iter().filter(|(origin, _)| get_origin_node(origin) == self.node_name);
        let requested: Receipts = lacking
            .without(&live.collect())
            .iter()
            .filter(|(origin, keys)| self.is_supplier(peer, origin, *keys.start()))
            .collect();

        let Some(Peer {
            outbound: Some(outbound),
            is_lagging,
            rejected,
            retry_at,
            next_reconcile_at,
            ..
        }) = self.peers.get_mut(name)
        else {
            return Ok(());
        };
        if delay >= self.config.status_interval {
            *next_reconcile_at = self.now + delay;
        }
        if requested.is_empty() {
            *is_lagging &= !rejected.is_empty();
            return Ok(());
        }
        match outbound.catch_up(&self.store, self.tracker.held(), &requested) {
            Err(error) if needs_snapshot(&error) => {
                rejected.extend(requested.iter());
                *is_lagging = true;
                *retry_at = self.now + self.config.peer_timeout;
                self.send(
                    name,
                    Message::OfferSnapshot { required_forgets_revision: self.requests.revision() },
                );
                Ok(())
            }
            started => Ok(started?),
        }
    }

    /// Whether this node supplies `log_key` of `origin` to `to`. Members may disagree, but the
    /// first holder by name always selects itself, so at worst a transaction is sent twice.
    fn is_supplier(&self, to: &Peer, origin: &str, log_key: LogKey) -> bool {
        let can_supply = |name: &&str| {
            let is_reachable_from_peer =
                to.status.as_ref().is_some_and(|status| status.reachable.contains(*name));
            let has_transaction = |other: &Peer| {
                other.is_reachable && !other.receipts.local_only().contains(origin, log_key)
            };
            *name == self.node_name
                || is_reachable_from_peer && self.peers.get(*name).is_some_and(has_transaction)
        };
        [get_origin_node(origin)].into_iter().chain(self.membership.names()).find(can_supply)
            == Some(&self.node_name)
    }

    /// Returns when a spare peer's next batch is due. Larger batches cost both ends less. Each
    /// includes the newest write, so a faster peer soon stops being spare.
    pub(super) fn get_batching_deadline(&self, peer: &Peer) -> Option<Duration> {
        if !peer.is_spare {
            return None;
        }
        let outbound = peer.outbound.as_ref()?;
        outbound
            .get_batching_deadline(self.config.spare_peer_delay)
            .filter(|until| *until > self.now)
    }

    pub(super) fn send_batches(&mut self, waker: &Waker) -> Result<()> {
        let needs_all = self.needs_spare_peers();
        for name in self.list_reachable_peers() {
            self.drop_timed_out_stream(&name);
            if !needs_all && self.get_batching_deadline(&self.peers[&name]).is_some() {
                continue;
            }
            while let Some(batch) = self.next_batch(&name, waker) {
                let EncodedBatch { number, is_slow, transactions } = &batch;
                let batch = Batch {
                    number: *number,
                    required_forgets_revision: self.requests.revision(),
                    schema_hash: self.read_schema_hash()?,
                    is_slow: *is_slow,
                    transactions,
                };
                self.send(&name, Message::Batch(batch));
            }
        }
        Ok(())
    }

    fn drop_timed_out_stream(&mut self, name: &str) {
        let Some(peer) = self.peers.get_mut(name) else { return };
        if peer.outbound.as_mut().is_some_and(|outbound| outbound.has_timed_out(self.now)) {
            peer.outbound = None;
            peer.is_lagging = true;
        }
    }

    fn next_batch(&mut self, name: &str, waker: &Waker) -> Option<EncodedBatch> {
        let peer = self.peers.get_mut(name)?;
        let outbound = peer.outbound.as_mut()?;
        self.counter += 1;
        match outbound.next_batch(&self.store, name, self.counter, self.now, waker) {
            Ok(batch) => batch,
            Err(error) => {
                // The next status reopens the stream, and detects whether a snapshot is needed.
                if !needs_snapshot(&error) {
                    tracing::warn!(%error, peer = name, "reading the log for a peer failed");
                }
                peer.outbound = None;
                None
            }
        }
    }

    pub(super) fn handle_ack(&mut self, from: &str, ack: Ack) {
        let Ack { incarnation, number, limits, rejected, reasons, duplicates } = ack;
        if incarnation != self.incarnation {
            return;
        }
        let Some(peer) = self.peers.get_mut(from) else { return };
        let Some(outbound) = &mut peer.outbound else { return };
        let Some(batch) = outbound.acknowledge(number, self.now) else { return };
        let accepted = batch.to_receipts(&rejected);
        peer.receipts.add_remote(self.tracker.held(), &accepted);
        let applied = if duplicates.is_empty() && batch.projected.is_empty() {
            accepted
        } else {
            let mut excluded = [duplicates.as_slice(), &rejected, &batch.projected].concat();
            excluded.sort_unstable();
            batch.to_receipts(&excluded)
        };
        let is_own = |origin: &str| get_origin_node(origin) == self.node_name;
        peer.applied.extend(applied.iter().filter(|(origin, _)| is_own(origin)));
        peer.quorum_limits.raise_to(limits);

        let mut reasons = reasons.into_iter();
        for (identity, keys) in rejected.iter().filter_map(|index| batch.transaction(*index)) {
            if peer.rejected.is_empty() {
                peer.retry_at = self.now + self.config.retry_interval;
            }
            peer.is_lagging = true;
            peer.rejected.insert(&identity.origin, keys.clone());
            outbound.before_live.insert(&identity.origin, keys);
            if let Some(reason) = reasons.next() {
                Stuck::record_rejection(&mut peer.stuck, identity, reason);
            }
        }
        let has_placement = self.quorums.list_claims().any(|claim| !claim.placements.is_empty());
        if has_placement || !batch.projected.is_empty() {
            self.request_confirmation(from);
        }
    }
}
