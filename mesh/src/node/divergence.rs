//! Scheduling of [comparisons](crate::comparison). Of two members, the one with the lower name
//! starts them.

use std::collections::BTreeSet;
use std::time::Duration;

use applyonce::Time;

use super::Node;
use crate::comparison::{Comparison, ComparisonReport, Progress, Step};
use crate::hash::hash_key;
use crate::job::{ComparisonId, Task};
use crate::peer::Peer;
use crate::state::JoinStage;
use crate::{DigestCheck, DivergentKey, Result, Stuck};

/// How long a comparison keeps its view while it waits for transactions that this node lacks.
const RECEIPTS_TIMEOUT: Duration = Duration::from_secs(30);

impl Node {
    /// Starts a comparison if one is due. Each reads every record, so they run one at a time.
    pub(super) fn start_comparison(&mut self) -> Result<()> {
        let is_running = |peer: &Peer| peer.comparison.as_ref().is_some_and(Comparison::is_running);
        if self.config.digest_interval.is_none()
            || self.state.stage != JoinStage::Joined
            || self.installs.get_source().is_some()
            || self.peers.iter().any(|(name, peer)| *name > self.node_name && is_running(peer))
        {
            return Ok(());
        }
        let view = self.store.view();
        if view.list_transfer_keys(0)?.is_none() {
            return Ok(());
        }
        let has_data = view.highest_version()?.0 > 0;
        let is_due = |(name, peer): &(&String, &mut Peer)| {
            // Comparing empty stores would only delay the first useful comparison.
            let is_empty = !has_data && peer.status.as_ref().is_none_or(|status| !status.has_data);
            **name > self.node_name
                && self.now >= peer.compare_at
                && peer.is_reachable
                && peer.is_joined()
                && peer.has_baseline
                && !is_empty
        };
        let due = self.peers.iter_mut().filter(is_due);
        if let Some((name, peer)) = due.min_by_key(|(_, peer)| peer.compare_at) {
            self.counter += 1;
            peer.compare_at = self.now + self.config.retry_interval;
            peer.comparison = Some(Comparison::start(&self.store, name, self.counter, self.now)?);
        }
        Ok(())
    }

    /// `has_all_receipts` is whether the status of `report` completed the peer's receipts.
    pub(super) fn handle_comparison_report(
        &mut self,
        from: &str,
        report: ComparisonReport,
        has_all_receipts: bool,
    ) -> Result<()> {
        let Some(peer) = self.peers.get_mut(from) else { return Ok(()) };
        let is_new_round = peer.comparison.as_ref().is_none_or(|known| known.round < report.round);
        if is_new_round && from < self.node_name.as_str() {
            peer.comparison = Some(Comparison::start(&self.store, from, report.round, self.now)?);
            peer.is_status_due = true;
        }
        let Some(comparison) = &mut peer.comparison else { return Ok(()) };
        if comparison.round == report.round {
            if has_all_receipts && comparison.awaited.is_none() {
                comparison.awaited = Some(peer.receipts.remote_only().clone());
            }
            peer.is_status_due |= comparison.merge_report(report);
        }
        Ok(())
    }

    pub(super) fn advance_comparisons(&mut self) {
        for (name, peer) in &mut self.peers {
            let Some(comparison) = &mut peer.comparison else { continue };
            let has_timed_out = comparison.is_awaiting_receipts()
                && self.now - comparison.started_at >= RECEIPTS_TIMEOUT;
            if has_timed_out || !peer.is_reachable {
                comparison.mark_failed();
            }
            // An `erased` write can raise a key's marker before the forget's own transaction comes.
            let list_forgets = || {
                self.requests
                    .list_pending()
                    .map(|request| hash_key(&request.table, &request.key))
                    .collect()
            };
            match comparison.advance(self.tracker.position(), list_forgets) {
                Progress::Waiting => {}
                Progress::Scan(scan) => {
                    let session = peer.session;
                    let round = comparison.round;
                    let id = ComparisonId { peer: name.clone(), session, round };
                    self.jobs.push(Task::Compare(id, scan));
                }
                Progress::Finished(keys) => {
                    let delay = if record_differences(name, peer, keys, self.store.now()) {
                        self.config.digest_interval.unwrap_or_default()
                    } else {
                        self.config.status_interval
                    };
                    peer.compare_at = self.now.saturating_add(delay);
                }
            }
        }
    }

    pub(super) fn handle_scan_result(&mut self, id: &ComparisonId, step: Option<Step>) {
        if let Some(peer) = self.peers.get_mut(&id.peer)
            && peer.session == id.session
            && let Some(comparison) = &mut peer.comparison
            && comparison.round == id.round
        {
            comparison.finish_scan(step);
            peer.is_status_due = true;
        }
    }
}

/// Returns whether the result is final. A key counts once it has differed in two successive
/// rounds, as a marker can reach one member ahead of every transaction that accounts for it.
fn record_differences(
    name: &str,
    peer: &mut Peer,
    keys: BTreeSet<DivergentKey>,
    now: Time,
) -> bool {
    let confirmed = keys.intersection(&peer.suspect_keys).take(Stuck::MAX_LISTED);
    let confirmed: Vec<_> = confirmed.cloned().collect();
    let is_equal = keys.is_empty();
    peer.suspect_keys = keys;
    if !is_equal && confirmed.is_empty() {
        return false;
    }
    if !is_equal && peer.digest.is_none_or(|last| last.is_equal) {
        tracing::error!(
            peer = name,
            "a peer has the same transactions but other records; one of the two needs a resync"
        );
    }
    peer.digest = Some(DigestCheck { is_equal, checked_at: now });
    peer.divergent_keys = confirmed;
    true
}
