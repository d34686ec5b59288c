//! Merging a transaction's writes into its records, staging them, and calling the hooks.

mod large_values;
mod reading;
mod residency;

use std::sync::Arc;

use applyonce_audit::{Limits, Op, Position, Residency, Stamp, TransactionRef, Version, codec};
use applyonce_engine::Rows;
use foldhash::HashSet;

use self::residency::may_involve_residency;
use super::commit_log::CommitLog;
use super::recent_forgets::RecentForgets;
use super::target::Target;
use super::tombstone::reject_late_writes;
use super::version_filter::MaxVersionFilter;
use crate::error::{Error, Result};
use crate::hook::{Cause, Change, HookRunner, UsageCounter};
use crate::merge::{Arithmetic, Merge, Refusal, Rules};
use crate::model::{
    MIN_MICROSECOND_VERSION, Settings, Time, WriteOutcome, WriteOutcomes, is_local_origin,
};
use crate::record::{HookTime, LocalNode, Record};
use crate::storage::{
    Journal, Keyspace, Meta, OperandRows, Progress, ReplicatedVersions, StoredForget, StoredTables,
    ValueSeparator, find_transfer_row, keys, truncate_table, update_expiry_entry,
};
use crate::table::{MergeFunctions, TableOptions, Tables};

const KEPT_ROW_BUFFER_BYTES: usize = 4 << 20;

/// Turns transactions into staged rows.
pub struct RecordStager {
    node: Arc<LocalNode>,
    hooks: HookRunner,
    pub separator: ValueSeparator,
    tables: Tables,
    merge_functions: MergeFunctions,
    limits: Limits,
    version_filter: MaxVersionFilter,
    recent_forgets: Arc<RecentForgets>,
    /// The time that a forget is recorded with.
    now: Time,
    /// Exact, except while an entry of format 1 is replayed.
    arithmetic: Arithmetic,
    row_buffer: Vec<u8>,
    /// The residency of each patch and publish of the last transaction that has one, by index.
    residencies: Vec<(usize, Residency)>,
}

impl RecordStager {
    pub fn new(
        settings: &Settings,
        node: Arc<LocalNode>,
        usage: UsageCounter,
        merge_functions: MergeFunctions,
        highest_version: Version,
        now: Time,
    ) -> Self {
        Self {
            hooks: HookRunner::new(Arc::clone(&node), usage),
            separator: ValueSeparator::new(Arc::clone(&node.values), settings.large_value_bytes),
            node,
            tables: Tables::default(),
            merge_functions,
            limits: settings.limits,
            version_filter: MaxVersionFilter::new(highest_version),
            recent_forgets: Arc::default(),
            now,
            arithmetic: Arithmetic::Exact,
            row_buffer: Vec::new(),
            residencies: Vec::new(),
        }
    }

    pub fn hooks(&self) -> &HookRunner {
        &self.hooks
    }

    pub fn hooks_mut(&mut self) -> &mut HookRunner {
        &mut self.hooks
    }

    pub fn separator_and_hooks(&mut self) -> (&mut ValueSeparator, &mut HookRunner) {
        (&mut self.separator, &mut self.hooks)
    }

    pub fn tables(&self) -> &Tables {
        &self.tables
    }

    /// Reads the stored table options. Every change to them is followed by this call.
    pub fn load_tables(&mut self, rows: &impl Rows) -> Result<()> {
        let stored = StoredTables::load(rows)?;
        self.tables = Tables::new(&stored, &self.merge_functions, self.limits);
        self.hooks.usage.reload(rows, &stored)
    }

    pub fn provide_merge_function(&mut self, table: &str, options: &TableOptions) {
        self.merge_functions.insert(table, options);
    }

    pub fn recent_forgets(&self) -> &Arc<RecentForgets> {
        &self.recent_forgets
    }

    pub fn residencies(&self) -> &[(usize, Residency)] {
        &self.residencies
    }

