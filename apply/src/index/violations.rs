//! Listing the duplicates in a unique index.

use std::fmt;

use applyonce_audit::Value;
use applyonce_engine::{Cursor, KeyRange};

use super::encoding::has_null;
use super::entry::Entry;
use super::reader::IndexReader;
use crate::error::Result;

/// Records that have equal values in a unique index.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Violation {
    /// The value of each of the index's fields, as the first record spells it.
    pub values: Vec<Value<'static>>,
    /// The records' keys in byte order, up to [`MAX_KEYS`](Self::MAX_KEYS). A lookup of `values`
    /// yields them all.
    pub keys: Vec<Vec<u8>>,
    /// How many records have the values: 2 or more.
    pub record_count: u64,
}

impl Violation {
    /// The most keys that a violation lists.
    pub const MAX_KEYS: usize = 1000;
}

/// An iterator over the violations of a unique index, in the same order on every replica. It reads
/// all of the index's entries, but only the records that share a value. It ends after an error.
#[must_use]
pub struct Violations<'a> {
    reader: IndexReader<'a>,
    cursor: Cursor,
    /// The first entry of the next value, if it has been read.
    lookahead: Option<Entry>,
    /// An entry of the last violation yielded.
    position: Option<Entry>,
    has_failed: bool,
}

impl<'a> Violations<'a> {
    pub(crate) fn new(reader: IndexReader<'a>) -> Result<Self> {
        let definition = &reader.index.definition;
        if !definition.is_unique {
            return Err(definition.build_error("it is not unique, so it has no violations"));
        }
        let cursor = Cursor::forward(reader.index.build_range(&[]));
        Ok(Self { reader, cursor, lookahead: None, position: None, has_failed: false })
    }

    /// Resumes after the [position](Self::get_position) of an earlier iterator.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidIndex`](crate::Error::InvalidIndex) if `position` is malformed.
    pub fn after(mut self, position: &[u8]) -> Result<Self> {
        let index = &self.reader.index;
        let entry = Entry::decode_position(index, position)?;
        let next_value = KeyRange::prefix(entry.get_value_prefix()).end.unwrap_or_default();
        self.cursor = Cursor::forward(index.build_range(&[]).at_least(&next_value));
        self.lookahead = None;
        self.position = Some(entry);
        Ok(self)
    }

    /// The position of the last violation yielded, for [`after`](Self::after).
    pub fn get_position(&self) -> Option<Vec<u8>> {
        self.position.as_ref().map(Entry::encode_position)
    }

    fn read_violation(&mut self) -> Result<Option<Violation>> {
        if self.lookahead.is_none() {
            self.lookahead = self.reader.read_entry(&mut self.cursor)?;
        }
        while let Some(first) = self.lookahead.take() {
            let Some(second) = self.read_duplicate(&first)? else { continue };
            let mut violation = Violation { values: Vec::new(), keys: Vec::new(), record_count: 0 };
            self.include(&mut violation, &first)?;
            self.include(&mut violation, &second)?;
            while let Some(entry) = self.read_duplicate(&first)? {
                self.include(&mut violation, &entry)?;
            }
            if violation.record_count > 1 {
                self.position = Some(first);
                return Ok(Some(violation));
            }
        }
        Ok(None)
    }

    /// The next entry, if it has the value of `first`. Another becomes the lookahead.
    fn read_duplicate(&mut self, first: &Entry) -> Result<Option<Entry>> {
        self.lookahead = self.reader.read_entry(&mut self.cursor)?;
        Ok(self.lookahead.take_if(|entry| entry.get_value_prefix() == first.get_value_prefix()))
    }

    fn include(&self, violation: &mut Violation, entry: &Entry) -> Result<()> {
        let fields = &self.reader.index.definition.fields;
        let Some((record, _)) = self.reader.resolve(entry)? else { return Ok(()) };
        if has_null(fields, &record) {
            return Ok(());
        }
        if violation.record_count == 0 {
            let values = fields.iter().filter_map(|field| record.field(field));
            violation.values = values.map(Value::into_owned).collect();
        }
        if violation.keys.len() < Violation::MAX_KEYS {
            violation.keys.push(record.key().into());
        }
        violation.record_count += 1;
        Ok(())
    }
}

impl Iterator for Violations<'_> {
    type Item = Result<Violation>;

    fn next(&mut self) -> Option<Result<Violation>> {
        if self.has_failed {
            return None;
        }
        let item = self.read_violation();
        self.has_failed = item.is_err();
        item.transpose()
    }
}

impl fmt::Debug for Violations<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = &self.reader.index.definition.name;
        f.debug_struct("Violations").field("index", name).finish_non_exhaustive()
    }
}
