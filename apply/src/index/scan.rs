//! Iterating over the records of an index.

use std::fmt;
use std::ops::{Bound, RangeBounds};

use applyonce_audit::Value;
use applyonce_engine::{Cursor, Direction, KeyRange};

use super::catalog::KEY_PREFIX_BYTES;
use super::definition::Index;
use super::encoding::{append_value, build_prefix_range, build_type_range, encode_value};
use super::entry::{Entry, INLINE_BYTES};
use super::long_values::LongValueGroup;
use super::reader::IndexReader;
use crate::error::{Error, Result};
use crate::record::Record;

/// A record, with its [position](IndexScan::get_position) in an index.
pub type PositionedRecord = (Record, Vec<u8>);

/// An iterator over the records of an index, in order of their values and then of their keys.
/// Narrow or reverse it before the first call to `next`. It ends after an error.
///
/// ```
/// # use applyonce::{fields, index::Index};
/// # let directory = tempfile::tempdir()?;
/// # let store = applyonce::Store::builder(&directory).open()?;
/// store.create_index(Index::new("by_city_and_age", "users", ["city", "age"]))?;
/// for (name, age) in [("ada", 36), ("bob", 9), ("eve", 101)] {
///     store.write(|tx| tx.put("users", name, fields! { "city": "Oslo", "age": age }))?;
/// }
///
/// let mut adults = store.view().index("by_city_and_age")?.equal("Oslo").range(18..).reverse();
/// assert_eq!(adults.next().ok_or("no adult")??.key(), b"eve");
/// assert_eq!(adults.count(), 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use]
pub struct IndexScan<'a> {
    reader: IndexReader<'a>,
    /// The sort key of the leading fields that [`equal`](Self::equal) has fixed, and their count.
    equal_key: Vec<u8>,
    equal_count: usize,
    /// The sort keys that the field after those may have.
    next_field: Option<KeyRange>,
    direction: Direction,
    /// How many more records it may yield; `None` for no limit.
    remaining: Option<usize>,
    /// The entry of the last record yielded, or the one given to [`after`](Self::after).
    position: Option<Entry>,
    /// The error of an invalid argument, which `next` reports.
    error: Option<Error>,
    iteration: Option<Iteration>,
}

struct Iteration {
    cursor: Cursor,
    entry_keys: KeyRange,
    /// The whole sort keys, with record keys, that the scan accepts.
    bounds: KeyRange,
    group: Option<LongValueGroup>,
}

impl<'a> IndexScan<'a> {
    pub(crate) fn new(reader: IndexReader<'a>) -> Self {
        Self {
            reader,
            equal_key: Vec::new(),
            equal_count: 0,
            next_field: None,
            direction: Direction::Forward,
            remaining: None,
            position: None,
            error: None,
            iteration: None,
        }
    }

    /// The index's definition.
    pub fn definition(&self) -> &Index {
        &self.reader.index.definition
    }