    /// Accounts for a row with `version` that no transaction has staged.
    pub fn raise_version_bound(&mut self, record: &[u8], version: Version) {
        self.version_filter.raise(record, version);
    }

    pub fn set_now(&mut self, now: Time) {
        self.now = now;
    }

    /// Clears the per-key version bounds.
    pub fn reset_filter(&mut self, highest_version: Version) {
        self.version_filter = MaxVersionFilter::new(highest_version);
    }

    /// Stages a logged transaction during recovery, without hooks.
    pub fn replay(
        &mut self,
        commit_log: &mut CommitLog,
        transaction: &TransactionRef,
        arithmetic: Arithmetic,
    ) -> Result<()> {
        if std::mem::take(&mut commit_log.journal().has_replayed_state) {
            self.version_filter.raise_all(commit_log.progress().highest_version);
            self.load_tables(commit_log.rows())?;
        }
        self.arithmetic = arithmetic;
        let staged = self.stage_unchecked(commit_log, transaction, None);
        self.arithmetic = Arithmetic::Exact;
        staged
    }

    /// Stages a transaction's records with no admission checks. Hooks run only if there is a
    /// `cause`.
    pub fn stage_unchecked(
        &mut self,
        commit_log: &mut CommitLog,
        transaction: &TransactionRef,
        cause: Option<Cause>,
    ) -> Result<()> {
        let mut targets = self.read_targets(commit_log, transaction)?;
        let mut outcomes = reject_late_writes(transaction, &mut targets)?;
        self.stage_targets(commit_log, transaction, &targets, &mut outcomes, cause)
    }

    /// Stages a transaction's records without hooks, and without truncating any table.
    pub fn preview(
        &mut self,
        commit_log: &mut CommitLog,
        transaction: &TransactionRef,
    ) -> Result<()> {
        let mut targets = self.read_targets(commit_log, transaction)?;
        let mut outcomes = reject_late_writes(transaction, &mut targets)?;
        for target in &targets {
            self.stage_target(commit_log, transaction, target, &mut outcomes, None)?;
        }
        Ok(())
    }

    /// Stages the writes that were not rejected. Hooks run only if there is a `cause`.
    pub fn stage_targets(
        &mut self,
        commit_log: &mut CommitLog,
        transaction: &TransactionRef,
        targets: &[Target],
        outcomes: &mut WriteOutcomes,
        cause: Option<Cause>,
    ) -> Result<()> {
        let (_, progress) = commit_log.journal_and_progress();
        self.track_replicated_versions(progress, transaction, cause);
        self.hooks.clear_end_checks();
        self.hooks.recorder.begin_transaction(Some(&transaction.header));
        self.residencies.clear();
        for target in targets {
            let is_changed = self.stage_target(commit_log, transaction, target, outcomes, cause)?;
            if may_involve_residency(commit_log.progress(), transaction, target) {
                self.track_residency(commit_log, transaction, target, outcomes, is_changed)?;
            }
            if is_changed && target.truncates {
                self.stage_truncate(commit_log.journal(), target, targets, cause)?;
            }
        }
        self.residencies.sort_unstable_by_key(|(index, _)| *index);
        self.hooks.run_end_checks(commit_log.journal())
    }

    fn track_replicated_versions(
        &self,
        progress: &mut Progress,
        transaction: &TransactionRef,
        cause: Option<Cause>,
    ) {
        if progress.replicated_versions == ReplicatedVersions::Large || cause == Some(Cause::Local)
        {
            return;
        }
        let TransactionRef { header, writes } = transaction;
        let highest_write = writes.iter().map(|write| header.version_of(write)).max();
        let version = highest_write.or(header.version).unwrap_or(Version(header.log_key.0));
        // Another store may have the same node name, so an origin of this node proves a local
        // write only together with a version from the clock.
        let has_clock_version = Some(version).max(header.version) >= Some(MIN_MICROSECOND_VERSION);
        if has_clock_version && is_local_origin(header.origin, &self.node.name) {
            return;
        }
        progress.replicated_versions.include(version);
    }

