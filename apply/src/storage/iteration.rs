//! Iterating over rows, and merge-joining two ordered sequences of them.

use std::cmp::Ordering;

use applyonce_engine::{Cursor, KeyRange, Rows};

use super::keys::{Key, Keyspace};
use crate::error::Result;
use crate::storage::keys;

pub fn for_each_row(
    rows: &impl Rows,
    range: KeyRange,
    mut visit: impl FnMut(&[u8], &[u8]) -> Result<()>,
) -> Result<()> {
    let mut cursor = Cursor::forward(range);
    while let Some((key, value)) = cursor.next(rows)? {
        visit(key, value)?;
    }
    Ok(())
}

pub fn has_row(rows: &impl Rows, range: KeyRange) -> Result<bool> {
    Ok(Cursor::forward(range).with_expected_rows(1).next(rows)?.is_some())
}

/// A record key with an associated value.
pub type Keyed<T> = Result<(Key, T)>;

/// The rows of `keyspace`, each under the key of its record.
pub fn scan_by_record(rows: impl Rows, keyspace: Keyspace) -> impl Iterator<Item = Keyed<Vec<u8>>> {
    let mut cursor = Cursor::forward(keyspace.full_range());
    std::iter::from_fn(move || {
        let row = cursor.next(&rows).transpose()?;
        Some(match row {
            Ok((key, value)) => Ok((keys::with_keyspace(key, Keyspace::Records), value.to_vec())),
            Err(error) => Err(error.into()),
        })
    })
}

/// A full outer join of two sequences that are ordered by key. It ends after an error.
pub fn merge_join<A, B>(
    left: impl Iterator<Item = Keyed<A>>,
    right: impl Iterator<Item = Keyed<B>>,
) -> impl Iterator<Item = Keyed<(Option<A>, Option<B>)>> {
    let mut left = left.peekable();
    let mut right = right.peekable();
    let mut has_failed = false;
    std::iter::from_fn(move || {
        let order = match (left.peek(), right.peek()) {
            _ if has_failed => return None,
            (Some(Ok((left_key, _))), Some(Ok((right_key, _)))) => left_key.cmp(right_key),
            (Some(Err(error)), _) | (_, Some(Err(error))) => {
                has_failed = true;
                return Some(Err(error.clone()));
            }
            (Some(_), None) => Ordering::Less,
            (None, _) => Ordering::Greater,
        };
        let left_entry = if order.is_le() { left.next() } else { None };
        let right_entry = if order.is_ge() { right.next() } else { None };
        let (left_key, left_value) = left_entry.and_then(Result::ok).unzip();
        let (right_key, right_value) = right_entry.and_then(Result::ok).unzip();
        Some(Ok((left_key.or(right_key)?, (left_value, right_value))))
    })
}
