//! The reference that replaces a large value in rows and log entries.
//!
//! It is a [`Value::Json`] whose text is not JSON. Validation therefore rejects it in every input,
//! and the merge treats it like any other value that is not a number.

use std::fmt;

use applyonce_audit::Value;
use xxhash_rust::xxh3::xxh3_128;

/// No shorter value is stored in a file. Every number is shorter, so arithmetic needs no I/O.
pub const MIN_LARGE_VALUE_BYTES: usize = 2 << 10;

const MARKER: char = '\0';

/// The name of a value file. No two values of a store share one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ValueId(pub u128);

impl ValueId {
    pub fn parse(text: &str) -> Option<Self> {
        let id = Self(u128::from_str_radix(text, 16).ok()?);
        (text.len() == 32).then_some(id)
    }
}

impl fmt::Display for ValueId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ValueReference {
    pub id: ValueId,
    /// Whether the file holds the text of a [`Value::Json`], and not a [`Value::Bytes`].
    pub is_json: bool,
    pub size_bytes: u64,
    /// The XXH3-128 of the file.
    pub checksum: u128,
}

impl ValueReference {
    /// The reference in `value`, if it is one.
    #[inline]
    pub fn from_value(value: &Value) -> Option<Self> {
        let Value::Json(text) = value else { return None };
        Self::parse(text.strip_prefix(MARKER)?)
    }

    fn parse(text: &str) -> Option<Self> {
        let (kind, text) = text.split_at_checked(1)?;
        let (id, text) = text.split_at_checked(32)?;
        let (checksum, size_bytes) = text.split_at_checked(32)?;
        let reference = Self {
            id: ValueId::parse(id)?,
            is_json: kind == "j",
            size_bytes: size_bytes.parse::<u32>().ok()?.into(),
            checksum: u128::from_str_radix(checksum, 16).ok()?,
        };
        let is_valid =
            matches!(kind, "b" | "j") && reference.size_bytes >= MIN_LARGE_VALUE_BYTES as u64;
        is_valid.then_some(reference)
    }

    pub fn to_value(self) -> Value<'static> {
        let Self { id, is_json, size_bytes, checksum } = self;
        let kind = if is_json { 'j' } else { 'b' };
        Value::Json(format!("{MARKER}{kind}{id}{checksum:032x}{size_bytes}").into())
    }

    /// Whether `value`, which may be a reference too, has this one's type, size and checksum.
    fn matches(&self, value: &Value) -> bool {
        if let Some(other) = Self::from_value(value) {
            return *self == Self { id: self.id, ..other };
        }
        let Some(content) = get_content(value) else { return false };
        self.is_json == matches!(value, Value::Json(_))
            && self.size_bytes == content.len() as u64
            && self.checksum == xxh3_128(content)
    }
}

/// The bytes that a file would hold for `value`.
pub fn get_content<'a>(value: &'a Value) -> Option<&'a [u8]> {
    match value {
        Value::Bytes(bytes) => Some(bytes),
        Value::Json(text) => Some(text.as_bytes()),
        Value::Int(_) => None,
    }
}

/// Compares two values without I/O. A reference is compared by its checksum.
pub fn do_values_match(left: Option<&Value>, right: Option<&Value>) -> bool {
    let Some((left, right)) = left.zip(right) else { return left == right };
    match (ValueReference::from_value(left), ValueReference::from_value(right)) {
        (Some(reference), _) => reference.matches(right),
        (_, Some(reference)) => reference.matches(left),
        (None, None) => left == right,
    }
}

/// A valid value in place of a reference, for validation.
pub fn mask_reference(value: &Value) -> Option<Value<'static>> {
    ValueReference::from_value(value).map(|_| Value::Int(0))
}
