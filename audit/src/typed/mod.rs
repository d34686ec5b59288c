//! Typed rows: conversions between [`Fields`] and the host's serde types.
//!
//! `serde_json` cannot do this alone: it turns bytes into arrays and NaN into `null`, and its errors
//! quote values.

mod access;
mod compound;
mod deserializer;
mod error;
mod serializer;

use serde::{Deserialize, Serialize};

pub use self::error::RowError;
use crate::{Fields, FieldsRef, Value};

/// The name of the struct, and of its one member, as which `serde_json` passes a `RawValue`.
const RAW_VALUE_TOKEN: &str = "$serde_json::private::RawValue";
/// The same for a `serde_json::Number`, if any crate enables the feature `arbitrary_precision`.
const NUMBER_TOKEN: &str = "$serde_json::private::Number";

impl Fields {
    /// Converts a struct or map, with a field for each of its members.
    ///
    /// Values take their JSON form, except that bytes stay bytes. A `Vec<u8>` is bytes if it has
    /// `#[serde(with = "serde_bytes")]`, and otherwise an array of numbers.
    ///
    /// ```
    /// # use applyonce_audit::{Fields, fields};
    /// #[derive(serde::Serialize, serde::Deserialize, Debug, PartialEq)]
    /// struct User {
    ///     email: String,
    ///     logins: u64,
    /// }
    ///
    /// let ada = User { email: "ada@example.org".into(), logins: 3 };
    /// let fields = Fields::from_row(&ada)?;
    /// assert_eq!(fields, fields! { "email": "ada@example.org", "logins": 3 });
    /// assert_eq!(fields.as_ref().to_row::<User>()?, ada);
    /// # Ok::<(), applyonce_audit::RowError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If `row` is not a struct or map, has a NaN or infinite float, or nests too deeply.
    pub fn from_row(row: &(impl Serialize + ?Sized)) -> Result<Self, RowError> {
        serializer::serialize_row(row)
    }
}

impl<'a> FieldsRef<'a> {
    /// Converts the fields to a struct or map, which may borrow from them.
    ///
    /// # Errors
    ///
    /// If a field is missing, or its value does not fit its type.
    pub fn to_row<T: Deserialize<'a>>(self) -> Result<T, RowError> {
        T::deserialize(access::RowDeserializer(self))
    }
}

impl Value<'_> {
    /// Converts one value of any serde type, as [`Fields::from_row`] converts a member.
    ///
    /// # Errors
    ///
    /// If `value` has a NaN or infinite float, or nests too deeply.
    pub fn from_typed(value: &(impl Serialize + ?Sized)) -> Result<Value<'static>, RowError> {
        serializer::serialize_value(value)
    }

    /// Converts the value to any serde type, as [`FieldsRef::to_row`] converts a field.
    ///
    /// # Errors
    ///
    /// If the value does not fit `T`.
    pub fn to_typed<'a, T: Deserialize<'a>>(&'a self) -> Result<T, RowError> {
        T::deserialize(deserializer::ValueDeserializer::new(self))
    }
}
