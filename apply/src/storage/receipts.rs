//! The rows that hold the store's receipts, one for each interval of log keys.

use std::ops::RangeInclusive;

use applyonce_audit::{LogKey, Origin, Receipts, codec};
use applyonce_engine::{BufferWriter, Cursor, Direction, Rows};

use super::keys::Keyspace;
use crate::error::{Error, Result};
use crate::storage::{keys, metadata};

/// The first and last log key.
pub type Interval = (LogKey, LogKey);

pub fn set_receipt_row(
    buffer: &mut BufferWriter,
    origin: &str,
    first: LogKey,
    last: Option<LogKey>,
) -> Result<()> {
    let value = last.map(|last| codec::encode(&last));
    Ok(buffer.set(&keys::build_receipt_key(origin, first), value.as_deref())?)
}

pub fn decode_interval(key: &[u8], value: &[u8]) -> Result<Interval> {
    Ok((LogKey(keys::parse_number(key)?), metadata::decode(value, "receipt")?))
}

/// The origin and log keys of a receipt row.
pub fn decode_receipt(key: &[u8], value: &[u8]) -> Result<(Origin, RangeInclusive<LogKey>)> {
    let (origin, _) = keys::split_key(key).ok_or(Error::DamagedRow("receipt"))?;
    let (first, last) = decode_interval(key, value)?;
    Ok((origin.as_str().into(), first..=last))
}

pub fn iter_intervals(
    rows: &impl Rows,
) -> impl Iterator<Item = Result<(Origin, RangeInclusive<LogKey>)>> {
    let mut cursor = Cursor::forward(Keyspace::Receipts.full_range());
    let mut next =
        move || cursor.next(rows)?.map(|(key, value)| decode_receipt(key, value)).transpose();
    std::iter::from_fn(move || next().transpose())
}

/// All the receipts in `rows`.
pub fn read_receipts(rows: &impl Rows) -> Result<Receipts> {
    iter_intervals(rows).collect()
}

/// Whether `predicate` is true forevery origin that has a receipt in `rows`.
pub fn are_all_origins(rows: &impl Rows, predicate: impl Fn(&str) -> bool) -> Result<bool> {
    for interval in iter_intervals(rows) {
        let (origin, _) = interval?;
        if !predicate(&origin) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Whether `rows` has a receipt that `other` lacks.
pub fn has_more_receipts(rows: &impl Rows, other: &impl Rows) -> Result<bool> {
    for interval in iter_intervals(rows) {
        let (origin, keys) = interval?;
        if !has_receipts(other, &origin, keys)? {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether `rows` has a receipt forevery one of `keys`.
pub fn has_receipts(rows: &impl Rows, origin: &str, keys: RangeInclusive<LogKey>) -> Result<bool> {
    let known = find_interval_before(rows, origin, keys.start().next())?;
    Ok(known.is_some_and(|(_, last)| last >= *keys.end()))
}

/// The stored interval of `origin` that contains `log_key`.
pub fn find_receipt_interval(
    rows: &impl Rows,
    origin: &str,
    log_key: LogKey,
) -> Result<Option<RangeInclusive<LogKey>>> {
    let interval = find_interval_before(rows, origin, log_key.next())?;
    Ok(interval.map(|(first, last)| first..=last).filter(|keys| keys.contains(&log_key)))
}

/// The origin's last stored interval that begins below `log_key`.
pub fn find_interval_before(
    rows: &impl Rows,
    origin: &str,
    log_key: LogKey,
) -> Result<Option<Interval>> {
    let range =
        Keyspace::Receipts.name_range(origin).below(&keys::build_receipt_key(origin, log_key));
    Cursor::new(range, Direction::Reverse)
        .next(rows)?
        .map(|(key, value)| decode_interval(key, value))
        .transpose()
}
