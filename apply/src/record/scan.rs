//! Iterating over a range of records or of a host's rows.

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::sync::Arc;

use applyonce_engine::{Cursor, Direction, KeyRange, Rows};

use super::{ExpiryBound, LocalNode, Record};
use crate::error::Result;
use crate::storage::{Key, Keyspace, keys};

type Decode<'a, T> = dyn Fn(&[u8], &[u8]) -> Result<Option<T>> + Send + Sync + 'a;

/// An iterator over records or hook rows, in byte order of their keys. Narrow or reverse it before
/// the first call to `next`. It reads in small batches, and ends after an error.
pub struct Scan<'a, T> {
    rows: Box<dyn Rows + Send + Sync + 'a>,
    /// The prefix that turns a caller's key into an engine key.
    key_prefix: Key,
    range: KeyRange,
    direction: Direction,
    /// How many more items it may yield; `None` for no limit.
    remaining: Option<usize>,
    cursor: Option<Cursor>,
    decode: Box<Decode<'a, T>>,
}

impl<'a> Scan<'a, Record> {
    /// The records that exist, in one table or in all.
    pub(crate) fn records(
        rows: impl Rows + Send + Sync + 'a,
        node: Arc<LocalNode>,
        table: Option<&str>,
        now: impl ExpiryBound + Send + Sync + 'a,
    ) -> Self {
        let key_prefix = match table {
            Some(table) => Keyspace::Records.build_key(table, &[]),
            None => Key::from([Keyspace::Records as u8]),
        };
        Self::new(rows, key_prefix, move |key, row| {
            Ok(Some(Record::new(&node, key, Some(row.to_vec()), &now)?).filter(Record::exists))
        })
    }

    /// Keeps the records of the tables that sort after `table`.
    pub(crate) fn after_table(mut self, table: &str) -> Self {
        let table_end = Keyspace::Records.name_range(table).end.unwrap_or_default();
        self.range = self.range.at_least(&table_end);
        self
    }
}

impl<'a> Scan<'a, (Vec<u8>, Vec<u8>)> {
    pub(crate) fn new_raw(
        rows: impl Rows + Send + Sync + 'a,
        keyspace: Keyspace,
        name: &str,
    ) -> Self {
        Self::new(rows, keyspace.build_key(name, &[]), |key, value| {
            Ok(Some((keys::get_suffix(key).to_vec(), value.to_vec())))
        })
    }
}

impl<'a, T> Scan<'a, T> {
    pub(crate) fn new(
        rows: impl Rows + Send + Sync + 'a,
        key_prefix: Key,
        decode: impl Fn(&[u8], &[u8]) -> Result<Option<T>> + Send + Sync + 'a,
    ) -> Self {
        let rows = Box::new(rows);
        let range = KeyRange::prefix(&key_prefix);
        let decode = Box::new(decode);
        Self {
            rows,
            key_prefix,
            range,
            direction: Direction::Forward,
            remaining: None,
            cursor: None,
            decode,
        }
    }

    /// Keeps the keys that begin with `prefix`.
    pub fn prefix(mut self, prefix: impl AsRef<[u8]>) -> Self {
        let KeyRange { start, end } =
            KeyRange::prefix(&[&self.key_prefix, prefix.as_ref()].concat());
        self.range = self.range.at_least(&start).below(&end.unwrap_or_default());
        self
    }

    /// Keeps the keys in `range`.
    pub fn range<K: AsRef<[u8]>>(mut self, range: impl RangeBounds<K>) -> Self {
        let to_engine_key = |key: &K| [&self.key_prefix, key.as_ref()].concat();
        let start = range.start_bound().map(to_engine_key);
        let end = range.end_bound().map(to_engine_key);
        self.range = match start {
            Bound::Included(key) => self.range.at_least(&key),
            Bound::Excluded(key) => self.range.above(&key),
            Bound::Unbounded => self.range,
        };
        self.range = match end {
            Bound::Included(key) => self.range.at_most(&key),
            Bound::Excluded(key) => self.range.below(&key),
            Bound::Unbounded => self.range,
        };
        self
    }

    /// Iterates in descending key order.
    pub fn reverse(mut self) -> Self {
        self.direction = Direction::Reverse;
        self
    }

    /// As [`Iterator::take`], but it also limits the read-ahead.
    pub fn take(mut self, count: usize) -> Self {
        self.remaining = Some(self.remaining.map_or(count, |remaining| remaining.min(count)));
        self
    }

    fn read_next(&mut self) -> Result<Option<T>> {
        let cursor = self.cursor.get_or_insert_with(|| {
            let cursor = Cursor::new(std::mem::take(&mut self.range), self.direction);
            match self.remaining {
                Some(row_count) => cursor.with_expected_rows(row_count),
                None => cursor,
            }
        });
        while let Some((key, value)) = cursor.next(&*self.rows)? {
            if let Some(item) = (self.decode)(key, value)? {
                return Ok(Some(item));
            }
        }
        Ok(None)
    }
}

impl<T> fmt::Debug for Scan<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Scan").field("remaining", &self.remaining).finish_non_exhaustive()
    }
}
impl<T> Iterator for Scan<'_, T> {
    type Item = Result<T>;

    fn next(&mut self) -> Option<Result<T>> {
        if self.remaining == Some(0) {
            return None;
        }
        let item = self.read_next();
        self.remaining =
            if item.is_ok() { self.remaining.map(|remaining| remaining - 1) } else { Some(0) };
        item.transpose()
    }
}
