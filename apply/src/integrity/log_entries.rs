//! Checking that the rows reflect one logged transaction.

use applyonce_audit::{
    Op, PatchRef, Position, StampRef, TransactionRef, Value, Version, Write, split_outcomes,
};
use applyonce_engine::Rows;

use super::report::{Problem, RecordKey};
use crate::error::{Error, Result};
use crate::merge::{BaseKind, FieldTable, Operand, Row, Slot, StoredOperand};
use crate::model::do_values_match;
use crate::storage::{
    Horizon, Keyspace, LogBounds, Meta, has_receipts, keys, read_marker, read_row,
};

pub fn check_log_entry(rows: &impl Rows, position: Position, entry: &[u8]) -> Result<Vec<Problem>> {
    let (encoded, _) = split_outcomes(entry);
    let Ok(transaction) = TransactionRef::decode(encoded) else {
        return Ok(vec![Problem::Transaction { position }]);
    };
    let mut problems = Vec::new();
    match compare_with_rows(rows, position, &transaction, &mut problems) {
        // The pass over the rows reports those that do not decode, once each.
        Ok(()) | Err(Error::DamagedRow(_)) => Ok(problems),
        Err(error) => Err(error),
    }
}

fn compare_with_rows(
    rows: &impl Rows,
    position: Position,
    transaction: &TransactionRef,
    problems: &mut Vec<Problem>,
) -> Result<()> {
    if position < LogBounds::load(rows)?.first {
        return Ok(());
    }
    let TransactionRef { header, writes } = transaction;
    if !has_receipts(rows, header.origin, header.covers_from()..=header.log_key)? {
        problems.push(Problem::NoReceipt { position, identity: header.identity() });
    }
    let horizon = Horizon::load(rows)?.effective;

    // Key by key, so that many writes to one large record read it once.
    let get_table_and_key = |index: &usize| (writes[*index].table, writes[*index].key);
    let mut indexes = Vec::from_iter(0..writes.len());
    indexes.sort_by_key(get_table_and_key);
    for indexes in
        indexes.chunk_by(|left, right| get_table_and_key(left) == get_table_and_key(right))
    {
        let (table, key) = get_table_and_key(&indexes[0]);
        let record = || RecordKey { table: table.into(), key: key.into() };
        let key = Keyspace::Records.build_key(table, key);
        let writes = indexes.iter().map(|&index| (transaction.stamp(index), writes[index]));

        let forgets = writes.clone().filter(|(stamp, _)| stamp.is_forget);
        let forgotten_at = forgets.map(|(stamp, _)| stamp.version).max();
        if forgotten_at.is_some()
            && read_marker(rows, &key)?.map(|marker| marker.version) < forgotten_at
        {
            problems.push(Problem::NoMarker { position, record: record() });
        }
        if !reflects_all(rows, &key, horizon, writes)? {
            problems.push(Problem::NotReflected { position, record: record() });
        }
    }
    Ok(())
}

/// Whether the record reflects all `writes`. Those at or below the horizon are skipped, as they may
/// have been collected.
fn reflects_all<'a>(
    rows: &impl Rows,
    key: &[u8],
    horizon: Option<Version>,
    writes: impl Iterator<Item = (StampRef<'a>, Write<'a>)>,
) -> Result<bool> {
    let stored = read_row(rows, key)?;
    let row = Row::decode(stored.as_deref())?.retained();
    let record = DecodedRecord { key, row, fields: FieldTable::from_row(&row) };
    for (stamp, write) in writes.filter(|(stamp, _)| Some(stamp.version) > horizon) {
        if !record.reflects(rows, stamp, &write)? {
            return Ok(false);
        }
    }
    Ok(true)
}

struct DecodedRecord<'a> {
    key: &'a [u8],
    row: Row<'a>,
    fields: FieldTable<'a>,
}

impl DecodedRecord<'_> {
    fn reflects(&self, rows: &impl Rows, stamp: StampRef, write: &Write) -> Result<bool> {
        let row = &self.row;
        let op = write.op;
        // The log and the row can hold different parts of a body.
        let has_same_parts = !write.is_projected && row.gaps().is_empty();
        let base = self.row.base_stamp();
        let is_base = |kind| base == Some(stamp) && row.base.is_some_and(|base| base.kind == kind);
        Ok(match op {
            _ if base > Some(stamp) => true,
            Op::Publish(_) => true,
            // Forgets of one version are equivalent.
            Op::Forget { .. } | Op::Erased { .. } => {
                base.is_some_and(|base| base.is_forget && base.version == stamp.version)
            }
            Op::Delete | Op::Truncate => is_base(BaseKind::Delete),
            Op::Put { fields, residency } | Op::Invalidate { fields, residency } => {
                let is_put = matches!(op, Op::Put { .. });
                let is_unedited = |(name, _): &(&str, Value)| {
                    self.fields
                        .get(name)
                        .is_none_or(|field| field.replaced.is_none() && field.fold.count == 0)
                };
                is_base(if is_put { BaseKind::Put } else { BaseKind::Invalidate })
                    && (row.relocated.is_some() || row.residency == residency)
                    && (!has_same_parts
                        || do_fields_match(
                            fields.iter().filter(is_unedited),
                            row.fields.iter().filter(is_unedited),
                        ))
            }
            Op::Relocate(residency) => {
                row.relocated > Some(stamp)
                    || (row.relocated == Some(stamp) && row.residency == residency)
            }
            Op::Patch(patch) => {
                row.patched >= Some(stamp)
                    && (!has_same_parts || self.has_edits(rows, stamp, patch)?)
            }
        })
    }

    fn has_edits(&self, rows: &impl Rows, stamp: StampRef, patch: PatchRef) -> Result<bool> {
        for (name, edit) in patch.iter() {
            let Some(field) = self.fields.get(name) else { return Ok(false) };
            let is_reflected = match Operand::from_edit(edit) {
                _ if field.replaced > Some(stamp) => true,
                // Format 1 did not keep the value under a field's adds.
                Err(value) => {
                    field.replaced == Some(stamp)
                        && (field.fold.count > 0
                            || do_values_match(field.value.as_ref(), value.as_ref()))
                }
                Ok(operand) => {
                    let key = keys::build_slot_key(
                        Keyspace::Operands,
                        self.key,
                        Slot::Field(name),
                        stamp,
                    );
                    match rows.get(&key)? {
                        Some(row) => {
                            field.fold.count > 0
                                && do_operands_match(
                                    &StoredOperand::decode(&row)?.operand,
                                    &operand,
                                )
                        }
                        None => false,
                    }
                }
            };
            if !is_reflected {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// A large value can be inline on one side, or in another file, as after a restore.
fn do_fields_match<'a, 'b>(
    mut left: impl Iterator<Item = (&'a str, Value<'a>)>,
    mut right: impl Iterator<Item = (&'b str, Value<'b>)>,
) -> bool {
    let are_all_in_right = left.all(|(name, value)| {
        right.next().is_some_and(|(other_name, other)| {
            name == other_name && do_values_match(Some(&value), Some(&other))
        })
    });
    are_all_in_right && right.next().is_none()
}

fn do_operands_match(left: &Operand, right: &Operand) -> bool {
    match (left, right) {
        (Operand::Merge(left, left_token), Operand::Merge(right, right_token)) => {
            left_token == right_token && do_values_match(Some(left), Some(right))
        }
        _ => left == right,
    }
}
