//! Listing and replacing the values of a transaction.

use applyonce_audit::{Edit, Op, Patch, PatchRef, TransactionRef, Value, split_outcomes};

use crate::error::Result;
use crate::merge::{ReplaceValue, replace_field_values};
use crate::model::ValueReference;

/// Calls `visit` with each value of `op` that can be large, and whether it is a merge operand.
pub(super) fn for_each_value(op: Op, mut visit: impl FnMut(&Value, bool)) {
    match op {
        Op::Put { fields, .. } | Op::Invalidate { fields, .. } | Op::Publish(fields) => {
            fields.iter().for_each(|(_, value)| visit(&value, false));
        }
        Op::Patch(patch) => {
            for (_, edit) in patch.iter() {
                match edit {
                    Edit::Set(value) => visit(&value, false),
                    Edit::Merge(value, _) => visit(&value, true),
                    _ => {}
                }
            }
        }
        _ => {}
    }
}

/// The references in a log entry, each with the index of its write.
pub fn list_entry_references(entry: &[u8]) -> Result<Vec<(usize, ValueReference)>> {
    let transaction = TransactionRef::decode(split_outcomes(entry).0)?;
    let mut references = Vec::new();
    for (index, write) in transaction.writes.iter().enumerate() {
        for_each_value(write.op, |value, _| {
            references.extend(ValueReference::from_value(value).map(|found| (index, found)));
        });
    }
    Ok(references)
}

/// The encoding of `transaction` with the values replaced in the writes whose index `is_selected`
/// accepts, or `None` if `replace` keeps them all.
pub fn replace_transaction_values(
    transaction: &TransactionRef,
    is_selected: impl Fn(usize) -> bool,
    replace: &mut impl ReplaceValue,
) -> Result<Option<Vec<u8>>> {
    let mut new_fields = Vec::new();
    let mut new_patches = Vec::new();
    for (index, write) in transaction.writes.iter().enumerate() {
        match write.op {
            _ if !is_selected(index) => {}
            Op::Put { fields, .. } | Op::Invalidate { fields, .. } | Op::Publish(fields) => {
                new_fields.extend(replace_field_values(fields, replace)?.map(|new| (index, new)));
            }
            Op::Patch(patch) => {
                new_patches.extend(replace_patch_values(patch, replace)?.map(|new| (index, new)));
            }
            _ => {}
        }
    }
    if new_fields.is_empty() && new_patches.is_empty() {
        return Ok(None);
    }

    let writes = transaction.writes.iter().copied().collect();
    let mut replaced = TransactionRef { header: transaction.header, writes };
    for (index, new) in &new_fields {
        if let Op::Put { fields, .. } | Op::Invalidate { fields, .. } | Op::Publish(fields) =
            &mut replaced.writes[*index].op
        {
            *fields = new.as_ref();
        }
    }
    for (index, new) in &new_patches {
        replaced.writes[*index].op = Op::Patch(new.as_ref());
    }
    Ok(Some(replaced.encode()))
}

fn replace_patch_values(patch: PatchRef, replace: &mut impl ReplaceValue) -> Result<Option<Patch>> {
    let mut edits = Vec::new();
    let mut is_changed = false;
    for (name, mut edit) in patch.iter() {
        if let Edit::Set(value) | Edit::Merge(value, _) = &mut edit
            && let Some(replacement) = replace(value)?
        {
            *value = replacement;
            is_changed = true;
        }
        edits.push((name, edit));
    }
    Ok(is_changed.then(|| edits.into_iter().collect()))
}
