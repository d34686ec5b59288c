//! Commits that change which parts of a body this node holds. They log no transaction.

use std::sync::Arc;

use applyonce_audit::{TransactionRef, Version};
use applyonce_engine::Rows;

use super::Committer;
use crate::error::Result;
use crate::hook::{Cause, Change};
use crate::merge::{Merge, Operand, OperandWriter, Row, Rules, Slot};
use crate::record::{HookTime, Record};
use crate::storage::{
    Journal, Keyspace, OperandRows, TransferKind, build_expiry_key, build_transfer_row, check_row,
    delete_operands, keys, request_body_purge,
};

impl Committer {
    /// Replaces the row of `record` by what `change` makes of it, if anything, and runs the hooks.
    /// Returns whether it did.
    pub fn change_body(
        &mut self,
        record: &[u8],
        change: impl FnOnce(&mut Journal, Row, Rules) -> Result<Option<Vec<u8>>>,
    ) -> Result<bool> {
        self.check_not_poisoned()?;
        self.check_writable()?;
        self.commit_log.flush_if_full()?;
        let tables = self.tables().clone();
        let rules = tables.get(record).rules();
        let node = &Arc::clone(self.node());
        let result = self.commit_log.atomically(|commit_log| {
            let (journal, progress) = commit_log.journal_and_progress();
            let stored = journal.buffer.get(record)?;
            let old_row = Row::decode(stored.as_deref())?;
            let Some(changed) = change(journal, old_row, rules)? else { return Ok(false) };
            let separator = &mut self.stager.separator;
            let changed = separator
                .separate_row(journal, record, &Row::decode(Some(&changed))?)?
                .unwrap_or(changed);
            let row = Row::decode(Some(&changed))?;
            journal.set(record, Some(&changed))?;
            if Some(changed.len()) < stored.as_ref().map(Vec::len) {
                journal.buffer.mark_shrunk_rows();
            }
            if let Some(expires_at) = row.expires_at() {
                journal.set(&build_expiry_key(expires_at, record), Some(&[]))?;
            }
            let transfer = TransferKind::find(&row, &rules, &node.name);
            let transfer_key = keys::with_keyspace(record, Keyspace::Transfers);
            let release = build_transfer_row(record, TransferKind::Release).1;
            let was_release = TransferKind::find(&old_row, &rules, &node.name)
                == Some(TransferKind::Release)
                || journal.buffer.get(&transfer_key)? == Some(release);
            if was_release && transfer != Some(TransferKind::Release) {
                request_body_purge(journal, record, self.admission.now())?;
            }
            let transfer_row = transfer.map(|kind| build_transfer_row(record, kind).1);
            journal.set(&transfer_key, transfer_row.as_deref())?;

            // The row may now have writes that are ahead of the log, and garbage below the horizon.
            let mut highest = Version(0);
            check_row(&mut highest, record, &row)?;
            self.stager.raise_version_bound(record, highest);
            progress.highest_version = progress.highest_version.max(highest);
            let after_horizon = self.admission.horizon().effective.map(Version::next);
            if !old_row.gaps().is_empty() {
                progress.highest_collectable =
                    progress.highest_collectable.max(Some(highest)).max(after_horizon);
            }
            progress.has_extended_rows = true;
            if !row.retained().residency.is_empty() {
                progress.tables_with_residency.insert(record);
            }
            journal.save(&*progress)?;

            let hooks = self.stager.hooks_mut();
            if hooks.observes(record) {
                let now = &HookTime(&journal.buffer);
                let old = &Record::new(node, record, stored.clone(), now)?;
                let new = &Record::new(node, record, Some(changed), now)?;
                let change = Change { old, new, is_forget: false, cause: Cause::Transfer };
                hooks.run_for_single_change(&change, journal)?;
            }
            commit_log.check_capacity(0)?;
            Ok(true)
        });
        self.stager.separator.finish_commit(result.is_ok());
        result
    }

    /// Drops the fill of `record`, and in a cache table its body. Returns whether it had either.
    pub fn evict_body(&mut self, record: &[u8]) -> Result<bool> {
        self.change_body(record, |journal, row, rules| {
            if !rules.is_cache || !row.holds_body(&rules) {
                return Ok(row.fill.map(|_| Row { fill: None, ..row }.encode()));
            }
            drop_body(journal, record, row, rules).map(Some)
        })
    }

    /// Merges the writes of a known transaction that this store has only as projections.
    pub(super) fn upgrade_projections(&mut self, transaction: &TransactionRef) -> Result<()> {
        if !self.progress().has_extended_rows {
            return Ok(());
        }
        for (index, write) in transaction.writes.iter().enumerate() {
            if write.is_projected || !write.op.can_expire() {
                continue;
            }
            let stamp = transaction.stamp(index);
            let record = &Keyspace::Records.build_key(write.table, write.key);
            // Most duplicates have no gap, and must not start a commit.
            if Row::decode(self.rows().get(record)?.as_deref())?.gaps().is_empty() {
                continue;
            }
            self.change_body(record, |journal, row, rules| {
                let mut merge = Merge::new(row, rules);
                let mut operands = OperandRows::logged(journal, record);
                if !merge.has_gap(stamp, &operands)? {
                    return Ok(None);
                }
                merge.write(stamp, write, &mut operands)?;
                merge.close_gap(stamp, &mut operands)?;
                merge.into_row().map(Some)
            })?;
        }
        Ok(())
    }
}

/// Stages the gaps in place of the body's operands, and returns the row without the body.
pub fn drop_body(journal: &mut Journal, record: &[u8], row: Row, rules: Rules) -> Result<Vec<u8>> {
    let mut merge = Merge::new(row, rules);
    let mut operands = OperandRows::logged(journal, record);
    for stamp in merge.drop_body(&mut operands)? {
        operands.insert(Slot::Gap, stamp.as_ref(), &Operand::Gap, None)?;
    }
    delete_operands(journal, record, |operand| !rules.is_body_slot(operand.slot()))?;
    merge.into_row()
}
