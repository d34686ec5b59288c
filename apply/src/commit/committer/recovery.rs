//! Making the rows match the durable log: by replay at open, and by rollback after a failed sync.

use std::sync::Arc;

use applyonce_audit::Position;
use applyonce_engine::{BufferWriter, Spill};

use super::Committer;
use crate::commit::admission::Admission;
use crate::commit::backfill::OrphanSweep;
use crate::commit::commit_log::CommitLog;
use crate::commit::duplicate::DuplicateDetector;
use crate::commit::local_sequence::LocalSequence;
use crate::commit::shards::FencedShards;
use crate::commit::source_promises::SourcePromises;
use crate::commit::stager::RecordStager;
use crate::error::{Error, Result};
use crate::hook::UsageCounter;
use crate::model::{OutcomeCounters, Settings, Time};
use crate::record::{LocalNode, check_value_reads};
use crate::storage::{Horizon, LogBounds, Meta, PendingLogEntry, PositionOffset, StoreDirectory};
use crate::table::MergeFunctions;

/// The next recovery step after a failure. Nothing is committed until the state is `Healthy`.
pub enum RecoveryState {
    Healthy,
    /// The engine may or may not hold this oversized commit.
    NeedsEngineWrite(Spill),
    /// Unlogged rows are frozen, and the engine does not hold them yet.
    NeedsCheckpoint,
    /// The state in memory may contradict the rows.
    NeedsReload,
    /// The rows reflect a [`PendingLogEntry`], which the log may lack.
    NeedsLogEntry,
}

/// A failure of the log. Recovery only truncates the log, which also succeeds on a full disk, so
/// the failure counts until a later entry is durable.
pub struct LogFailure {
    pub error: Error,
    /// The end of the durable log at the time.
    pub durable_end: Position,
}

impl Committer {
    /// Opens the log and replays what the engine's checkpoint lacks.
    pub fn open(
        settings: Settings,
        merge_functions: MergeFunctions,
        directory: &StoreDirectory,
        buffer: BufferWriter,
    ) -> Result<Self> {
        let commit_log = CommitLog::open(&settings, directory, buffer)?;
        let now = Time(settings.clock.now_micros());
        let values = Arc::clone(&directory.locked.values);
        let node = Arc::new(LocalNode { name: Arc::clone(&settings.node), values });
        let mut committer = Self {
            stager: RecordStager::new(
                &settings,
                node,
                UsageCounter::new(Arc::clone(&directory.driver)),
                merge_functions,
                commit_log.progress().highest_version,
                now,
            ),
            commit_log,
            orphans: OrphanSweep::default(),
            duplicates: DuplicateDetector::default(),
            admission: Admission::new(settings.versions, now),
            shards: FencedShards::default(),
            local: LocalSequence::default(),
            sources: SourcePromises::default(),
            counters: OutcomeCounters::default(),
            position_offset: PositionOffset::default(),
            scratch: directory.scratch(),
            recovery: RecoveryState::NeedsReload,
            log_failure: None,
            read_only: directory.locked.check_writable().err(),
            settings,
        };
        committer.stager.load_tables(committer.commit_log.rows())?;
        committer.commit_log.replay(|commit_log, transaction, arithmetic| {
            committer.stager.replay(commit_log, transaction, arithmetic)
        })?;
        let first_position = LogBounds::load(committer.rows())?.first;
        committer.log_writer().prune(first_position);
        if !directory.locked.is_read_only() {
            committer.scratch.erase()?;
        }
        committer.finish_recovery()?;
        committer.end_frame()?.wait()?;
        Ok(committer)
    }

    /// Reads the clock and recovers from any failure. Whoever takes the commit lock in order to
    /// write calls this first.
    pub fn begin(&mut self) -> Result<()> {
        let now = Time(self.settings.clock.now_micros());
        // Only a failed read of a large value from now on can affect a commit.
        let _ = check_value_reads();
        self.admission.set_now(now);
        self.stager.set_now(now);
        self.stager.hooks_mut().expiry_version = self.admission.get_expiry_version();
        self.recover().inspect_err(|error| self.set_log_failure(error.clone()))
    }

