//! Moving the large values that are inline in a staged row to files.

use std::sync::Arc;

use applyonce_audit::{Edit, Op, TransactionRef};

use super::RecordStager;
use crate::commit::target::Target;
use crate::error::Result;
use crate::merge::Row;
use crate::record::LocalNode;
use crate::storage::Journal;

impl RecordStager {
    pub fn node(&self) -> &Arc<LocalNode> {
        &self.node
    }

    /// Stages the row of `target` again if it has inline values that are large. They come from
    /// format 1, an import or a merge function. The row stays as it is while it is being merged
    /// into, since each merge would otherwise write and sync a file.
    #[cold]
    pub(super) fn separate_row_values(
        &mut self,
        journal: &mut Journal,
        transaction: &TransactionRef,
        target: &Target,
    ) -> Result<()> {
        let has_merge = |index: &usize| match transaction.writes[*index].op {
            Op::Patch(patch) => patch.iter().any(|(_, edit)| matches!(edit, Edit::Merge(..))),
            _ => false,
        };
        if target.writes.iter().any(has_merge) {
            return Ok(());
        }
        let row = Row::decode(Some(&self.row_buffer))?;
        if let Some(separated) = self.separator.separate_row(journal, &target.key, &row)? {
            journal.set(&target.key, Some(&separated))?;
            self.row_buffer = separated;
        }
        Ok(())
    }
}
