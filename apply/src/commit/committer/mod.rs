//! The commit path, from an encoded transaction to its log entry.

mod bodies;
mod capture;
mod eviction;
mod large_values;
mod recovery;
mod state;
mod tables;
mod unlogged;

pub use bodies::drop_body;

use applyonce_audit::log::Ticket;
use applyonce_audit::{Header, Position, TransactionRef};
use recovery::{LogFailure, RecoveryState};

use super::admission::Admission;
use super::backfill::OrphanSweep;
use super::chain::{drop_repeats, with_no_ops};
use super::commit_log::{CommitLog, catch_panic};
use super::duplicate::{DuplicateDetector, is_already_applied};
use super::local_sequence::LocalSequence;
use super::shards::FencedShards;
use super::source_promises::SourcePromises;
use super::stager::RecordStager;
use super::target::{Target, is_oversized};
use super::tombstone::{redact_transaction, reject_late_writes};
use super::trailer::encode_outcomes;
use crate::error::{Error, Result};
use crate::hook::{Cause, HookRunner};
use crate::index::Entry;
use crate::model::{Commit, Outcome, OutcomeCounters, Settings, WriteOutcomes};
use crate::storage::{Journal, MetadataRow, PositionOffset, ScratchEngine};

/// The state behind a store's commit lock.
pub struct Committer {
    settings: Settings,
    commit_log: CommitLog,
    stager: RecordStager,
    orphans: OrphanSweep,
    duplicates: DuplicateDetector,
    admission: Admission,
    shards: FencedShards,
    local: LocalSequence,
    sources: SourcePromises,
    counters: OutcomeCounters,
    position_offset: PositionOffset,
    scratch: ScratchEngine,
    recovery: RecoveryState,
    /// The last failure of the log, until a later write has succeeded.
    log_failure: Option<LogFailure>,
    /// Why this program may not change the store's files, if it may not.
    read_only: Option<Error>,
}

impl Committer {
    /// Commits one encoded transaction, together with the host's `metadata` rows. A failure changes
    /// nothing, unless it is [`Error::OutcomeUnknown`].
    pub fn commit(
        &mut self,
        encoded: &[u8],
        cause: Cause,
        metadata: &[MetadataRow],
    ) -> Result<Outcome> {
        let result = catch_panic(|| self.check_and_commit(encoded, cause, metadata));
        let may_be_durable =
            matches!(result, Ok(Outcome::Applied(_)) | Err(Error::OutcomeUnknown { .. }));
        self.stager.separator.finish_commit(may_be_durable);
        // One batch can be larger than a budget.
        if self.stager.hooks().usage.needs_checkpoint() {
            self.enforce_budgets();
        }
        result
    }

    fn check_and_commit(
        &mut self,
        encoded: &[u8],
        cause: Cause,
        metadata: &[MetadataRow],
    ) -> Result<Outcome> {
        self.check_not_poisoned()?;
        // Bytes that the log holds have passed every check once, so they are not even decoded.
        if let Some((origin, log_key)) = Header::peek_identity(encoded)
            && self.commit_log.contains(origin, log_key, encoded)?
        {
            return Ok(self.count_duplicate(origin));
        }
        // Declared first, since `transaction` may come to borrow from it.
        let mut separated = None;
        let mut transaction = self.validate(encoded)?;
        let no_ops = drop_repeats(&mut transaction);
        if self.duplicates.has_receipt(&mut self.commit_log, &transaction)? {
            self.upgrade_projections(&transaction)?;
            return Ok(self.count_duplicate(transaction.header.origin));
        }
        let mut targets = self.stager.read_targets(&self.commit_log, &transaction)?;
        if is_already_applied(&transaction, &targets)? {
            return Ok(self.count_duplicate(transaction.header.origin));
        }
        self.admission.admit(&transaction, cause, &mut self.counters)?;

        let mut outcomes = reject_late_writes(&transaction, &mut targets)?;
        if self.stager.separator.may_contain_large_value(encoded.len()) {
            separated = self.separate_values(&transaction, &targets)?;
        }
        if let Some(separated) = &separated {
            transaction = TransactionRef::decode(separated)?;
        }
        let encoded = separated.as_deref().unwrap_or(encoded);
        // The log gets the original bytes, unless a payload was erased or a no-op dropped.
        let mut rewritten = redact_transaction(&transaction, &targets);
        if rewritten.is_none() && !no_ops.is_empty() {
            rewritten = Some(transaction.encode());
        }
        let logged = rewritten.as_deref().unwrap_or(encoded);
        let position =
            self.stage_and_log(&transaction, logged, &targets, &mut outcomes, cause, metadata)?;

        let writes = with_no_ops(outcomes, &no_ops);
        self.counters.count_applied(&writes);
        Ok(Outcome::Applied(Commit { position: self.position_offset.to_public(position), writes }))
    }

