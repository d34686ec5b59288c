//! Finding where a draft's bodies must be replicated to.

use std::collections::BTreeSet;

use applyonce_audit::Op;

use super::Draft;
use crate::error::Result;
use crate::record::Record;
use crate::storage::{Keyspace, Meta, TransferScan};

impl Draft<'_> {
    /// The records with a residency that this transaction puts, invalidates or patches, with its
    /// writes so far. It reads no record unless its table or this transaction has a residency.
    ///
    /// # Errors
    ///
    /// On a storage error.
    pub fn list_placed_records(&mut self) -> Result<Vec<Record>> {
        let has_patch = self.writes().any(|write| matches!(write.op, Op::Patch(_)));
        let scan = has_patch.then(|| TransferScan::load(self.committer.rows())).transpose()?;
        let sets_residency = self.writes().any(|write| match write.op {
            Op::Put { residency, .. } | Op::Invalidate { residency, .. } => !residency.is_empty(),
            op => matches!(op, Op::Relocate(_)),
        });
        let progress = self.committer.progress();
        let mut candidates = BTreeSet::new();
        for write in self.writes().filter(|write| write.op.can_expire()) {
            let may_have_residency = |scan: &TransferScan| {
                let record = Keyspace::Records.build_key(write.table, write.key);
                scan.may_have_residency(progress, &record)
            };
            if sets_residency || scan.as_ref().is_some_and(may_have_residency) {
                candidates.insert((write.table.to_owned(), write.key.to_vec()));
            }
        }
        let mut records = Vec::new();
        for (table, key) in candidates {
            let record = self.get(&table, key)?;
            if !record.residency().is_empty() {
                records.push(record);
            }
        }
        Ok(records)
    }
}
