//! The error for JSON that is not a transaction.

use crate::{Invalid, Limits};

/// Why JSON text is not a transaction, or a part of one. No message contains a value or a key.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum JsonError {
    /// The text is not JSON.
    #[error("not valid JSON at byte {byte}: {cause}")]
    Syntax {
        /// The byte offset of the error, from 1.
        byte: usize,
        /// What is wrong there.
        cause: Box<str>,
    },
    /// An object has a member that it may not have.
    #[error("unknown member {member:?} in {within}")]
    Unknown {
        /// The member's name.
        member: Box<str>,
        /// What the object is.
        within: Box<str>,
    },
    /// An object has a member twice, or a patch names a field twice.
    #[error("{0:?} is repeated")]
    Repeated(Box<str>),
    /// A required member is missing or null.
    #[error("the member {0:?} is missing")]
    Missing(&'static str),
    /// A member or item has the wrong type.
    #[error("{what} must be {expected}")]
    Type {
        /// The member or item.
        what: &'static str,
        /// The expected type.
        expected: &'static str,
    },
    /// The `op` member names an unknown kind of write.
    #[error(
        "unknown op {0:?}; the ops are put, patch, invalidate, relocate, publish, delete, \
         truncate, forget and erased"
    )]
    UnknownOp(Box<str>),
    /// A number or value is malformed or past a limit.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// One write is invalid.
    #[error("write {}: {cause}", index + 1)]
    Write {
        /// The index of the write, from 0.
        index: usize,
        /// What is wrong with it.
        cause: Box<JsonError>,
    },
}

impl JsonError {
    pub(super) fn unknown(member: &str, within: &str) -> Self {
        Self::Unknown { member: truncate_name(member), within: within.into() }
    }
}

/// Truncates `name` to the length that an error message quotes.
pub fn truncate_name(name: &str) -> Box<str> {
    name[..name.floor_char_boundary(Limits::NAME_BYTES)].into()
}
