//! Changes that reach the engine before the log, or without it: oversized truncates, imports and
//! installs.

use applyonce_audit::{Header, Position, Receipts, TransactionRef, log};
use applyonce_engine::{Engine, Spill};

use super::Committer;
use super::recovery::RecoveryState;
use crate::error::{Error, Result};
use crate::hook::Cause;
use crate::storage::{MetadataRow, ReplicatedVersions};

impl Committer {
    /// Completes an oversized commit, given the result of `CommitLog::spill`.
    ///
    /// Its commit point is the engine's write, and not the log's sync.
    pub(super) fn commit_spilled(
        &mut self,
        spilled: Result<(Spill, Position)>,
        header: &Header,
    ) -> Result<Position> {
        let (spill, position) = match spilled {
            Ok(spilled) => spilled,
            Err(error) => {
                self.erase_scratch();
                self.reload()?;
                return Err(error);
            }
        };
        self.recovery = RecoveryState::NeedsEngineWrite(spill);
        let local = self.local.clone();
        if let Err(error) = self.finish_recovery() {
            let cause = log::Error::from(std::io::Error::other(error));
            return Err(Error::outcome_unknown(Some(header.identity()), cause));
        }
        // Nothing has been lost, so local writes need no new origin.
        self.local = local;
        Ok(position)
    }

    pub(super) fn erase_scratch(&self) {
        if let Err(error) = self.scratch.erase() {
            tracing::warn!(%error, "could not erase a truncate's scratch engine; the next purge or open will");
        }
    }

    /// Merges `transactions` with hooks but without receipts or log entries, records `receipts`
    /// and sets `rows`: all or nothing. It returns once the engine holds them.
    pub fn import<'a>(
        &mut self,
        transactions: impl Iterator<Item = &'a [u8]>,
        receipts: &Receipts,
        rows: &[MetadataRow],
    ) -> Result<()> {
        self.end_frame()?.wait()?;
        let staged = self.commit_log.freeze_unlogged(|commit_log| {
            let replicated_versions = commit_log.progress().replicated_versions;
            for encoded in transactions {
                let transaction = TransactionRef::decode(encoded)?;
                let cause = Cause::Replicated;
                self.admission.admit(&transaction, cause, &mut self.counters)?;
                self.stager.stage_unchecked(commit_log, &transaction, Some(cause))?;
                self.shards.flag_foreign_writes(commit_log.journal(), &transaction, cause)?;
                commit_log.journal().discard_entry();
            }
            commit_log.journal().set_all(rows)?;
            commit_log.add_receipts(receipts)?;
            // Imported versions are those of a feed only if the import has that feed's receipts.
            if replicated_versions == ReplicatedVersions::Absent {
                commit_log.stage_progress()?;
                let (journal, progress) = commit_log.journal_and_progress();
                let node = &self.settings.node;
                progress.replicated_versions = if receipts.is_empty() {
                    ReplicatedVersions::Absent
                } else {
                    ReplicatedVersions::derive(&journal.buffer, node, progress.highest_version)?
                };
            }
            Ok(())
        });
        self.stager.separator.finish_commit(staged.is_ok());
        if let Err(error) = staged {
            self.reload()?;
            return Err(error);
        }
        // No later entry may be logged until these rows are durable, as it could depend on them.
        self.recovery = RecoveryState::NeedsCheckpoint;
        self.finish_recovery()
    }

    /// Switches to `engine`, once `commit` has durably named it in the manifest. The log is valid
    /// from `first_position`.
    pub fn switch_engine(
        &mut self,
        engine: Box<dyn Engine>,
        first_position: Position,
        commit: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.commit_log.switch_engine(engine, first_position, commit)?;
        self.reload()
    }

    /// Removes what an oversized commit may have left, which can hold forgotten payloads.
    pub fn purge_scratch(&self) -> Result<()> {
        self.scratch.erase()
    }
}
