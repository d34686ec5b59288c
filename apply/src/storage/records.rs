//! Reading and truncating record rows. A truncate stores a *table tombstone* under the table's
//! empty key, which a read uses for any key that has no row. Existing rows are truncated in the
//! same commit, so a read that finds one needs no second lookup.

use applyonce_audit::StampRef;
use applyonce_engine::{Cursor, KeyRange, Rows};

use super::journal::Journal;
use super::operands::OperandRows;
use crate::error::Result;
use crate::merge::{Merge, OperandReader, Row, Rules};
use crate::model::WriteOutcome;
use crate::storage::keys;

/// The row of `record`, or else its table tombstone.
pub fn read_row(rows: &impl Rows, record: &[u8]) -> Result<Option<Vec<u8>>> {
    Ok(match rows.get(record)? {
        None => rows.get(keys::get_table_tombstone_key(record))?,
        row => row,
    })
}

/// The row without its writes below `tombstone`, or `None` if it has no such writes.
pub fn truncate_row(
    row: &[u8],
    tombstone: StampRef,
    rules: Rules,
    operands: &mut impl OperandReader,
) -> Result<Option<Vec<u8>>> {
    let mut merge = Merge::new(Row::decode(Some(row))?, rules);
    if merge.delete(tombstone, operands)? == WriteOutcome::Superseded {
        return Ok(None);
    }
    merge.into_row().map(Some)
}

/// Applies the table tombstone at `tombstone_key` to the table's rows, except those for which
/// `is_skipped` is true. Calls `on_change` with each changed key and its old and new row.
pub fn truncate_table(
    journal: &mut Journal,
    tombstone_key: &[u8],
    rules: Rules,
    is_skipped: impl Fn(&[u8]) -> bool,
    mut on_change: impl FnMut(&mut Journal, &[u8], &[u8], Vec<u8>) -> Result<()>,
) -> Result<()> {
    let tombstone_row = journal.buffer.get(tombstone_key)?;
    let Some(tombstone) = Row::decode(tombstone_row.as_deref())?.tombstone() else { return Ok(()) };
    let mut cursor = Cursor::forward(KeyRange::prefix(tombstone_key).above(tombstone_key));
    while let Some((key, old)) = cursor.next(&journal.buffer)? {
        if is_skipped(key) {
            continue;
        }
        journal.flush_if_full()?;
        let operands = &mut OperandRows::new(&mut journal.buffer, key);
        if let Some(new) = truncate_row(old, tombstone, rules, operands)? {
            // A row that equals the table tombstone is redundant.
            let is_redundant = Some(&new) == tombstone_row.as_ref();
            journal.buffer.set(key, if is_redundant { None } else { Some(&new) })?;
            on_change(journal, key, old, new)?;
        }
    }
    Ok(())
}
