//! A record as readers and hooks see it.

mod expiry_bound;
mod large_values;
mod scan;
mod value_reader;

pub use expiry_bound::{ExpiryBound, HookTime, ViewTime};
pub use large_values::check_value_reads;
pub use scan::Scan;
pub use value_reader::ValueReader;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use applyonce_audit::{FieldsRef, ResidencyRef, Stamp, Value, Version};
use applyonce_engine::Rows;

use self::large_values::{LargeValues, hide_failure};
use crate::error::{Error, Result};
use crate::merge::Row;
use crate::model::State;
use crate::storage::{Key, ValueFiles, keys, read_row};

/// Identifies one state of one record on this node: a hash that every write to it changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Revision(pub u64);

/// What a store needs to turn a row into a [`Record`].
pub struct LocalNode {
    pub name: Arc<str>,
    pub values: Arc<ValueFiles>,
}

/// One key as a read found it.
///
/// A large value is read from its file when it is first used, and is not collected while the record
/// exists. That read fails if the file is damaged, or a purge has erased the value. Then
/// [`try_field`](Self::try_field) and [`try_fields`](Self::try_fields) return the error. The
/// accessors without a `Result` log it and return `None`; in a hook or write closure, they also
/// make the commit fail with it.
#[derive(Clone)]
pub struct Record {
    /// The table's name, then the key.
    table_and_key: Key,
    table_bytes: usize,
    state: State,
    row: Option<Vec<u8>>,
    /// The offset of the fields in `row`, so that most readers need not decode it again.
    fields_offset: usize,
    large_values: Option<Arc<LargeValues>>,
}

impl Record {
    /// The record that `node` sees in the row stored under `key`, at the time `now`.
    pub(crate) fn new(
        node: &LocalNode,
        key: &[u8],
        row: Option<Vec<u8>>,
        now: &impl ExpiryBound,
    ) -> Result<Self> {
        let (decoded, fields_offset) = Row::decode_with_offset(row.as_deref())
            .map_err(|error| keys::add_table_context(error, key))?;
        let is_expired = match decoded.expires_at() {
            Some(expires_at) => now.has_reached(expires_at, key)?,
            None => false,
        };
        let state = match decoded.state() {
            _ if is_expired => State::Expired,
            state if state.exists() && !decoded.residency.includes(&node.name) => State::Relocated,
            State::Live if !decoded.gaps().is_empty() => State::Stub,
            state => state,
        };
        let (table_and_key, table_bytes) =
            keys::decode_joined(key).ok_or(Error::DamagedRow("record key"))?;
        let large_values = LargeValues::from_row(&node.values, &decoded);
        Ok(Self { table_and_key, table_bytes, state, row, fields_offset, large_values })
    }

    /// The record in a row whose state was evaluated earlier.
    pub(crate) fn with_state(
        node: &LocalNode,
        key: &[u8],
        row: Option<Vec<u8>>,
        state: State,
    ) -> Result<Self> {
        Ok(Self { state, ..Self::new(node, key, row, &Version(0))? })
    }

