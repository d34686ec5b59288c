//! The error of a typed row's conversion.

use std::fmt::{self, Display};

use serde::de::{Expected, Unexpected};
use serde::{de, ser};

use crate::{Invalid, Limits};

/// Why a value does not convert to fields, or fields to a type. It names the field, and never
/// contains a value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RowError {
    field: Option<Box<str>>,
    reason: Box<str>,
}

impl RowError {
    /// The record's field that did not convert, if the error concerns one.
    pub fn field(&self) -> Option<&str> {
        self.field.as_deref()
    }

    pub(super) fn new(reason: impl Display) -> Self {
        Self { field: None, reason: reason.to_string().into() }
    }

    /// Attributes the error to the record's `field`. An earlier name is that of a nested member.
    pub(super) fn in_field(self, field: &str) -> Self {
        let reason = match self.field {
            Some(member) => format!("member {member:?}: {}", self.reason).into(),
            None => self.reason,
        };
        Self { field: Some(field[..field.floor_char_boundary(Limits::NAME_BYTES)].into()), reason }
    }

    /// The message of a type's own error may quote the value, so it is discarded.
    fn from_custom_error() -> Self {
        Self::new("the type's serde implementation rejected the value")
    }
}

impl Display for RowError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.field {
            Some(field) => write!(f, "field {field:?}: {}", self.reason),
            None => f.write_str(&self.reason),
        }
    }
}

impl std::error::Error for RowError {}

impl From<Invalid> for RowError {
    fn from(cause: Invalid) -> Self {
        match cause {
            // The name may be the key of a nested map, which is part of a value.
            Invalid::Repeated(_) => Self::new("a map has the same key twice"),
            cause => Self::new(cause),
        }
    }
}

impl ser::Error for RowError {
    fn custom<T: Display>(_message: T) -> Self {
        Self::from_custom_error()
    }
}

impl de::Error for RowError {
    fn custom<T: Display>(_message: T) -> Self {
        Self::from_custom_error()
    }

    fn invalid_type(found: Unexpected, expected: &dyn Expected) -> Self {
        Self::new(format_args!("expected {expected}, found {}", describe_kind(found)))
    }

    fn invalid_value(found: Unexpected, expected: &dyn Expected) -> Self {
        Self::new(format_args!("found {} that is not valid for {expected}", describe_kind(found)))
    }

    fn invalid_length(length: usize, expected: &dyn Expected) -> Self {
        Self::new(format_args!("expected {expected}, found {length} items"))
    }

    fn unknown_variant(_variant: &str, expected: &'static [&'static str]) -> Self {
        Self::new(format_args!("unknown variant; expected one of {expected:?}"))
    }

    fn unknown_field(_name: &str, expected: &'static [&'static str]) -> Self {
        Self::new(format_args!("unknown name; expected one of {expected:?}"))
    }

    fn missing_field(name: &'static str) -> Self {
        Self::new("it is missing").in_field(name)
    }

    fn duplicate_field(name: &'static str) -> Self {
        Self::new("it is repeated").in_field(name)
    }
}

fn describe_kind(found: Unexpected) -> &'static str {
    match found {
        Unexpected::Bool(_) => "a boolean",
        Unexpected::Unsigned(_) | Unexpected::Signed(_) => "an integer",
        Unexpected::Float(_) => "a number",
        Unexpected::Char(_) | Unexpected::Str(_) => "a string",
        Unexpected::Bytes(_) => "bytes",
        Unexpected::Unit | Unexpected::Option => "null",
        Unexpected::Seq => "an array",
        Unexpected::Map => "an object",
        _ => "another value",
    }
}