    /// Merges the writes of `target` that were not rejected, and stages its row. Hooks run only if
    /// there is a `cause`. Returns whether the row was set.
    fn stage_target(
        &mut self,
        commit_log: &mut CommitLog,
        transaction: &TransactionRef,
        target: &Target,
        outcomes: &mut [WriteOutcome],
        cause: Option<Cause>,
    ) -> Result<bool> {
        let (journal, progress) = commit_log.journal_and_progress();
        let row_buffer = &mut self.row_buffer;
        let table = self.tables.get(&target.key);
        let old_row = target.row()?;
        if !old_row.residency.is_empty() {
            // A row from format 1, a snapshot or a backup may be the first with a residency.
            progress.tables_with_residency.insert(&target.key);
        }
        let mut merge = Merge::new(old_row, Rules { arithmetic: self.arithmetic, ..table.rules() });
        let mut operands = OperandRows::new(&mut journal.buffer, &target.key);
        let mut is_changed = false;
        let mut is_forget = target.raises_marker;
        let mut pending_truncate = target.truncated_by;
        for &index in &target.writes {
            let stamp = transaction.stamp(index);
            let write = &transaction.writes[index];
            let op = write.op;
            progress.highest_version = progress.highest_version.max(stamp.version);
            if outcomes[index] != WriteOutcome::Applied {
                continue;
            }
            if matches!(op, Op::Publish(_)) {
                progress.highest_message = progress.highest_message.max(Some(stamp.version));
                continue;
            }
            let is_extended =
                write.expires_at.is_some() || write.is_projected || table.is_update_only;
            progress.has_extended_rows |= is_extended;
            // A relocate can be the write that finds its record expired.
            let may_expire = matches!(op, Op::Relocate(_)) && progress.has_extended_rows;
            if matches!(op, Op::Delete | Op::Patch(_)) || is_extended || may_expire {
                progress.highest_collectable =
                    progress.highest_collectable.max(Some(stamp.version));
            }
            // In stamp order, so that the outcome does not depend on what the truncate removes.
            if let Some(truncate) =
                pending_truncate.take_if(|truncate| transaction.stamp(*truncate) < stamp)
            {
                is_changed |= merge.delete(transaction.stamp(truncate), &mut operands)?
                    != WriteOutcome::Superseded;
            }
            let merged = merge.write(stamp, write, &mut operands);
            if let Err(Error::NoMergeFunction(_)) = merged {
                return Err(Error::NoMergeFunction(write.table.into()));
            }
            outcomes[index] = match merged? {
                WriteOutcome::Superseded if stamp.is_forget && target.raises_marker => {
                    WriteOutcome::Merged
                }
                outcome => outcome,
            };
            if !write.is_projected {
                merge.close_gap(stamp, &mut operands)?;
            }
            if cause == Some(Cause::Local)
                && let Some((field, refusal)) = merge.refusal()
            {
                return Err(build_refusal_error(write.table, field, refusal));
            }
            is_changed |= outcomes[index] != WriteOutcome::Superseded;
            is_forget |= matches!(op, Op::Forget { .. });
        }
        if let Some(index) = pending_truncate {
            is_changed |=
                merge.delete(transaction.stamp(index), &mut operands)? != WriteOutcome::Superseded;
        }
        progress.highest_collectable = progress.highest_collectable.max(operands.highest_until());
        if !is_changed && !is_forget {
            return Ok(false);
        }
        progress.has_truncates |= target.truncates;

        row_buffer.clear();
        row_buffer.shrink_to(KEPT_ROW_BUFFER_BYTES);
        let expires_at = merge.encode(row_buffer)?;
        journal.buffer.set(&target.key, Some(row_buffer))?;
        update_expiry_entry(&mut journal.buffer, &target.key, old_row.expires_at(), expires_at)?;
        if target.raises_marker
            && let Some(marker) = &target.marker
        {
            let marker_key = keys::with_keyspace(&target.key, Keyspace::Markers);
            journal.buffer.set(&marker_key, Some(&codec::encode(marker)))?;
            progress.highest_marker = progress.highest_marker.max(Some(marker.version));
        }

        if cause.is_some() && self.separator.may_contain_large_value(self.row_buffer.len()) {
            self.separate_row_values(commit_log.journal(), transaction, target)?;
        }

        if is_forget {
            // During replay this is the end of the log, which is still an upper bound.
            let position = commit_log.last_position().next();
            self.recent_forgets.record_forget(&target.key, position);
            self.request_erasure(
                commit_log.journal(),
                transaction,
                target,
                position,
                cause.is_some(),
            )?;
        }

        if let Some(cause) = cause
            && self.hooks.observes(&target.key)
        {
            let now = &HookTime(commit_log.rows());
            let old = Record::new(&self.node, &target.key, target.stored.clone(), now)?;
            let new = Record::new(&self.node, &target.key, Some(self.row_buffer.clone()), now)?;
            let change = Change { old: &old, new: &new, is_forget, cause };
            self.hooks.run_hooks(&change, commit_log.journal())?;
        }
        Ok(true)
    }
    /// Stores a request for each forget of `target`, and for an erased write that raised its
    /// marker.
    ///
    /// Replay does this too, so that no forget can miss its purge.
    fn request_erasure(
        &self,
        journal: &mut Journal,
        transaction: &TransactionRef,
        target: &Target,
        position: Position,
        is_logged: bool,
    ) -> Result<()> {
        for &index in &target.writes {
            let stamp = transaction.stamp(index);
            let write = &transaction.writes[index];
            let is_marker = target.raises_marker
                && target.marker.as_ref().is_some_and(|marker| Stamp::as_ref(marker) == stamp);
            if is_marker || matches!(write.op, Op::Forget { .. }) {
                let request = StoredForget::from_marker(&target.key, stamp.into(), self.now);
                request
                    .with_provenance(&transaction.header, write)
                    .stage_rows(journal, position, is_logged)?;
            }
        }
        Ok(())
    }

