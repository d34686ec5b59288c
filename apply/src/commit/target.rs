//! The keys that a transaction writes, with what the store holds for them.

use std::ops::ControlFlow;

use applyonce_audit::Stamp;
use applyonce_engine::{BufferWriter, Direction, KeyRange, Rows};
use smallvec::SmallVec;

use crate::error::Result;
use crate::merge::Row;
use crate::storage::{Key, keys};

pub type Targets = SmallVec<Target, 1>;

/// One key of a transaction.
pub struct Target {
    /// The key of its record row.
    pub key: Key,
    /// The indexes of its writes, in order.
    pub writes: SmallVec<usize, 2>,
    /// Its stored row. It is also `None` if the row was not read, because the writes replace it.
    pub stored: Option<Vec<u8>>,
    /// Its forget marker, unless that is below all the writes.
    pub marker: Option<Box<Stamp>>,
    /// Whether this transaction has raised `marker`.
    pub raises_marker: bool,
    /// Whether the key is a table tombstone, so that the writes are truncates.
    pub truncates: bool,
    /// For any other key, the index of the transaction's highest truncate of its table.
    pub truncated_by: Option<usize>,
}

impl Target {
    pub fn row(&self) -> Result<Row<'_>> {
        Row::decode(self.stored.as_deref())
            .map_err(|error| keys::add_table_context(error, &self.key))
    }
}

/// A table up to the buffer's size divided by this is truncated in the buffer. The margin is for
/// the hooks' rows.
const BUFFER_SIZE_DIVISOR: usize = 8;
/// The buffer's memory overhead per row.
const ROW_OVERHEAD_BYTES: usize = 64;

/// Whether the tables that `targets` truncate are too large to truncate in the write buffer.
pub fn is_oversized(rows: &BufferWriter, targets: &[Target], buffer_bytes: usize) -> Result<bool> {
    let max_bytes = buffer_bytes / BUFFER_SIZE_DIVISOR;
    let mut total_bytes = 0;
    for tombstone in targets.iter().filter(|target| target.truncates) {
        rows.scan(&KeyRange::prefix(&tombstone.key), Direction::Forward, &mut |key, row| {
            total_bytes += key.len() + row.len() + ROW_OVERHEAD_BYTES;
            if total_bytes > max_bytes { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
    }
    Ok(total_bytes > max_bytes)
}
