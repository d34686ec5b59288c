//! The named values of a record or message.

use std::borrow::Borrow;

use super::named::{self, named_list};
use crate::Value;

named_list! {
    /// The named values of a record or message. Build them with [`fields!`](crate::fields), or
    /// collect them from pairs.
    Fields, FieldsRef
}

/// Builds [`Fields`] from names and anything that converts into a [`Value`].
///
/// ```
/// # use applyonce_audit::{Value, fields};
/// let user = fields! { "email": "ada@example.org", "logins": 3 };
/// assert_eq!(user.as_ref().get("logins"), Some(Value::Int(3)));
/// ```
#[macro_export]
macro_rules! fields {
    () => { $crate::Fields::default() };
    ($($name:tt: $value:expr),+ $(,)?) => {
        <$crate::Fields as ::std::iter::FromIterator<(&str, $crate::Value)>>::from_iter([
            $(($name, $crate::Value::from($value))),+
        ])
    };
}

/// Fields that a write can take: [`Fields`], a reference to them, or the [`FieldsRef`] of a record.
pub trait AsFields {
    /// Borrows the fields.
    fn as_fields(&self) -> FieldsRef<'_>;
}

impl<T: Borrow<Fields>> AsFields for T {
    fn as_fields(&self) -> FieldsRef<'_> {
        self.borrow().as_ref()
    }
}

impl AsFields for FieldsRef<'_> {
    fn as_fields(&self) -> FieldsRef<'_> {
        *self
    }
}

impl<'a> From<&'a Fields> for FieldsRef<'a> {
    fn from(fields: &'a Fields) -> Self {
        fields.as_ref()
    }
}

impl Fields {
    /// Wraps a `row` that the host encodes itself, as one bytes value under the empty name.
    pub fn opaque(row: &[u8]) -> Self {
        fields! { "": row }
    }

    /// Builds fields without sorting. The names in `fields` must be in ascending byte order.
    pub fn from_sorted<'a>(fields: impl Iterator<Item = (&'a str, &'a Value<'a>)>) -> Self {
        Self(named::encode_sorted(fields))
    }
}

impl<'a, N: AsRef<str>> FromIterator<(N, Value<'a>)> for Fields {
    fn from_iter<I: IntoIterator<Item = (N, Value<'a>)>>(fields: I) -> Self {
        Self(named::encode(fields))
    }
}

impl<'a> FieldsRef<'a> {
    /// The names and values, in byte order of the names.
    pub fn iter(self) -> impl Iterator<Item = (&'a str, Value<'a>)> {
        named::iter(self.0)
    }

    /// The value called `name`.
    pub fn get(self, name: &str) -> Option<Value<'a>> {
        self.iter().find(|(found, _)| *found == name).map(|(_, value)| value)
    }

    /// The row given to [`Fields::opaque`].
    pub fn as_opaque(self) -> Option<&'a [u8]> {
        match self.get("")? {
            Value::Bytes(std::borrow::Cow::Borrowed(row)) => Some(row),
            _ => None,
        }
    }
}
