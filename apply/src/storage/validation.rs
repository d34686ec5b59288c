//! Validating record rows that come from a snapshot or are being verified.

use applyonce_audit::{Limits, Op, StampRef, Value, Version, Write};

use super::keys;
use crate::error::{Error, Result};
use crate::merge::{ExpiryState, Row};
use crate::model::mask_reference;

pub fn check_record_key(key: &[u8]) -> Result<()> {
    let (table, key) = keys::split_key(key).ok_or(Error::DamagedRow("record key"))?;
    keys::build_record_key(&table, key).map(drop)
}

pub fn check_row(highest: &mut Version, key: &[u8], row: &Row) -> Result<()> {
    // A reference fails as invalid JSON, so only a row that fails needs to be searched for one.
    check_inline_row(highest, key, row).or_else(|error| {
        let masked = row.replace_values(&mut |value: &Value| Ok(mask_reference(value)))?;
        check_inline_row(highest, key, &Row::decode(Some(&masked.ok_or(error)?))?)
    })
}

fn check_inline_row(highest: &mut Version, key: &[u8], row: &Row) -> Result<()> {
    let is_tombstone = row.tombstone().is_some() && row.tombstone() == row.stamp();
    match keys::split_key(key) {
        Some((table, [])) if is_tombstone => Limits::check_name("table name", &table)?,
        _ => check_record_key(key)?,
    }
    // The sender may allow larger values than this store does, and it has already accepted them.
    let limits = Limits { value_bytes: usize::MAX, ..Limits::default() };
    for Row { fields, residency, .. } in [*row, row.retained()] {
        limits.check_write(&Write::new("t", b"k", Op::Put { fields, residency }))?;
    }
    if !row.extension.is_empty() {
        let extension = row.decode_extension();
        if let Some(fields) = row.get_stub_fields() {
            limits.check_write(&Write::new("t", b"k", Op::Publish(fields)))?;
        }
        for value in [extension.expiry_value, extension.expiry_fold.base] {
            let pending = ExpiryState::decode(value.as_ref())?.pending;
            if pending.is_some_and(|(_, deadline)| deadline.version.0 > Limits::HIGHEST_NUMBER) {
                return Err(Error::DamagedRow("expiry"));
            }
        }
    }
    let mut previous = None;
    for (field, history) in row.histories() {
        let is_in_order = previous.replace(field) < Some(field);
        if !is_in_order || field.len() > Limits::NAME_BYTES || history.replaced > row.patched {
            return Err(Error::DamagedRow("record"));
        }
        if let Some(stamp) = history.replaced {
            check_stamp(highest, stamp)?;
        }
        if let Some(base) = history.into_field(None).fold.base {
            limits.check_value(&base)?;
        }
    }
    for stamp in [row.base_stamp(), row.patched, row.relocated].into_iter().flatten() {
        check_stamp(highest, stamp)?;
    }
    Ok(())
}

/// Also raises `highest`. Writes that skip their read rely on that bound.
pub fn check_stamp(highest: &mut Version, stamp: StampRef) -> Result<()> {
    *highest = stamp.version.max(*highest);
    let is_valid =
        stamp.origin.len() <= Limits::NAME_BYTES && stamp.version.0 <= Limits::HIGHEST_NUMBER;
    if is_valid { Ok(()) } else { Err(Error::DamagedRow("stamp")) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::Keyspace;

    #[test]
    fn a_row_needs_its_histories_in_order_and_each_once() {
        let is_accepted = |fields: [&str; 2]| {
            // No set, and one add of 1.
            let history = (None::<StampRef>, 1_u64, 1_i64);
            let histories = applyonce_audit::codec::encode(&fields.map(|field| (field, history)));
            let row = Row { histories: &histories, ..Row::default() };
            check_row(&mut Version(0), &Keyspace::Records.build_key("t", b"k"), &row).is_ok()
        };
        assert_eq!([["a", "b"], ["b", "a"], ["a", "a"]].map(is_accepted), [true, false, false]);
    }
}