    /// Its row for a change entry, which has only the values that [`fields`](Self::fields) shows.
    pub(crate) fn get_image_row(&self) -> Option<Cow<'_, [u8]>> {
        let stored = self.row.as_deref()?;
        let row = self.row();
        if self.state != State::Relocated && row.is_plain() {
            return Some(stored.into());
        }
        let are_stub_fields = self.state == State::Relocated || self.lacks_body();
        let fields = self.get_stored_fields().unwrap_or_default();
        Some(row.encode_image(fields, row.gaps(), are_stub_fields).into())
    }

    /// Its size in memory, once its large values are loaded.
    pub(crate) fn get_heap_bytes(&self) -> usize {
        let value_bytes = self.large_values.as_ref().map_or(0, |large| large.get_size_bytes());
        self.table_and_key.len() + self.row.as_ref().map_or(0, Vec::len) + value_bytes
    }

    pub(crate) fn read(
        rows: &impl Rows,
        node: &LocalNode,
        table: &str,
        key: &[u8],
        now: &impl ExpiryBound,
    ) -> Result<Self> {
        let key = keys::build_record_key(table, key)?;
        Self::new(node, &key, read_row(rows, &key)?, now)
    }

    pub(crate) fn row(&self) -> Row<'_> {
        // `new` has decoded it once.
        Row::decode(self.row.as_deref()).unwrap_or_default()
    }

    /// Its table.
    pub fn table(&self) -> &str {
        str::from_utf8(&self.table_and_key[..self.table_bytes]).unwrap_or_default()
    }

    /// Its key.
    pub fn key(&self) -> &[u8] {
        &self.table_and_key[self.table_bytes..]
    }

    /// Its state.
    pub fn state(&self) -> State {
        self.state
    }

    /// Whether it is live, a stub or relocated.
    pub fn exists(&self) -> bool {
        self.state.exists()
    }

    /// Its fields, if it exists. Where this node lacks the body or is outside the residency, they are
    /// only its table's [stub fields](crate::TableOptions::stub_fields); a relocated record
    /// without any has `None`. It loads all large values among them.
    pub fn fields(&self) -> Option<FieldsRef<'_>> {
        hide_failure(self.try_fields())
    }

    /// As [`fields`](Self::fields), with references in place of large values.
    #[inline]
    fn get_stored_fields(&self) -> Option<FieldsRef<'_>> {
        match self.state {
            State::Live => {}
            State::Stub if !self.lacks_body() => {}
            State::Stub => return Some(self.row().get_stub_fields().unwrap_or_default()),
            State::Relocated => {
                return self.row().get_stub_fields().filter(|stub| !stub.is_empty());
            }
            _ => return None,
        }
        let row = self.row.as_ref()?;
        FieldsRef::take(&mut &row[self.fields_offset..])
    }

    /// Whether this node lacks part of its body: that was evicted or dropped, or has only arrived
    /// as a projection.
    pub fn lacks_body(&self) -> bool {
        self.exists() && !self.row().gaps().is_empty()
    }

    /// One of its [`fields`](Self::fields). It loads no other large value.
    pub fn field(&self, name: &str) -> Option<Value<'_>> {
        hide_failure(self.try_field(name))
    }

    /// The body that [`Store::fill`](crate::Store::fill) cached for this stub.
    pub fn filled(&self) -> Option<FieldsRef<'_>> {
        hide_failure(self.try_filled())
    }

    /// The nodes that serve its body; empty if all do, or if it does not exist.
    pub fn residency(&self) -> ResidencyRef<'_> {
        if self.exists() { self.row().residency } else { ResidencyRef::default() }
    }

    /// The version at which it expires or has expired.
    pub fn expires_at(&self) -> Option<Version> {
        self.row().expires_at()
    }

    /// The stamp of its latest write. At or below the horizon, only the version may be left.
    pub fn stamp(&self) -> Option<Stamp> {
        self.row().stamp().map(Stamp::from)
    }

    /// Its revision. Every write that takes effect changes it, as does expiring, and collection may.
    pub fn revision(&self) -> Revision {
        let row = Row { fill: None, ..self.row() }.encode();
        Revision(xxhash_rust::xxh3::xxh3_64_with_seed(&row, (self.state == State::Expired).into()))
    }

    /// Whether a reader sees no difference between the two, so that hooks need not run.
    pub(crate) fn has_same_visible_state(&self, other: &Self) -> bool {
        if !self.exists() && !other.exists() {
            return true;
        }
        if self.state != other.state || !self.has_same_fields(other) {
            return false;
        }
        let (left, right) = (self.row(), other.row());
        (left.residency, left.expires_at()) == (right.residency, right.expires_at())
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Record")
            .field("table", &self.table())
            .field("key", &format_args!("\"{}\"", self.key().escape_ascii()))
            .field("state", &self.state)
            .field("fields", &self.try_fields().unwrap_or(self.get_stored_fields()))
            .field("residency", &self.residency())
            .field("expires_at", &self.expires_at())
            .finish()
    }
}
