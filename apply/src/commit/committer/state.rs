//! Accessors for the committer's components, and commits that change its settings.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use applyonce_audit::log::Log;
use applyonce_audit::{Identity, Invalid, Limits, LogKey, Position, Version, log};
use applyonce_engine::BufferWriter;

use super::Committer;
use crate::commit::backfill::Backfiller;
use crate::commit::commit_log::{CommitLog, Savepoint};
use crate::commit::local_sequence::LocalSequence;
use crate::commit::shards::FencedShards;
use crate::commit::source_promises::SourcePromises;
use crate::error::{Error, Result};
use crate::hook::HookRunner;
use crate::model::{Counts, Settings, Time};
use crate::storage::{Horizon, Meta, PositionOffset, Progress, StoredVersionUnit};

impl Committer {
    /// The rows, with every commit so far, synced or not.
    pub fn rows(&self) -> &BufferWriter {
        self.commit_log.rows()
    }

    pub fn progress(&self) -> &Progress {
        self.commit_log.progress()
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The clock, as of when the commit lock was taken.
    pub fn now(&self) -> Time {
        self.admission.now()
    }

    pub fn horizon(&self) -> Horizon {
        self.admission.horizon()
    }

    pub fn share_horizon_version(&self) -> Arc<AtomicU64> {
        self.admission.share_horizon_version()
    }

    /// The version up to which reads in this commit find records expired.
    pub fn get_expiry_version(&self) -> Version {
        self.admission.get_expiry_version()
    }

    pub fn position_offset(&self) -> PositionOffset {
        self.position_offset
    }

    pub fn set_position_offset(&mut self, offset: PositionOffset) {
        self.position_offset = offset;
    }

    pub fn counts(&self) -> Counts {
        self.counters.total
    }

    pub fn log(&self) -> &Log {
        self.commit_log.log()
    }

    /// For lookups, and for rolling, pruning and replacing segments. Only commits append.
    pub fn log_writer(&mut self) -> &mut log::Writer {
        self.commit_log.writer_mut()
    }

    /// The position of the last entry appended, synced or not.
    pub fn last_position(&self) -> Position {
        self.commit_log.last_position()
    }

    pub fn hooks(&mut self) -> &mut HookRunner {
        self.stager.hooks_mut()
    }

    pub fn has_hook(&self, name: &str) -> bool {
        self.stager.hooks().registry.is_active(name)
    }

    pub fn shards(&self) -> &FencedShards {
        &self.shards
    }

    pub fn sources(&self) -> &SourcePromises {
        &self.sources
    }

    pub fn sources_mut(&mut self) -> &mut SourcePromises {
        &mut self.sources
    }

    pub fn local_sequence(&mut self) -> &mut LocalSequence {
        &mut self.local
    }

    /// Fails if the store is read-only, or this program lacks one of its hooks or merge functions.
    pub fn check_writable(&self) -> Result<()> {
        self.check_hooks()?;
        self.tables().check_functions()
    }

    /// As [`check_writable`](Self::check_writable), whatever merge functions are missing.
    pub(super) fn check_hooks(&self) -> Result<()> {
        let missing_hook = self.stager.hooks().registry.get_missing_hook();
        self.read_only.as_ref().or(missing_hook).cloned().map_or(Ok(()), Err)
    }

    /// Rejects a version that is too far ahead of the clock.
    pub fn check_clock(&mut self, version: Version) -> Result<()> {
        self.admission.check_clock("", version, &mut self.counters)
    }

    /// The end of the last receipt interval of `origin` that begins at or below `log_key`.
    pub fn received_up_to(&mut self, origin: &str, log_key: LogKey) -> Result<Option<LogKey>> {
        self.commit_log.received_up_to(origin, log_key)
    }

    /// The identity and the `prev` of the next local transaction.
    pub fn next_local_identity(&mut self) -> Result<(Identity, Option<LogKey>)> {
        let now = self.now();
        self.local.next_identity(&mut self.commit_log, &self.settings, now)
    }

    pub fn savepoint(&self) -> Savepoint {
        self.commit_log.savepoint()
    }

    /// Discards the previews since `savepoint`.
    pub fn roll_back(&mut self, savepoint: Savepoint) {
        self.commit_log.roll_back(savepoint);
    }

    /// Commits each part of `target` that is above the current horizon.
    pub fn raise_horizon(&mut self, target: Horizon) -> Result<()> {
        let current = self.horizon();
        let raised = current.max_by_stage(target);
        if raised == current {
            return Ok(());
        }
        if let Some(version) = target.promised
            && target.promised > current.promised
        {
            // A promise is irrevocable, so one that is too high would block writes for a long time.
            if version.0 >= Limits::HIGHEST_NUMBER {
                return Err(Invalid::TooHigh("version after the horizon").into());
            }
            if version > self.progress().highest_version {
                self.check_clock(version)?;
            }
        }
        self.commit_rows(|journal| journal.save(&raised))?;
        self.admission.set_horizon(raised);
        Ok(())
    }

    /// Runs `change` on the fenced shards, which may commit rows.
    pub fn update_shards<T>(
        &mut self,
        change: impl FnOnce(&mut FencedShards, &mut CommitLog) -> Result<T>,
    ) -> Result<T> {
        change(&mut self.shards, &mut self.commit_log)
    }

    /// Adds and removes hooks and indexes.
    pub fn backfiller(&mut self) -> Backfiller<'_> {
        Backfiller::new(&mut self.commit_log, self.stager.hooks_mut(), &mut self.orphans)
    }

    /// Adopts the stored version unit, or stores the one that the program has configured.
    pub fn resolve_version_unit(&mut self) -> Result<()> {
        let StoredVersionUnit(remembered) = StoredVersionUnit::load(self.rows())?;
        if remembered.is_none()
            && self.settings.versions.is_none()
            && self.progress().highest_version.0 == 0
        {
            self.settings.versions = self.settings.default_versions;
            self.admission.set_unit(self.settings.versions);
        }
        match (remembered, self.settings.versions) {
            (Some(remembered), Some(given)) if remembered != given => Err(Error::Mismatch {
                what: "version unit",
                remembered: remembered.name().into(),
                given: given.name().into(),
            }),
            (None, Some(given)) if self.check_writable().is_ok() => {
                self.commit_rows(|journal| journal.save(&StoredVersionUnit(Some(given))))?;
                Ok(self.end_frame()?.wait()?)
            }
            (remembered, given) => {
                self.settings.versions = remembered.or(given);
                self.admission.set_unit(self.settings.versions);
                Ok(())
            }
        }
    }
}
