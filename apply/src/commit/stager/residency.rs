//! What a commit records for residency: which bodies must move, and where each patch belongs.

use applyonce_audit::{Op, Residency, ResidencyRef, TransactionRef, Write};

use super::RecordStager;
use crate::commit::commit_log::CommitLog;
use crate::commit::target::Target;
use crate::error::Result;
use crate::merge::Row;
use crate::model::WriteOutcome;
use crate::storage::{Progress, TransferKind, build_transfer_row};

/// False if neither the writes of `target` nor its record can have a residency or a gap.
#[inline]
pub fn may_involve_residency(
    progress: &Progress,
    transaction: &TransactionRef,
    target: &Target,
) -> bool {
    let is_restricted = |write: &Write| match write.op {
        _ if write.is_projected => true,
        Op::Put { residency, .. } | Op::Invalidate { residency, .. } => !residency.is_empty(),
        Op::Relocate(_) => true,
        _ => false,
    };
    progress.tables_with_residency.may_contain(&target.key)
        || target.writes.iter().any(|&index| is_restricted(&transaction.writes[index]))
}

impl RecordStager {
    /// Notes the residency of the patches and messages of `target`, and lists its record if the body
    /// must move. `is_changed` says that `row_buffer` has its new row. Replay does this too.
    pub(super) fn track_residency(
        &mut self,
        commit_log: &mut CommitLog,
        transaction: &TransactionRef,
        target: &Target,
        outcomes: &[WriteOutcome],
        is_changed: bool,
    ) -> Result<()> {
        let (journal, progress) = commit_log.journal_and_progress();
        let row = if is_changed { Row::decode(Some(&self.row_buffer))? } else { target.row()? };
        let mut residency = target.row()?.retained().residency;
        let mut has_logged_foreign_body = false;
        for &index in &target.writes {
            let write = &transaction.writes[index];
            match write.op {
                Op::Put { residency: new, .. }
                | Op::Invalidate { residency: new, .. }
                | Op::Relocate(new) => residency = new,
                Op::Patch(_) | Op::Publish(_) if outcomes[index].has_effect() => {
                    if !residency.is_empty() {
                        self.residencies.push((index, residency.into()));
                    }
                }
                // The residency that it was written under is gone, and no node needs its body.
                Op::Patch(_) if progress.tables_with_residency.may_contain(&target.key) => {
                    let only_this_node = Residency::from_iter([&*self.node.name]);
                    self.residencies.push((index, only_this_node));
                }
                Op::Patch(_) | Op::Publish(_) => {}
                _ => residency = ResidencyRef::default(),
            }
            if !residency.is_empty() {
                progress.tables_with_residency.insert(&target.key);
                has_logged_foreign_body |= write.op.has_payload()
                    && !write.is_projected
                    && !residency.includes(&self.node.name);
            }
        }
        let transfer =
            TransferKind::find(&row, &self.tables.get(&target.key).rules(), &self.node.name);
        if let Some(kind) = transfer.or(has_logged_foreign_body.then_some(TransferKind::Release)) {
            let (key, value) = build_transfer_row(&target.key, kind);
            journal.buffer.set(&key, Some(&value))?;
        }
        Ok(())
    }
}
