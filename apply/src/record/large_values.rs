//! Loading a record's large values on first use.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use applyonce_audit::{Fields, FieldsRef, Value};

use super::Record;
use super::value_reader::ValueReader;
use crate::error::{Error, Result};
use crate::merge::{Row, replace_field_values};
use crate::model::{ValueReference, do_values_match};
use crate::storage::{ValueFiles, ValuePin};

thread_local! {
    /// The last error that an accessor without a `Result` has returned as `None`.
    static HIDDEN_FAILURE: Cell<Option<Box<Error>>> = const { Cell::new(None) };
}

/// Fails if such an accessor has failed on this thread since the last call. A commit calls it, as a
/// hook, an index or a write closure may have taken the `None` for a missing field.
#[inline]
pub fn check_value_reads() -> Result<()> {
    match HIDDEN_FAILURE.try_with(Cell::take) {
        Ok(Some(error)) => Err(*error),
        _ => Ok(()),
    }
}

/// Logs the error of `result`, and saves it for [`check_value_reads`].
#[inline]
pub(super) fn hide_failure<T>(result: Result<Option<T>>) -> Option<T> {
    result.unwrap_or_else(|error| {
        tracing::error!(%error, "a large value could not be read");
        let _ = HIDDEN_FAILURE.try_with(|failure| failure.set(Some(error.into())));
        None
    })
}

/// The large values of one record, and what has been loaded of them.
pub(super) struct LargeValues {
    files: Arc<ValueFiles>,
    /// In order of id.
    values: Vec<(ValuePin, OnceLock<Value<'static>>)>,
    /// The resolved lists, or `None` for one without references.
    fields: OnceLock<Option<Fields>>,
    fill: OnceLock<Option<Fields>>,
}

impl LargeValues {
    /// Pins the values that `row` refers to. Returns `None` if there are none.
    #[inline]
    pub fn from_row(files: &Arc<ValueFiles>, row: &Row) -> Option<Arc<Self>> {
        if !files.is_used() {
            return None;
        }
        let references = row.list_references();
        if references.is_empty() {
            return None;
        }
        let pins = references.into_iter().map(|reference| files.pin(reference));
        Some(Arc::new(Self {
            files: Arc::clone(files),
            values: pins.map(|pin| (pin, OnceLock::new())).collect(),
            fields: OnceLock::new(),
            fill: OnceLock::new(),
        }))
    }

    pub fn get_size_bytes(&self) -> usize {
        self.values.iter().map(|(pin, _)| pin.reference.size_bytes as usize).sum()
    }

    fn find_value(&self, value: &Value) -> Option<&(ValuePin, OnceLock<Value<'static>>)> {
        let id = ValueReference::from_value(value)?.id;
        let index = self.values.binary_search_by_key(&id.0, |(pin, _)| pin.reference.id.0).ok()?;
        Some(&self.values[index])
    }

    fn resolve_value<'a>(&'a self, value: Value<'a>) -> Result<Value<'a>> {
        let Some((pin, cache)) = self.find_value(&value) else { return Ok(value) };
        Ok(match get_or_load(cache, || self.files.load(&pin.reference))? {
            Value::Bytes(bytes) => Value::Bytes((&**bytes).into()),
            Value::Json(text) => Value::Json((&**text).into()),
            Value::Int(number) => Value::Int(*number),
        })
    }

    fn resolve_fields<'a>(
        &self,
        fields: FieldsRef<'a>,
        cache: &'a OnceLock<Option<Fields>>,
    ) -> Result<FieldsRef<'a>> {
        let load = || replace_field_values(fields, &mut |value: &Value| self.files.resolve(value));
        Ok(get_or_load(cache, load)?.as_ref().map_or(fields, Fields::as_ref))
    }
}

fn get_or_load<T>(cache: &OnceLock<T>, load: impl FnOnce() -> Result<T>) -> Result<&T> {
    if let Some(cached) = cache.get() {
        return Ok(cached);
    }
    let loaded = load()?;
    Ok(cache.get_or_init(|| loaded))
}

