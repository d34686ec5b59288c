//! The steps of a commit that concern large values.

use std::sync::Arc;

use applyonce_audit::{Invalid, TransactionRef, Value};

use super::Committer;
use crate::commit::commit_log::catch_panic;
use crate::commit::target::Target;
use crate::error::Result;
use crate::hook::HookRunner;
use crate::model::mask_reference;
use crate::record::LocalNode;
use crate::storage::{
    Journal, NewValue, ValueSeparator, list_entry_references, replace_transaction_values,
};

impl Committer {
    pub fn node(&self) -> &Arc<LocalNode> {
        self.stager.node()
    }

    /// Gives the next [`commit`](Self::commit), which must follow at once, the files that its
    /// transaction refers to.
    pub fn add_staged_values(&mut self, values: Vec<NewValue>) {
        self.stager.separator.add_values(values);
    }

    /// As [`commit_rows`](Self::commit_rows), for a `change` that moves values to files.
    pub fn commit_with_values<T>(
        &mut self,
        change: impl FnOnce(&mut ValueSeparator, &mut HookRunner, &mut Journal) -> Result<T>,
    ) -> Result<T> {
        let (separator, hooks) = self.stager.separator_and_hooks();
        let result = catch_panic(|| {
            self.commit_log.commit_rows(|journal| change(separator, hooks, journal))
        });
        separator.finish_commit(result.is_ok());
        result
    }

    /// Validates `encoded`. It may have references only if it comes with staged values.
    #[inline]
    pub(super) fn validate<'a>(&self, encoded: &'a [u8]) -> Result<TransactionRef<'a>> {
        let limits = self.settings.limits;
        if !self.stager.separator.has_new_values() {
            return Ok(limits.validate(encoded)?);
        }
        let transaction = TransactionRef::decode(encoded)?;
        let mask = &mut |value: &Value| Ok(mask_reference(value));
        let masked = replace_transaction_values(&transaction, |_| true, mask)?;
        let masked = masked.ok_or(Invalid::Encoding)?;
        limits.validate(&masked)?;
        // Replicas get the values inline, each with a length of up to five bytes.
        let references = list_entry_references(encoded)?;
        let value_bytes = references.iter().map(|(_, reference)| reference.size_bytes as usize + 4);
        limits.check_size(masked.len() + value_bytes.sum::<usize>())?;
        Ok(transaction)
    }

    /// Writes the large values of `transaction` to files, except those that a marker covers, and
    /// returns its encoding with references, if there were any.
    pub(super) fn separate_values(
        &mut self,
        transaction: &TransactionRef,
        targets: &[Target],
    ) -> Result<Option<Vec<u8>>> {
        let mut is_covered = vec![false; transaction.writes.len()];
        for target in targets {
            let Some(marker) = &target.marker else { continue };
            for &index in &target.writes {
                is_covered[index] = transaction.stamp(index).version <= marker.version;
            }
        }
        self.stager.separator.separate_transaction(transaction, |index| !is_covered[index])
    }
}
