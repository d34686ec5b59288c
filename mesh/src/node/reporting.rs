//! The node's state, for an operator and for `metrics`.

use std::time::Duration;

use super::Node;
use crate::{MeshStatus, PeerStatus, Result};

const LISTED_FORGETS: usize = 100;

impl Node {
    /// Returns the state of the mesh as this member sees it.
    ///
    /// # Errors
    /// If the store's horizon cannot be read.
    pub fn status(&self, now: Duration) -> Result<MeshStatus> {
        let mut pending: Vec<_> = self.requests.list_pending().collect();
        pending.sort_by_key(|request| request.requested_at);
        Ok(MeshStatus {
            node: self.node_name.clone(),
            is_ready: self.availability.is_ready,
            is_removed: self.availability.is_removed,
            is_joining: self.availability.is_joining,
            clock_skew_ms: self.availability.clock_skew_ms,
            peers: self.list_peer_statuses(now),
            horizon: self.get_horizon_status()?,
            pending_forgets: pending
                .iter()
                .take(LISTED_FORGETS)
                .map(|request| request.create_report(&self.membership))
                .collect(),
            divergence: self.requests.pending_key_count(),
            transfers: self.bodies.transfers.counts,
            discarded_count: self.installs.discarded_count,
            installing_from: self.installs.get_source().map(Into::into),
            job_failure: self.jobs.failure.clone(),
        })
    }

    fn list_peer_statuses(&self, now: Duration) -> Vec<PeerStatus> {
        let status = |member: crate::Member| {
            let peer = self.peers.get(&member.name)?;
            let [lacks, has_more] = peer.receipts.get_key_counts();
            Some(PeerStatus {
                is_reachable: peer.is_reachable,
                answered_ms_ago: peer
                    .responded_at
                    .map(|at| now.saturating_sub(at).as_millis() as u64),
                is_lagging: peer.is_lagging || !peer.is_reachable,
                lacks: peer.has_baseline.then_some(lacks),
                has_more: peer.has_baseline.then_some(has_more),
                stuck_there: peer.stuck.clone(),
                stuck_here: self.inbound.stuck.get(&member.name).cloned().unwrap_or_default(),
                transfers: peer.status.as_ref().map(|status| status.transfers).unwrap_or_default(),
                digest: peer.digest,
                divergent_keys: peer.divergent_keys.clone(),
                is_joining: peer.status.is_some() && !peer.is_joined(),
                clock_offset_ms: peer.clock.map(|clock| clock.get_offset_ms(now, self.store.now())),
                incompatible_protocol: peer.incompatible_protocol,
                table_mismatch: peer.table_mismatch.clone(),
                name: member.name,
                address: member.address,
            })
        };
        self.membership.members().filter_map(status).collect()
    }

    pub(super) fn report_gauges(&self) {
        metrics::gauge!("applyonce_mesh_forget_divergence")
            .set(self.requests.pending_key_count() as f64);
        for peer in self.list_peer_statuses(self.now) {
            let gauges = [
                ("applyonce_mesh_peer_reachable", u64::from(peer.is_reachable)),
                ("applyonce_mesh_peer_lacks", peer.lacks.unwrap_or(0)),
                (
                    "applyonce_mesh_peer_stuck",
                    (peer.stuck_there.len() + peer.stuck_here.len()) as u64,
                ),
                (
                    "applyonce_mesh_peer_diverged",
                    u64::from(peer.digest.is_some_and(|check| !check.is_equal)),
                ),
            ];
            for (name, value) in gauges {
                metrics::gauge!(name, "peer" => peer.name.clone()).set(value as f64);
            }
        }
    }
}
