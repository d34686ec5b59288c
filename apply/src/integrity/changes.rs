//! Checking the rows of the change feed.

use applyonce_engine::Rows;

use crate::error::{Error, Result};
use crate::merge::Row;
use crate::storage::{
    CHANGE_ENTRY, ChangeBounds, ChangeEntry, ChangeHead, Meta, check_record_key, keys,
};

/// Checks that an entry decodes, and that the next one exists, so that a feed has no gap.
pub fn check_change_entry(rows: &impl Rows, key: &[u8], value: &[u8]) -> Result<()> {
    if let Some(change) = ChangeEntry::decode(value)?.change {
        let damaged = |_| Error::DamagedRow(CHANGE_ENTRY);
        check_record_key(change.record).map_err(damaged)?;
        Row::decode(change.old.row).map_err(damaged)?;
        Row::decode(change.new.row).map_err(damaged)?;
    }
    let next_number = keys::parse_number(key)?.saturating_add(1);
    // A restart skips one number.
    if rows.get(&ChangeEntry::build_key(next_number))?.is_some()
        || next_number == ChangeHead::load(rows)?.next.number
        || next_number < ChangeBounds::load(rows)?.first.number
    {
        return Ok(());
    }
    Err(Error::DamagedRow(CHANGE_ENTRY))
}

/// Checks that the bounds decode, and that the first entry exists.
pub fn check_change_bounds(rows: &impl Rows) -> Result<()> {
    let first = ChangeBounds::load(rows)?.first;
    if first == ChangeHead::load(rows)?.next
        || rows.get(&ChangeEntry::build_key(first.number))?.is_some()
    {
        return Ok(());
    }
    Err(Error::DamagedRow(CHANGE_ENTRY))
}