impl Record {
    /// As [`fields`](Self::fields), and reports a large value that cannot be read.
    ///
    /// # Errors
    ///
    /// [`Error::ValueUnavailable`], [`Error::DamagedValue`] or [`Error::Io`].
    #[inline]
    pub fn try_fields(&self) -> Result<Option<FieldsRef<'_>>> {
        match (self.get_stored_fields(), &self.large_values) {
            (Some(fields), Some(large)) => large.resolve_fields(fields, &large.fields).map(Some),
            (fields, _) => Ok(fields),
        }
    }

    /// As [`field`](Self::field), and reports a large value that cannot be read.
    ///
    /// # Errors
    ///
    /// As [`try_fields`](Self::try_fields).
    #[inline]
    pub fn try_field(&self, name: &str) -> Result<Option<Value<'_>>> {
        match (self.get_stored_field(name), &self.large_values) {
            (Some(value), Some(large)) => large.resolve_value(value).map(Some),
            (value, _) => Ok(value),
        }
    }

    /// As [`filled`](Self::filled), and reports a large value that cannot be read.
    ///
    /// # Errors
    ///
    /// As [`try_fields`](Self::try_fields).
    pub fn try_filled(&self) -> Result<Option<FieldsRef<'_>>> {
        match (self.row().fill.filter(|_| self.exists()), &self.large_values) {
            (Some(fill), Some(large)) => large.resolve_fields(fill, &large.fill).map(Some),
            (fill, _) => Ok(fill),
        }
    }

    /// The names of its [`fields`](Self::fields), in byte order. It reads no large value.
    pub fn field_names(&self) -> impl Iterator<Item = &str> {
        self.get_stored_fields().unwrap_or_default().iter().map(|(name, _)| name)
    }

    /// A stream of one of its [`fields`](Self::fields): the bytes, or the JSON text of any other
    /// value. It does no I/O until it is read.
    pub fn open_field(&self, name: &str) -> Option<ValueReader> {
        Some(self.open_value(&self.get_stored_field(name)?))
    }

    /// The name and the [stream](Self::open_field) of each field, in byte order of the names.
    pub fn open_fields(&self) -> impl Iterator<Item = (&str, ValueReader)> {
        let fields = self.get_stored_fields().unwrap_or_default();
        fields.iter().map(|(name, value)| (name, self.open_value(&value)))
    }

    fn open_value(&self, value: &Value) -> ValueReader {
        match self.large_values.as_ref().and_then(|large| large.find_value(value)) {
            Some((pin, _)) => ValueReader::from_file(pin.clone()),
            None => ValueReader::from_inline(value),
        }
    }

    /// Whether it refers to a value that is stored outside its row.
    pub(crate) fn has_large_values(&self) -> bool {
        self.large_values.is_some()
    }

    #[inline]
    fn get_stored_field(&self, name: &str) -> Option<Value<'_>> {
        self.get_stored_fields()?.get(name)
    }

    /// Whether the two have the same values or references for `names`.
    pub(crate) fn has_same_stored_fields(&self, other: &Self, names: &[String]) -> bool {
        names.iter().all(|name| self.get_stored_field(name) == other.get_stored_field(name))
    }

    /// Whether the two have equal fields. It reads a large value only if the other record has one
    /// with the same checksum elsewhere.
    #[inline]
    pub(super) fn has_same_fields(&self, other: &Self) -> bool {
        let (left, right) = (self.get_stored_fields(), other.get_stored_fields());
        if left == right {
            return true;
        }
        let Some((left, right)) = left.zip(right) else { return false };
        if !self.has_large_values() && !other.has_large_values() {
            return false;
        }
        let mut pairs = left.iter().zip(right.iter());
        self.field_names().eq(other.field_names())
            && pairs.all(|((_, left), (_, right))| do_values_match(Some(&left), Some(&right)))
            && left.iter().zip(right.iter()).all(|((name, left), (_, right))| {
                left == right || self.has_same_content(other, name)
            })
    }

    /// A value that cannot be read differs from all, so that a put can replace a damaged one.
    fn has_same_content(&self, other: &Self, name: &str) -> bool {
        matches!((self.try_field(name), other.try_field(name)), (Ok(left), Ok(right)) if left == right)
    }
}
