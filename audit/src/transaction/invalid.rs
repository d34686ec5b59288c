//! The error for a malformed or oversized transaction.

use crate::json_syntax::{CanonicalError, MAX_NESTING};
use crate::{Limits, LogKey};

/// Why a transaction is malformed or exceeds a limit. No message contains a value or a key.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Invalid {
    /// The bytes are not an encoded transaction.
    #[error("the bytes are not a whole encoded transaction")]
    Encoding,
    /// The encoding is of a format that this release does not know.
    #[error("the transaction has wire format {0}, which this release cannot read")]
    Format(u8),
    /// An origin, table, key or node name is empty.
    #[error("the {0} is empty")]
    Empty(&'static str),
    /// A name, key, value or transaction exceeds its length limit.
    #[error("the {what} is {bytes} bytes long; the limit is {limit} bytes")]
    TooLong {
        /// What is too long.
        what: &'static str,
        /// Its length in bytes.
        bytes: usize,
        /// The maximum length in bytes.
        limit: usize,
    },
    /// A log key or version is too high.
    #[error("the {0} is past the limit; it must be below 2^63")]
    TooHigh(&'static str),
    /// The log key is 0.
    #[error("the log key is 0; it must be 1 or more")]
    ZeroLogKey,
    /// `prev` is not below the log key.
    #[error("prev is {prev}; it must be below the log key, {log_key}")]
    Prev {
        /// The `prev` given.
        prev: LogKey,
        /// The transaction's log key.
        log_key: LogKey,
    },
    /// One write, or one JSON object, has a name twice.
    #[error("the name {0:?} is repeated")]
    Repeated(Box<str>),
    /// A JSON value nests too deeply.
    #[error("a JSON value nests deeper than the limit of {MAX_NESTING} levels")]
    TooDeep,
    /// A value is not JSON text.
    #[error("a value is not valid JSON")]
    Json,
    /// A float is NaN or infinite.
    #[error("a value is NaN or infinite, which JSON cannot represent; store null or a string")]
    NotFinite,
    /// JSON text is not in the canonical form that replicas compare.
    #[error("a JSON value is not in canonical form; build it with `Value::json`")]
    NotCanonical,
    /// The operand of an add, max or min is not a number, or has too many digits.
    #[error(
        "the operand of an add, max or min must be a number with at most {} digits on either side \
         of the point",
        Limits::OPERAND_DIGITS
    )]
    Operand,
    /// A write other than a put, an invalidate or a patch has an expiry.
    #[error("the op {0:?} cannot have expires_at")]
    Expiry(&'static str),
    /// A write without a payload is marked as projected.
    #[error("the op {0:?} cannot be projected")]
    Projection(&'static str),
    /// A `$base64` member is not a string of base64.
    #[error("\"$base64\" must be a string of standard, padded base64")]
    Base64,
    /// One write is invalid.
    #[error("write {}: {cause}", index + 1)]
    Write {
        /// The index of the write, from 0.
        index: usize,
        /// What is wrong with it.
        cause: Box<Invalid>,
    },
}

impl Invalid {
    pub(super) fn from_canonical_error(error: CanonicalError) -> Self {
        match error {
            CanonicalError::Syntax => Self::Json,
            CanonicalError::TooDeep => Self::TooDeep,
            CanonicalError::RepeatedMember(name) => {
                Self::Repeated(name.chars().take(Limits::NAME_BYTES).collect())
            }
        }
    }
}
