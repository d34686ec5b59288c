//! Checking the files of the large values that log entries and rows refer to.

use applyonce_audit::log::Entry;
use applyonce_audit::{Position, TransactionRef, log, split_outcomes};
use applyonce_engine::Rows;

use super::report::{Problem, RecordKey};
use crate::error::{Error, Result};
use crate::inner::StoreInner;
use crate::merge::{Row, StoredOperand};
use crate::model::ValueReference;
use crate::storage::{FileReader, Key, Keyspace, OperandKey, ValueOwner, list_entry_references};

/// The references in the row under `key`, each with the key of its record. A row that does not
/// decode is reported elsewhere, and an operand that no longer counts may have lost its value.
pub fn list_row_references(
    rows: &impl Rows,
    key: &[u8],
    row: &[u8],
) -> Result<Vec<(Key, ValueReference)>> {
    if Keyspace::Records.contains_key(key) {
        let references = Row::decode(Some(row)).unwrap_or_default().list_references();
        return Ok(references.into_iter().map(|reference| (key.into(), reference)).collect());
    }
    if Keyspace::Operands.contains_key(key)
        && let Some(reference) = StoredOperand::decode(row).ok().and_then(|row| row.get_reference())
        && let Ok(operand) = OperandKey::parse(key)
        && let Ok(record) = Row::decode(rows.get(operand.record)?.as_deref())
        && record.counts_operand(operand.slot(), operand.stamp.as_ref())
    {
        return Ok(vec![(operand.record.into(), reference)]);
    }
    Ok(Vec::new())
}

/// The problem of a value that the rows of `record` referred to, unless they no longer do.
pub fn check_row_value(
    inner: &StoreInner,
    key: &[u8],
    record: &[u8],
    reference: ValueReference,
) -> Result<Option<Problem>> {
    if is_intact(inner, reference)? {
        return Ok(None);
    }
    let references = inner.read(|rows| match rows.get(key)? {
        Some(row) => list_row_references(rows, key, &row),
        None => Ok(Vec::new()),
    })?;
    if !references.iter().any(|(_, current)| *current == reference) {
        return Ok(None);
    }
    Ok(RecordKey::from_row_key(record).map(|record| build_problem(inner, record, reference)))
}

/// The problems of the values that only the log entry at `position` refers to. The others are
/// checked with their rows.
pub fn check_logged_values(
    inner: &StoreInner,
    position: Position,
    entry: &[u8],
) -> Result<Vec<Problem>> {
    let mut problems = Vec::new();
    if !inner.node.values.is_used() {
        return Ok(problems);
    }
    for (index, reference) in list_entry_references(entry).unwrap_or_default() {
        let write = TransactionRef::decode(split_outcomes(entry).0)?.writes[index];
        let record_key = Keyspace::Records.build_key(write.table, write.key);
        let stored = inner.read(|rows| Ok(rows.get(&record_key)?))?;
        let row = Row::decode(stored.as_deref()).unwrap_or_default();
        if !row.list_references().contains(&reference)
            && !is_intact(inner, reference)?
            && is_still_logged(inner, position, reference)?
        {
            let record = RecordKey { table: write.table.into(), key: write.key.into() };
            problems.push(build_problem(inner, record, reference));
        }
    }
    Ok(problems)
}

/// Whether the value has an owner row, and a file with its size and checksum.
fn is_intact(inner: &StoreInner, reference: ValueReference) -> Result<bool> {
    let mut reader = FileReader::new(inner.node.values.pin(reference));
    let mut chunk = Vec::new();
    loop {
        match reader.read_chunk(&mut chunk) {
            Ok(true) => {}
            Ok(false) => break,
            Err(Error::ValueUnavailable(_) | Error::DamagedValue(_)) => return Ok(false),
            Err(error) => return Err(error),
        }
    }
    inner.read(|rows| Ok(rows.get(&ValueOwner::build_key(reference.id))?.is_some()))
}

/// False if retention or a purge has removed the reference since the entry was read.
fn is_still_logged(
    inner: &StoreInner,
    position: Position,
    reference: ValueReference,
) -> Result<bool> {
    match inner.log.read_from(position).read() {
        Ok(Some((_, Entry::Transaction(entry)))) => {
            Ok(list_entry_references(entry)?.iter().any(|(_, logged)| *logged == reference))
        }
        Ok(_) | Err(log::Error::Pruned { .. }) => Ok(false),
        // An earlier frame of the segment is damaged, which is reported too.
        Err(log::Error::Damaged(_)) => Ok(true),
        Err(error) => Err(error.into()),
    }
}

fn build_problem(inner: &StoreInner, record: RecordKey, reference: ValueReference) -> Problem {
    Problem::LargeValue { record, file: inner.node.values.get_path(reference.id) }
}