    /// Keeps the records whose first field equals `value`. Each further call fixes the next field.
    pub fn equal<'v>(mut self, value: impl Into<Value<'v>>) -> Self {
        append_value(&mut self.equal_key, &value.into());
        self.equal_count += 1;
        self
    }

    /// Keeps the records in which the field after the [`equal`](Self::equal) ones is in `range`.
    /// A range with one bound holds only values of that bound's type, so `..18` holds no null.
    pub fn range<'v, V: Clone + Into<Value<'v>>>(self, range: impl RangeBounds<V>) -> Self {
        let encode = |value: &V| encode_value(&value.clone().into());
        let skip_equal = |sort_key: &[u8]| KeyRange::prefix(sort_key).end.unwrap_or_default();
        let start = range.start_bound().map(encode);
        let end = range.end_bound().map(encode);
        let mut sort_keys = match (&start, &end) {
            (Bound::Unbounded, Bound::Included(only) | Bound::Excluded(only))
            | (Bound::Included(only) | Bound::Excluded(only), Bound::Unbounded) => {
                build_type_range(only)
            }
            _ => KeyRange::default(),
        };
        sort_keys = match start {
            Bound::Included(sort_key) => sort_keys.at_least(&sort_key),
            Bound::Excluded(sort_key) => sort_keys.at_least(&skip_equal(&sort_key)),
            Bound::Unbounded => sort_keys,
        };
        sort_keys = match end {
            Bound::Included(sort_key) => sort_keys.below(&skip_equal(&sort_key)),
            Bound::Excluded(sort_key) => sort_keys.below(&sort_key),
            Bound::Unbounded => sort_keys,
        };
        self.narrow_next_field(sort_keys)
    }

    /// Keeps the records in which the field after the [`equal`](Self::equal) ones begins with
    /// `prefix`, which is a string or bytes.
    pub fn prefix<'v>(mut self, prefix: impl Into<Value<'v>>) -> Self {
        let Some(sort_keys) = build_prefix_range(&prefix.into()) else {
            self.error = Some(self.definition().build_error("a prefix must be a string or bytes"));
            return self;
        };
        self.narrow_next_field(sort_keys)
    }

    /// Iterates in descending order.
    pub fn reverse(mut self) -> Self {
        self.direction = Direction::Reverse;
        self
    }

    /// As [`Iterator::take`], but it also limits the read-ahead.
    pub fn take(mut self, count: usize) -> Self {
        self.remaining = Some(self.remaining.map_or(count, |remaining| remaining.min(count)));
        self
    }

    /// Resumes after the [position](Self::get_position) of an earlier scan, which may have had
    /// another view.
    pub fn after(mut self, position: &[u8]) -> Self {
        match Entry::decode_position(&self.reader.index, position) {
            Ok(entry) => self.position = Some(entry),
            Err(error) => self.error = Some(error),
        }
        self
    }

    /// The position of the last record yielded, for [`after`](Self::after). It is under 2 KiB, and
    /// contains the record's key and indexed values.
    pub fn get_position(&self) -> Option<Vec<u8>> {
        self.position.as_ref().map(Entry::encode_position)
    }

    /// Yields each record with its [position](Self::get_position).
    pub fn with_positions(mut self) -> impl Iterator<Item = Result<PositionedRecord>> + Send {
        std::iter::from_fn(move || {
            let record = self.next()?;
            Some(record.map(|record| (record, self.get_position().unwrap_or_default())))
        })
    }

    fn narrow_next_field(mut self, KeyRange { start, end }: KeyRange) -> Self {
        let narrowed = self.next_field.take().unwrap_or_default().at_least(&start);
        self.next_field = Some(match end {
            Some(end) => narrowed.below(&end),
            None => narrowed,
        });
        self
    }

    /// Whether all fields are fixed, so that the entries are stored in scan order even if they are
    /// abbreviated.
    fn is_lookup(&self) -> bool {
        self.equal_count == self.definition().fields.len()
    }

    fn start_iteration(&self) -> Result<Iteration> {
        let field_count = self.definition().fields.len();
        let constrained_count = self.equal_count + usize::from(self.next_field.is_some());
        if constrained_count > field_count {
            return Err(self.definition().build_error(format!(
                "the scan constrains {constrained_count} fields, and the index has {field_count}"
            )));
        }
        let mut bounds = KeyRange::prefix(&self.equal_key);
        if let Some(KeyRange { start, end }) = &self.next_field {
            bounds = bounds.at_least(&[&self.equal_key[..], start].concat());
            if let Some(end) = end {
                bounds = bounds.below(&[&self.equal_key[..], end].concat());
            }
        }
        let mut entry_keys = self.find_entry_keys(&bounds);

        match &self.position {
            None => {}
            Some(position) if position.is_abbreviated() && !self.is_lookup() => {
                // If no record has that value any more, the whole group is read again.
                if let Some(mut whole_key) = self.find_whole_sort_key(position)? {
                    whole_key.extend_from_slice(position.get_record_key());
                    bounds = self.skip_through(bounds, &whole_key);
                }
                let group_keys = build_group_range(position);
                entry_keys = match self.direction {
                    Direction::Forward => entry_keys.at_least(&group_keys.start),
                    Direction::Reverse => entry_keys.below(&group_keys.end.unwrap_or_default()),
                };
            }
            Some(position) => entry_keys = self.skip_through(entry_keys, &position.key),
        }
        let mut cursor = Cursor::new(entry_keys.clone(), self.direction);
        if let Some(row_count) = self.remaining {
            cursor = cursor.with_expected_rows(row_count);
        }
        Ok(Iteration { cursor, entry_keys, bounds, group: None })
    }

    /// The keys of the entries within `bounds`, and of the rest of their groups of long values.
    fn find_entry_keys(&self, bounds: &KeyRange) -> KeyRange {
        let index = &self.reader.index;
        if self.is_lookup() {
            return KeyRange::prefix(&Entry::new(index, &self.equal_key, &[]).key);
        }
        let start = bounds.start.get(..INLINE_BYTES).unwrap_or(&bounds.start);
        let end = match &bounds.end {
            None => index.build_range(&[]).end,
            Some(end) if end.len() > INLINE_BYTES => index.build_range(&end[..INLINE_BYTES]).end,
            Some(end) => Some(index.build_key(end)),
        };
        KeyRange { start: index.build_key(start), end }
    }

    fn find_whole_sort_key(&self, abbreviated: &Entry) -> Result<Option<Vec<u8>>> {
        let mut cursor = Cursor::forward(KeyRange::prefix(abbreviated.get_value_prefix()));
        while let Some(entry) = self.reader.read_entry(&mut cursor)? {
            if let Some((_, sort_key)) = self.reader.resolve(&entry)? {
                return Ok(Some(sort_key));
            }
        }
        Ok(None)
    }

    /// The part of `range` that follows `key` in scan order.
    fn skip_through(&self, range: KeyRange, key: &[u8]) -> KeyRange {
        match self.direction {
            Direction::Forward => range.above(key),
            Direction::Reverse => range.below(key),
        }
    }

    fn read_entry(&self, iteration: &mut Iteration) -> Result<Option<Entry>> {
        loop {
            if let Some(group) = &mut iteration.group {
                match group.read_next(&self.reader)? {
                    Some(entry) => return Ok(Some(entry)),
                    None => iteration.group = None,
                }
            }
            let group_keys = match self.reader.read_entry(&mut iteration.cursor)? {
                Some(entry) if entry.is_abbreviated() && !self.is_lookup() => {
                    build_group_range(&entry)
                }
                entry => return Ok(entry),
            };
            let entry_keys = iteration.entry_keys.clone();
            let after_group = match self.direction {
                Direction::Forward => {
                    entry_keys.at_least(group_keys.end.as_deref().unwrap_or_default())
                }
                Direction::Reverse => entry_keys.below(&group_keys.start),
            };
            iteration.cursor = Cursor::new(after_group, self.direction);
            iteration.group =
                Some(LongValueGroup::new(group_keys, iteration.bounds.clone(), self.direction));
        }
    }

    fn read_record(&mut self) -> Result<Option<Record>> {
        let mut iteration = match self.iteration.take() {
            Some(iteration) => iteration,
            None => self.start_iteration()?,
        };
        let mut found = None;
        while let Some(entry) = self.read_entry(&mut iteration)? {
            // The comparison excludes a long value that only has the same hash.
            if let Some((record, sort_key)) = self.reader.resolve(&entry)?
                && sort_key.starts_with(&self.equal_key)
            {
                self.position = Some(entry);
                found = Some(record);
                break;
            }
        }
        self.iteration = Some(iteration);
        Ok(found)
    }
}

/// The keys of the entries that have the inline bytes of `abbreviated`.
fn build_group_range(abbreviated: &Entry) -> KeyRange {
    KeyRange::prefix(&abbreviated.key[..KEY_PREFIX_BYTES + INLINE_BYTES])
}

impl Iterator for IndexScan<'_> {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Result<Record>> {
        if self.remaining == Some(0) {
            return None;
        }
        let item = match self.error.take() {
            Some(error) => Err(error),
            None => self.read_record(),
        };
        self.remaining =
            if item.is_ok() { self.remaining.map(|remaining| remaining - 1) } else { Some(0) };
        item.transpose()
    }
}

impl fmt::Debug for IndexScan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("IndexScan").field("index", &self.definition().name).finish_non_exhaustive()
    }
}
