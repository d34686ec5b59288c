//! The [postcard](https://postcard.jamesmunns.com/wire-format) encoding of every stored and sent
//! structure.

use std::convert::Infallible;

use postcard::ser_flavors::Flavor;
use serde::{Deserialize, Serialize};

struct Appender<'a>(&'a mut Vec<u8>);

impl Flavor for Appender<'_> {
    type Output = ();
    type PushError = Infallible;
    type FinalizeError = Infallible;

    #[inline]
    fn try_extend(&mut self, bytes: &[u8]) -> Result<(), Infallible> {
        match bytes {
            // Most calls pass a one-byte integer, for which `push` is faster than `memcpy`.
            [byte] => self.0.push(*byte),
            _ => self.0.extend_from_slice(bytes),
        }
        Ok(())
    }

    #[inline]
    fn try_push(&mut self, byte: u8) -> Result<(), Infallible> {
        self.0.push(byte);
        Ok(())
    }

    fn finalize(self) -> Result<(), Infallible> {
        Ok(())
    }
}

/// Appends the encoding of `value`, whose sequences must know their length.
#[inline]
#[expect(clippy::expect_used, reason = "only a sequence of unknown length can fail")]
pub fn append(out: &mut Vec<u8>, value: &(impl Serialize + ?Sized)) {
    postcard::serialize_with_flavor(value, Appender(out)).expect("a type that postcard supports");
}

/// Encodes `value` into a new buffer.
pub fn encode(value: &(impl Serialize + ?Sized)) -> Vec<u8> {
    let mut out = Vec::new();
    append(&mut out, value);
    out
}

/// Decodes a value from the front of `bytes` and advances past it.
#[inline]
pub fn take<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Option<T> {
    let (value, rest) = postcard::take_from_bytes(bytes).ok()?;
    *bytes = rest;
    Some(value)
}

/// As [`take`] for a byte string. Most have a one-byte length, which needs no deserializer.
#[inline]
pub fn take_bytes<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    match bytes.split_first()? {
        (&length @ ..0x80, rest) => {
            let (value, rest) = rest.split_at_checked(length.into())?;
            *bytes = rest;
            Some(value)
        }
        _ => take(bytes),
    }
}

/// As [`take`] for text.
#[inline]
pub fn take_str<'a>(bytes: &mut &'a [u8]) -> Option<&'a str> {
    str::from_utf8(take_bytes(bytes)?).ok()
}

/// As [`take`] for an `Option` that is mostly `None`.
#[inline]
pub fn take_option<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> Option<Option<T>> {
    match bytes.split_off_first()? {
        0 => Some(None),
        1 => take(bytes).map(Some),
        _ => None,
    }
}

/// Decodes all of `bytes`. Returns `None` if they are malformed or have trailing bytes.
#[inline]
pub fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Option<T> {
    postcard::from_bytes_exact(bytes).ok()
}
