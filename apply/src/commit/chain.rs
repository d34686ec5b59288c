//! The chain walk: a delete, invalidate or relocate that repeats the previous write to its key in
//! the same transaction is a no-op. Dropping it keeps an echoed delete from multiplying in the log.

use applyonce_audit::{Op, TransactionRef, Write};
use foldhash::HashMap;

use crate::model::{WriteOutcome, WriteOutcomes};

pub fn is_repeatable(op: &Op) -> bool {
    matches!(op, Op::Delete | Op::Invalidate { .. } | Op::Relocate(_))
}

/// Removes the no-ops from `transaction`, and returns their original indexes.
pub fn drop_repeats(transaction: &mut TransactionRef) -> Vec<usize> {
    let TransactionRef { header, writes } = transaction;
    let mut no_ops = Vec::new();
    if writes.len() < 2 || !writes.iter().any(|write| is_repeatable(&write.op)) {
        return no_ops;
    }
    // A map of each key's last write makes the walk linear.
    let mut last_writes = HashMap::default();
    // The index of each table's last truncate. A write after it does not repeat one before it.
    let mut truncates: HashMap<&str, usize> = HashMap::default();
    let mut index = 0;
    writes.retain(|write| {
        if matches!(write.op, Op::Truncate) {
            truncates.insert(write.table, index);
        }
        let last_truncate = truncates.get(write.table).copied();
        let signature =
            (Write { version: Some(header.version_of(write)), ..*write }, last_truncate);
        let is_no_op = !matches!(write.op, Op::Publish(_))
            && last_writes.insert((write.table, write.key), signature) == Some(signature)
            && is_repeatable(&write.op)
            // Two writes that differ only in their bodies have the same projection.
            && !write.is_projected;
        if is_no_op {
            no_ops.push(index);
        }
        index += 1;
        !is_no_op
    });
    no_ops
}

/// The outcomes of the writes as they were given, no-ops included.
pub fn with_no_ops(kept: WriteOutcomes, no_ops: &[usize]) -> WriteOutcomes {
    if no_ops.is_empty() {
        return kept;
    }
    let mut kept = kept.into_iter();
    let mut outcomes = WriteOutcomes::new();
    for &index in no_ops {
        outcomes.extend(kept.by_ref().take(index - outcomes.len()));
        outcomes.push(WriteOutcome::NoOp);
    }
    outcomes.extend(kept);
    outcomes
}