    fn recover(&mut self) -> Result<()> {
        if self.log_writer().has_failed() {
            // These two states are entered with the log synced, and allow no append.
            debug_assert!(!matches!(
                self.recovery,
                RecoveryState::NeedsEngineWrite(_) | RecoveryState::NeedsCheckpoint
            ));
            self.save_sync_failure();
            self.commit_log.roll_back_to_durable();
            self.reload()?;
            self.log_writer().recover()?;
            tracing::info!("the log has recovered and accepts writes again");
        }
        self.finish_recovery()
    }

    /// Takes the remaining steps to [`RecoveryState::Healthy`]. A step that fails stays pending.
    pub(super) fn finish_recovery(&mut self) -> Result<()> {
        loop {
            match &self.recovery {
                RecoveryState::Healthy => return Ok(()),
                RecoveryState::NeedsEngineWrite(spill) => {
                    self.commit_log.write_spill(spill)?;
                    self.recovery = RecoveryState::NeedsReload;
                    self.erase_scratch();
                }
                RecoveryState::NeedsCheckpoint => {
                    self.rows().wait_for_checkpoint()?;
                    self.recovery = RecoveryState::Healthy;
                }
                RecoveryState::NeedsReload => self.reload()?,
                RecoveryState::NeedsLogEntry => {
                    self.commit_log.append_pending_entry()?;
                    self.recovery = RecoveryState::Healthy;
                }
            }
        }
    }

    /// Fails if an earlier commit, since the commit lock was taken, has left recovery pending.
    pub(super) fn check_not_poisoned(&self) -> Result<()> {
        if matches!(self.recovery, RecoveryState::Healthy) {
            return Ok(());
        }
        let cause = "an earlier commit of the batch failed, and the store has yet to recover";
        Err(std::io::Error::other(cause).into())
    }

    /// Replaces everything in memory that the rows could contradict.
    pub(super) fn reload(&mut self) -> Result<()> {
        self.recovery = RecoveryState::NeedsReload;
        self.commit_log.reload(&self.settings.node)?;
        let rows = self.commit_log.rows();
        self.position_offset = PositionOffset::load(rows)?;
        self.admission.set_horizon(Horizon::load(rows)?);
        self.shards.reload(rows)?;
        self.stager.hooks_mut().reload(rows)?;
        self.orphans.restart();
        self.stager.load_tables(rows)?;
        self.stager.reset_filter(self.commit_log.progress().highest_version);
        self.duplicates = DuplicateDetector::default();
        // A caller may have been given an identity that is now lost; it must not be used again.
        self.local.drop_origin();
        self.sources.withdraw_promises();
        self.recovery = match PendingLogEntry::load(rows)? {
            PendingLogEntry(Some(_)) => RecoveryState::NeedsLogEntry,
            PendingLogEntry(None) => RecoveryState::Healthy,
        };
        Ok(())
    }

    /// Why the last write to the log failed, unless a later one has succeeded. It does no I/O.
    pub fn get_log_failure(&mut self) -> Option<Error> {
        if self.log_writer().has_failed() {
            self.save_sync_failure();
        }
        let durable_end = self.log().positions().end;
        self.log_failure.take_if(|failure| failure.durable_end < durable_end);
        self.log_failure.as_ref().map(|failure| failure.error.clone())
    }

    /// Records the log's failure. A failed log has nothing queued, so the ticket does not block.
    fn save_sync_failure(&mut self) {
        let error = match (self.log().ticket().wait(), &self.log_failure) {
            (Err(cause), _) => cause.into(),
            (Ok(()), Some(earlier)) => earlier.error.clone(),
            (Ok(()), None) => std::io::Error::other("the log could not start a new segment").into(),
        };
        self.set_log_failure(error);
    }

    fn set_log_failure(&mut self, error: Error) {
        let durable_end = self.log().positions().end;
        self.log_failure = Some(LogFailure { error, durable_end });
    }
}
