//! Applying a peer's batches, and acknowledging them once they are durable.

use std::collections::{BTreeMap, VecDeque};
use std::task::{Poll, Waker};

use applyonce::integration::{codec, is_randomized};
use applyonce::{Conflict, Header, InstallMode, Outcome, Receipts, Unsynced};

use super::{Node, log_failure};
use crate::batch::{BatchContents, InboundBatch};
use crate::job::Task;
use crate::message::{Ack, Batch, Message};
use crate::report::Rejection;
use crate::{Error, Result, Stuck};

type Outcomes = Vec<applyonce::Result<Outcome>>;

#[derive(Default)]
pub struct Inbound {
    syncing: VecDeque<(InboundBatch, Unsynced<Outcomes>)>,
    /// The transactions that this node rejects, by sender.
    pub stuck: BTreeMap<String, Vec<Stuck>>,
}

impl Inbound {
    pub fn remove_resolved(&mut self, held: &Receipts) {
        for list in self.stuck.values_mut() {
            list.retain(|stuck| {
                stuck.is_conflict || !held.contains(&stuck.identity.origin, stuck.identity.log_key)
            });
        }
    }
}

fn split_transactions(mut encoded: &[u8]) -> Result<Vec<&[u8]>> {
    let mut transactions = Vec::new();
    while !encoded.is_empty() {
        transactions.push(codec::take(&mut encoded).ok_or(Error::MalformedMessage)?);
    }
    Ok(transactions)
}

impl Node {
    /// Whether a batch is committed and awaits its sync.
    #[cfg(feature = "net")]
    pub(crate) fn has_unsynced_batches(&self) -> bool {
        !self.inbound.syncing.is_empty()
    }

    pub(super) fn handle_batch(&mut self, from: &str, batch: Batch) -> Result<()> {
        // The sender resends a batch that is not acknowledged.
        if !self.may_accept_data() || batch.schema_hash != self.read_schema_hash()? {
            return Ok(());
        }
        let Some(peer) = self.peers.get_mut(from) else { return Ok(()) };
        let Some(incarnation) = peer.incarnation else { return Ok(()) };
        if !peer.has_merged_forgets(batch.required_forgets_revision) {
            return Ok(());
        }
        let mut transactions = split_transactions(batch.transactions)?;
        let mut contents = BatchContents::default();
        for mut transaction in transactions.iter().copied() {
            contents.push(Header::take(&mut transaction).ok());
        }
        // Otherwise this node would send these transactions back until the peer's next status.
        peer.receipts.add_remote(self.tracker.held(), &contents.to_receipts(&[]));

        let mut skipped = BTreeMap::new();
        for (index, transaction) in (0..).zip(&mut transactions) {
            if let Err(error) = self.raise_tombstones_above_transaction(from, transaction) {
                skipped.insert(index, error);
                // The store rejects empty bytes, which keeps the indexes of the outcomes aligned.
                *transaction = &[];
            }
        }
        let inbound = InboundBatch {
            from: from.into(),
            incarnation,
            number: batch.number,
            contents,
            skipped,
        };
        if batch.is_slow {
            self.store_access.is_applying = true;
            self.schedule_statuses();
            self.jobs.push(Task::Apply(inbound, transactions.into_iter().map(Vec::from).collect()));
        } else {
            let outcomes = self.store.submit_admitted_batch(&transactions);
            self.inbound.syncing.push_back((inbound, outcomes));
        }
        Ok(())
    }

    pub(super) fn handle_apply_result(
        &mut self,
        batch: InboundBatch,
        transactions: &[Vec<u8>],
        outcomes: Outcomes,
    ) {
        self.store_access.is_applying = false;
        self.store_access.has_work = true;
        // The host may have begun a forget while the job was waiting to commit.
        for transaction in transactions {
            log_failure(
                "covering applied writes",
                self.raise_tombstones_above_transaction(&batch.from, transaction),
            );
        }
        self.acknowledge_batch(batch, outcomes);
    }

    pub(super) fn acknowledge_batches(&mut self, waker: &Waker) {
        while let Some((_, pending)) = self.inbound.syncing.front_mut()
            && let Poll::Ready(outcomes) = pending.poll_result(waker)
            && let Some((batch, _)) = self.inbound.syncing.pop_front()
        {
            self.acknowledge_batch(batch, outcomes);
        }
    }

    fn acknowledge_batch(&mut self, mut batch: InboundBatch, outcomes: Outcomes) {
        let mut rejected = Vec::new();
        let mut reasons = Vec::new();
        let mut duplicates = Vec::new();
        for (index, outcome) in (0..).zip(outcomes) {
            let error = match outcome {
                Ok(Outcome::Duplicate) => {
                    duplicates.push(index);
                    continue;
                }
                Ok(_) => continue,
                Err(error) => error,
            };
            let is_rolled_back = self.handle_rollback(&batch, index, &error);
            rejected.push(index);
            if reasons.len() < Stuck::MAX_LISTED {
                let error = batch.skipped.remove(&index).unwrap_or(error.into());
                let mut rejection = Rejection::from(error);
                rejection.is_conflict &= !is_rolled_back;
                reasons.push(rejection);
            }
        }
        if !rejected.is_empty() {
            metrics::counter!("applyonce_mesh_refused_total").increment(rejected.len() as u64);
            let stuck = self.inbound.stuck.entry(batch.from.clone()).or_default();
            for (&index, reason) in rejected.iter().zip(&reasons) {
                if let Some((identity, _)) = batch.contents.transaction(index) {
                    Stuck::record_rejection(stuck, identity, reason.clone());
                }
            }
        }
        let ack = Ack {
            incarnation: batch.incarnation,
            number: batch.number,
            limits: self.get_quorum_limits(),
            rejected,
            reasons,
            duplicates,
        };
        self.send(&batch.from, Message::Ack(ack));
    }

    /// Returns whether `error` shows that the machine of the transaction at `index` was rolled back.
    /// No log can then supply its receipts, so this requests the sender's snapshot.
    fn handle_rollback(
        &mut self,
        batch: &InboundBatch,
        index: u32,
        error: &applyonce::Error,
    ) -> bool {
        let Some((identity, log_keys)) = batch.contents.transaction(index) else { return false };
        let is_unacceptable = match error {
            applyonce::Error::IdentityConflict { conflict, .. } => {
                *conflict != Conflict::OtherWrites
            }
            applyonce::Error::BelowHorizon { .. } => true,
            _ => false,
        };
        let is_rolled_back = is_unacceptable && is_randomized(&identity.origin, identity.log_key);
        if is_rolled_back && !self.tracker.held().covers(&identity.origin, &log_keys) {
            self.request_install(&batch.from, InstallMode::Merge, None);
        }
        is_rolled_back
    }
}
