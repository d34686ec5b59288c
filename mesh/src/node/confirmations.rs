//! Confirming that a peer holds a write. Its receipts do not prove that for a randomized log key,
//! because they may be for another branch of the origin. It must have applied the write from a
//! batch, or find it in its log. A resident must also confirm the body, because it may have
//! received only a projection.

use std::collections::BTreeSet;

use applyonce::Op;
use applyonce::integration::{codec, is_randomized};

use super::Node;
use crate::bodies::PAGE_BYTES;
use crate::hash::hash_key;
use crate::message::{AwaitedWrite, Confirmation, Message};
use crate::peer::Peer;
use crate::{QuorumClaim, Result};

impl Node {
    /// Whether `peer` durably holds the transaction of `claim`.
    pub(super) fn is_confirmed_by(&self, peer: &Peer, claim: &QuorumClaim) -> bool {
        let identity = &claim.identity;
        if !is_randomized(&identity.origin, identity.log_key) {
            return peer.receipts.contains(self.tracker.held(), identity);
        }
        // A retried write may be of another branch than the batches in `applied`.
        let is_applied =
            !claim.is_retry() && peer.applied.contains(&identity.origin, identity.log_key);
        is_applied || peer.confirmed.contains(identity)
    }

    /// Asks the peer `name` about the awaited writes that it has a receipt for, but has not
    /// confirmed: an acknowledgement was lost, or another member has relayed them.
    pub(super) fn request_confirmation(&mut self, name: &str) {
        let Some(peer) = self.peers.get(name) else { return };
        let mut writes = Vec::new();
        let mut byte_count = 0;
        for claim in self.quorums.list_claims() {
            if !peer.receipts.contains(self.tracker.held(), &claim.identity) {
                continue;
            }
            let mut records = Vec::new();
            for (residents, placement) in &claim.placements {
                if residents.iter().any(|resident| resident == name) {
                    let listed = placement.records.iter().cloned();
                    records.extend(listed.map(|(table, key)| (table, key.into())));
                }
            }
            let has_bodies = records.is_empty() || peer.confirmed_bodies.contains(&claim.identity);
            if has_bodies && self.is_confirmed_by(peer, claim) {
                continue;
            }
            let placed = claim.placements.values().flat_map(|placement| &placement.records);
            let placed_key_hashes = placed.map(|(table, key)| hash_key(table, key)).collect();
            let write =
                AwaitedWrite { identity: claim.identity.clone(), records, placed_key_hashes };
            byte_count += codec::encode(&write).len();
            writes.push(write);
            if byte_count >= PAGE_BYTES {
                break;
            }
        }
        if !writes.is_empty() {
            self.send(name, Message::RequestConfirmation(writes));
        }
    }

    pub(super) fn handle_confirmation_request(
        &mut self,
        from: &str,
        writes: Vec<AwaitedWrite>,
    ) -> Result<()> {
        let Some(incarnation) = self.peers.get(from).and_then(|peer| peer.incarnation) else {
            return Ok(());
        };
        self.refresh_receipts()?;
        let view = self.store.view();
        let mut logged = Vec::new();
        let mut with_bodies = Vec::new();
        let options = view.table_options()?;
        // An evicted body was held, and a cache may lose it.
        let lacks_body = |table: &str, key: &[u8]| -> Result<bool> {
            let is_cache = options.get(table).is_some_and(|table| table.is_cache());
            Ok(!is_cache && view.get(table, key)?.lacks_body())
        };
        for AwaitedWrite { identity, records, placed_key_hashes } in writes {
            if !self.tracker.held().contains(&identity.origin, identity.log_key) {
                continue;
            }
            let Some(transaction) = self.store.read_logged(&identity)? else { continue };
            // The record may have been relocated between the write and its batch.
            let mut is_complete = true;
            for write in transaction.writes().filter(|write| write.is_projected) {
                is_complete &= placed_key_hashes.contains(&hash_key(write.table, write.key))
                    || matches!(write.op, Op::Publish(_))
                    || !lacks_body(write.table, write.key)?;
            }
            if !is_complete {
                continue;
            }
            let mut has_bodies = !self.installs.is_replacing();
            for (table, key) in &records {
                has_bodies &= !lacks_body(table, key)?;
            }
            with_bodies.extend(has_bodies.then(|| identity.clone()));
            logged.push(identity);
        }
        let limits = self.get_quorum_limits();
        let confirmation = Confirmation { incarnation, limits, logged, with_bodies };
        self.send(from, Message::Confirmation(confirmation));
        Ok(())
    }

    pub(super) fn handle_confirmation(&mut self, from: &str, confirmation: Confirmation) {
        if confirmation.incarnation != self.incarnation {
            return;
        }
        let Some(peer) = self.peers.get_mut(from) else { return };
        peer.quorum_limits.raise_to(confirmation.limits);
        peer.confirmed.extend(confirmation.logged);
        peer.confirmed_bodies.extend(confirmation.with_bodies);
        let awaited: BTreeSet<_> =
            self.quorums.list_claims().map(|claim| &claim.identity).collect();
        peer.confirmed.retain(|identity| awaited.contains(identity));
        peer.confirmed_bodies.retain(|identity| awaited.contains(identity));
    }
}