    /// Stages the records, hook rows, metadata and receipt, and logs `logged`: all or nothing.
    fn stage_and_log(
        &mut self,
        transaction: &TransactionRef,
        logged: &[u8],
        targets: &[Target],
        outcomes: &mut WriteOutcomes,
        cause: Cause,
        metadata: &[MetadataRow],
    ) -> Result<Position> {
        let mut stage_all = |commit_log: &mut CommitLog| {
            if self.stager.separator.has_new_values() {
                commit_log.stage_value_owners(&mut self.stager.separator, logged)?;
            }
            self.stager.stage_targets(commit_log, transaction, targets, outcomes, Some(cause))?;
            self.shards.flag_foreign_writes(commit_log.journal(), transaction, cause)?;
            commit_log.journal().set_all(metadata)?;
            let trailer = encode_outcomes(outcomes, self.stager.residencies());
            commit_log.check_capacity(logged.len() + trailer.len())?;
            commit_log.record_receipt(&transaction.header)?;
            Ok(trailer)
        };
        self.commit_log.flush_if_full()?;
        if is_oversized(self.commit_log.rows(), targets, self.settings.buffer_bytes)? {
            let _span = tracing::info_span!("truncate").entered();
            // A failed spill reloads the receipts from the rows, which must then be up to date.
            self.commit_log.freeze()?;
            self.commit_log.rows().wait_for_checkpoint()?;
            let spilled = self.commit_log.spill(&self.scratch, logged, stage_all);
            return self.commit_spilled(spilled, &transaction.header);
        }
        self.commit_log.atomically(|commit_log| {
            let trailer = stage_all(commit_log)?;
            Ok(commit_log.writer_mut().append_transaction(logged, &trailer))
        })
    }

    fn count_duplicate(&mut self, origin: &str) -> Outcome {
        self.counters.count_duplicate(origin);
        Outcome::Duplicate
    }

    /// The outcome for an identity that has a receipt, when its writes are not available to
    /// compare.
    pub fn report_duplicate(&mut self, header: &Header) -> Result<Outcome> {
        self.duplicates.check_not_ruled_out(&mut self.commit_log, header)?;
        Ok(self.count_duplicate(header.origin))
    }

    /// Stages writes for a draft to read. A truncate stages only its table's tombstone.
    pub fn preview(&mut self, transaction: &TransactionRef) -> Result<()> {
        self.commit_log.atomically(|commit_log| self.stager.preview(commit_log, transaction))
    }

    /// Stages an index entry for a draft to read. It is rolled back with the previews.
    pub fn preview_index_entry(&mut self, entry: &Entry) -> Result<()> {
        Ok(self.commit_log.journal().buffer.set(&entry.key, Some(&entry.encode_value()))?)
    }

    /// Commits what `change` sets through the journal, with no transaction.
    pub fn commit_rows<T>(&mut self, change: impl FnOnce(&mut Journal) -> Result<T>) -> Result<T> {
        self.commit_log.commit_rows(change)
    }

    /// As [`commit_rows`](Self::commit_rows), for a `change` that runs hooks.
    pub fn commit_with_hooks<T>(
        &mut self,
        change: impl FnOnce(&mut HookRunner, &mut Journal) -> Result<T>,
    ) -> Result<T> {
        self.commit_log.commit_rows(|journal| change(self.stager.hooks_mut(), journal))
    }

    /// Submits the commits so far to the log. They become visible when the ticket is durable.
    pub fn end_frame(&mut self) -> Result<Ticket> {
        self.counters.report();
        self.commit_log.end_frame()
    }

    /// As [`end_frame`](Self::end_frame), for commits whose results are about to be returned. On
    /// failure they stay in the frame for a later call to submit, so it returns a failed ticket,
    /// which callers report as an unknown outcome.
    pub fn submit_frame(&mut self) -> Ticket {
        self.end_frame().unwrap_or_else(|error| {
            self.commit_log.log().failed_ticket(std::io::Error::other(error).into())
        })
    }

    /// Syncs the log and starts a checkpoint of everything committed.
    pub fn freeze(&mut self) -> Result<()> {
        self.commit_log.freeze()
    }
}
