//! The encoding of each part of a key: a tag byte, and then the value. No part's encoding is a
//! prefix of another's.

use super::{DecodeKey, EncodeKey, Key, KeyError};

const BYTES_TAG: u8 = 0x01;
const STRING_TAG: u8 = 0x02;
const FALSE_TAG: u8 = 0x03;
const TRUE_TAG: u8 = 0x04;
/// The tag of 0. The number of big-endian bytes that follow is added to it for a positive integer,
/// and subtracted for a negative one, whose bytes are the complement of its magnitude.
const ZERO_TAG: u8 = 0x30;
const INTEGER_BYTES: usize = size_of::<u128>();
/// In a string, a 0 byte is followed by one of these two.
const TERMINATOR: u8 = 0x00;
const ESCAPED_ZERO: u8 = 0xff;

fn encode_integer(is_negative: bool, magnitude: u128, key: &mut Key) {
    let first_index = magnitude.leading_zeros() as usize / 8;
    let byte_count = (INTEGER_BYTES - first_index) as u8;
    let (tag, bits) = if is_negative {
        (ZERO_TAG - byte_count, !magnitude)
    } else {
        (ZERO_TAG + byte_count, magnitude)
    };
    key.0.push(tag);
    key.0.extend_from_slice(&bits.to_be_bytes()[first_index..]);
}

/// Returns whether the integer is negative, and its magnitude.
fn decode_integer(bytes: &mut &[u8]) -> Option<(bool, u128)> {
    let tag = *bytes.split_off_first()?;
    let digits = bytes.split_off(..usize::from(tag.abs_diff(ZERO_TAG)))?;
    let is_negative = tag < ZERO_TAG;
    let padding = if is_negative { u8::MAX } else { 0 };
    if digits.first() == Some(&padding) {
        return None;
    }
    let mut padded = [padding; INTEGER_BYTES];
    padded[INTEGER_BYTES.checked_sub(digits.len())?..].copy_from_slice(digits);
    let bits = u128::from_be_bytes(padded);
    Some((is_negative, if is_negative { !bits } else { bits }))
}

macro_rules! implement_integers {
    ($($kind:ident),+) => {$(
        impl EncodeKey for $kind {
            fn encode_key(&self, key: &mut Key) {
                encode_integer(*self < Self::default(), self.abs_diff(0) as u128, key);
            }
        }

        impl DecodeKey for $kind {
            fn decode_key(bytes: &mut &[u8]) -> Result<Self, KeyError> {
                let name = stringify!($kind);
                let number = match decode_integer(bytes).ok_or(KeyError::Expected(name))? {
                    (false, magnitude) => Self::try_from(magnitude).ok(),
                    (true, magnitude) => 0_i128
                        .checked_sub_unsigned(magnitude)
                        .and_then(|negative| Self::try_from(negative).ok()),
                };
                number.ok_or(KeyError::OutOfRange(name))
            }
        }
    )+};
}

implement_integers!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);

impl EncodeKey for bool {
    fn encode_key(&self, key: &mut Key) {
        key.0.push(if *self { TRUE_TAG } else { FALSE_TAG });
    }
}

impl DecodeKey for bool {
    fn decode_key(bytes: &mut &[u8]) -> Result<Self, KeyError> {
        match bytes.split_off_first() {
            Some(&FALSE_TAG) => Ok(false),
            Some(&TRUE_TAG) => Ok(true),
            _ => Err(KeyError::Expected("bool")),
        }
    }
}

fn encode_string(tag: u8, contents: &[u8], key: &mut Key) {
    key.0.push(tag);
    for &byte in contents {
        key.0.push(byte);
        if byte == 0 {
            key.0.push(ESCAPED_ZERO);
        }
    }
    key.0.extend([0, TERMINATOR]);
}

fn decode_string(tag: u8, bytes: &mut &[u8]) -> Option<Vec<u8>> {
    *bytes = bytes.strip_prefix(&[tag])?;
    let mut contents = Vec::new();
    loop {
        let zero_index = bytes.iter().position(|&byte| byte == 0)?;
        contents.extend_from_slice(bytes.split_off(..zero_index)?);
        match bytes.split_off(..2)? {
            [0, TERMINATOR] => return Some(contents),
            [0, ESCAPED_ZERO] => contents.push(0),
            _ => return None,
        }
    }
}

impl EncodeKey for str {
    fn encode_key(&self, key: &mut Key) {
        encode_string(STRING_TAG, self.as_bytes(), key);
    }
}

impl EncodeKey for String {
    fn encode_key(&self, key: &mut Key) {
        self.as_str().encode_key(key);
    }
}

impl DecodeKey for String {
    fn decode_key(bytes: &mut &[u8]) -> Result<Self, KeyError> {
        let contents = decode_string(STRING_TAG, bytes);
        contents.and_then(|text| Self::from_utf8(text).ok()).ok_or(KeyError::Expected("String"))
    }
}

impl EncodeKey for [u8] {
    fn encode_key(&self, key: &mut Key) {
        encode_string(BYTES_TAG, self, key);
    }
}

impl EncodeKey for Vec<u8> {
    fn encode_key(&self, key: &mut Key) {
        self.as_slice().encode_key(key);
    }
}

impl DecodeKey for Vec<u8> {
    fn decode_key(bytes: &mut &[u8]) -> Result<Self, KeyError> {
        decode_string(BYTES_TAG, bytes).ok_or(KeyError::Expected("Vec<u8>"))
    }
}

impl<const N: usize> EncodeKey for [u8; N] {
    fn encode_key(&self, key: &mut Key) {
        self.as_slice().encode_key(key);
    }
}

impl<const N: usize> DecodeKey for [u8; N] {
    fn decode_key(bytes: &mut &[u8]) -> Result<Self, KeyError> {
        let contents = decode_string(BYTES_TAG, bytes);
        contents.and_then(|contents| contents.try_into().ok()).ok_or(KeyError::Expected("[u8; N]"))
    }
}

impl<T: EncodeKey + ?Sized> EncodeKey for &T {
    fn encode_key(&self, key: &mut Key) {
        T::encode_key(self, key);
    }
}

macro_rules! implement_tuples {
    ($(($($part:ident $index:tt),+))+) => {$(
        impl<$($part: EncodeKey),+> EncodeKey for ($($part,)+) {
            fn encode_key(&self, key: &mut Key) {
                $(self.$index.encode_key(key);)+
            }
        }

        impl<$($part: DecodeKey),+> DecodeKey for ($($part,)+) {
            fn decode_key(bytes: &mut &[u8]) -> Result<Self, KeyError> {
                Ok(($($part::decode_key(bytes)?,)+))
            }
        }
    )+};
}

implement_tuples! {
    (A 0)
    (A 0, B 1)
    (A 0, B 1, C 2)
    (A 0, B 1, C 2, D 3)
    (A 0, B 1, C 2, D 3, E 4)
    (A 0, B 1, C 2, D 3, E 4, F 5)
}