    /// Truncates the table of `table_tombstone`. The other `targets` are skipped, since they merge
    /// the truncate with their own writes. Hooks run only if there is a `cause`.
    fn stage_truncate(
        &mut self,
        journal: &mut Journal,
        table_tombstone: &Target,
        targets: &[Target],
        cause: Option<Cause>,
    ) -> Result<()> {
        let written_keys: HashSet<&[u8]> = targets
            .iter()
            .map(|target| &*target.key)
            .filter(|key| key.starts_with(&table_tombstone.key))
            .collect();
        let Self { hooks, node, tables, .. } = self;
        let rules =
            Rules { arithmetic: self.arithmetic, ..tables.get(&table_tombstone.key).rules() };
        let run_hooks = |journal: &mut Journal, key: &[u8], old: &[u8], new: Vec<u8>| {
            // A truncate also removes the residency under a later patch.
            if let Some((key, value)) = find_transfer_row((key, &new), &rules, &node.name)? {
                journal.buffer.set(&key, Some(&value))?;
            }
            if let Some(cause) = cause
                && hooks.observes(key)
            {
                let old = &Record::new(node, key, Some(old.to_vec()), &HookTime(&journal.buffer))?;
                let new = &Record::new(node, key, Some(new), &HookTime(&journal.buffer))?;
                hooks.run_hooks(&Change { old, new, is_forget: false, cause }, journal)?;
            }
            Ok(())
        };
        truncate_table(
            journal,
            &table_tombstone.key,
            rules,
            |key| written_keys.contains(key),
            run_hooks,
        )
    }
}

fn build_refusal_error(table: &str, field: &str, refusal: &Refusal) -> Error {
    let (table, field) = (table.into(), field.into());
    match refusal {
        Refusal::NotANumber => Error::NotANumber { table, field },
        Refusal::MergeFunction(cause) => Error::MergeRefused { table, field, cause: cause.clone() },
    }
}
