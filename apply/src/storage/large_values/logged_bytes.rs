//! The size of the large values that a range of the log refers to, so that retention and the size
//! of a segment count them as if they were inline.

use std::ops::Range;

use applyonce_audit::{Position, codec};
use applyonce_engine::{Cursor, KeyRange, Rows};

use crate::error::Result;
use crate::storage::{Journal, Key, Keyspace, metadata};

/// A prefix sum. Each entry with references has a row with the total before it, and the row of
/// [`END`] has the total of all.
pub struct LoggedValueBytes;

const END: Position = Position(u64::MAX);

impl LoggedValueBytes {
    pub fn decode(row: &[u8]) -> Result<u64> {
        metadata::decode(row, "size of logged values")
    }

    /// Stages the rows for an entry at `position` that refers to `size_bytes` of values.
    pub fn record_entry(journal: &mut Journal, position: Position, size_bytes: u64) -> Result<()> {
        let row = journal.buffer.get(&build_key(END))?;
        let total = row.as_deref().map_or(Ok(0), Self::decode)?;
        journal.set(&build_key(position), Some(&codec::encode(&total)))?;
        journal.set(&build_key(END), Some(&codec::encode(&total.saturating_add(size_bytes))))
    }

    pub fn sum_range(rows: &impl Rows, positions: &Range<Position>) -> Result<u64> {
        Ok(sum_before(rows, positions.end)?.saturating_sub(sum_before(rows, positions.start)?))
    }

    pub fn sum_from(rows: &impl Rows, position: Position) -> Result<u64> {
        Self::sum_range(rows, &(position..END))
    }

    /// The rows that a log which starts at `position` no longer needs.
    pub fn build_range_before(position: Position) -> KeyRange {
        Keyspace::LoggedValueBytes.full_range().below(&build_key(position))
    }
}

fn build_key(position: Position) -> Key {
    Keyspace::LoggedValueBytes.build_numbered_key(position.0)
}

fn sum_before(rows: &impl Rows, position: Position) -> Result<u64> {
    let range = Keyspace::LoggedValueBytes.full_range().at_least(&build_key(position));
    match Cursor::forward(range).with_expected_rows(1).next(rows)? {
        Some((_, row)) => LoggedValueBytes::decode(row),
        None => Ok(0),
    }
}
