//! Keys whose byte order is the order of the integers, strings and tuples that they encode.
//!
//! ```
//! # use applyonce_audit::key;
//! let order = key::encode(("ada", 9));
//! assert!(order < key::encode(("ada", 10)));
//! assert!(order.starts_with(&key::encode("ada")));
//! assert!(!order.starts_with(&key::encode("ad")));
//! assert_eq!(key::decode(&order), Ok(("ada".to_owned(), 9_u64)));
//! ```
//!
//! A tuple is the concatenation of its parts, so the key of its leading parts is a prefix for a
//! scan. An integer has the same encoding in every integer type.

mod parts;

use std::fmt;
use std::ops::Deref;

/// An encoded key. Pass it wherever a key, a prefix or the bound of a range is expected.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(Vec<u8>);

/// A type that can be a key, or a part of one. A host's type delegates to its members.
pub trait EncodeKey {
    /// Appends the encoding of `self` to `key`.
    fn encode_key(&self, key: &mut Key);
}

/// A type that can be decoded from a key, or from a part of one.
pub trait DecodeKey: Sized {
    /// Decodes a value from the front of `bytes`, and advances past it.
    ///
    /// # Errors
    ///
    /// If `bytes` does not begin with the encoding of such a value.
    fn decode_key(bytes: &mut &[u8]) -> Result<Self, KeyError>;
}

/// Why a key does not decode. No message contains the key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// The next part is missing, or is not of the named type.
    #[error("the key does not decode: expected a part of type {0}, as `key::encode` writes it")]
    Expected(&'static str),
    /// An integer is outside the range of the named type.
    #[error("the key does not decode: an integer is outside the range of {0}")]
    OutOfRange(&'static str),
    /// The key continues after the last part of the requested type.
    #[error("the key does not decode: it has more parts than the requested type")]
    TrailingParts,
}

/// Encodes an integer, boolean, string, byte string, or a tuple of them.
pub fn encode(value: impl EncodeKey) -> Key {
    let mut key = Key(Vec::with_capacity(32));
    value.encode_key(&mut key);
    key
}

/// Decodes all of `key`.
///
/// # Errors
///
/// If `key` is not the encoding of a `T`.
pub fn decode<T: DecodeKey>(key: impl AsRef<[u8]>) -> Result<T, KeyError> {
    let mut bytes = key.as_ref();
    let value = T::decode_key(&mut bytes)?;
    if bytes.is_empty() { Ok(value) } else { Err(KeyError::TrailingParts) }
}

impl Deref for Key {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Key {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl From<Key> for Vec<u8> {
    fn from(key: Key) -> Self {
        key.0
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Key(\"{}\")", self.0.escape_ascii())
    }
}
