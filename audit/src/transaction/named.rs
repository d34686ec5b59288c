//! The encoding of fields, patches and residencies: concatenated (name, item) pairs, sorted by
//! name. It is copied from the wire to the log and the record without decoding.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

use crate::{Invalid, Value, codec};

/// The item of a pair.
pub trait Item<'a>: Deserialize<'a> {
    #[inline]
    fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        codec::take(bytes)
    }
}

impl Item<'_> for () {}

/// Every field of every read and write passes through this, so the common tags skip serde.
impl<'a> Item<'a> for Value<'a> {
    #[inline(always)]
    fn take(bytes: &mut &'a [u8]) -> Option<Self> {
        let (&tag, mut rest) = bytes.split_first()?;
        let value = match tag {
            0 => Self::Bytes(codec::take_bytes(&mut rest)?.into()),
            1 => Self::Int(codec::take(&mut rest)?),
            2 => Self::Json(codec::take_str(&mut rest)?.into()),
            _ => return codec::take(bytes),
        };
        *bytes = rest;
        Some(value)
    }
}

#[inline(always)]
fn take_pair<'a, T: Item<'a>>(bytes: &mut &'a [u8]) -> Option<(&'a str, T)> {
    let mut rest = *bytes;
    let pair = (codec::take_str(&mut rest)?, T::take(&mut rest)?);
    *bytes = rest;
    Some(pair)
}

/// Sorts and encodes `items`. A repeated name is kept, so that validation can report it.
pub fn encode<N: AsRef<str>, T: Serialize>(items: impl IntoIterator<Item = (N, T)>) -> Vec<u8> {
    let mut items: smallvec::SmallVec<_, 16> = items.into_iter().collect();
    items.sort_by(|left, right| left.0.as_ref().cmp(right.0.as_ref()));
    encode_sorted(items.iter().map(|(name, item)| (name.as_ref(), item)))
}

pub fn encode_sorted<'a, T: Serialize>(items: impl Iterator<Item = (&'a str, T)>) -> Vec<u8> {
    // An empty vector would reallocate several times for a typical record.
    let mut out = Vec::with_capacity(items.size_hint().1.unwrap_or(0).min(64) * 32);
    items.for_each(|item| codec::append(&mut out, &item));
    out
}

/// Decodes the pairs in `bytes`, and stops at the first malformed one.
pub fn iter<'a, T: Item<'a>>(mut bytes: &'a [u8]) -> impl Iterator<Item = (&'a str, T)> {
    std::iter::from_fn(move || take_pair(&mut bytes))
}

pub fn check<'a, T: Item<'a>>(
    mut bytes: &'a [u8],
    mut check_item: impl FnMut(&'a str, T) -> Result<(), Invalid>,
) -> Result<(), Invalid> {
    let mut previous = None;
    while !bytes.is_empty() {
        let (name, item) = take_pair(&mut bytes).ok_or(Invalid::Encoding)?;
        check_item(name, item)?;
        match previous.replace(name).cmp(&Some(name)) {
            Ordering::Less => {}
            Ordering::Equal => return Err(Invalid::Repeated(name.into())),
            Ordering::Greater => return Err(Invalid::Encoding),
        }
    }
    Ok(())
}

/// Defines an owned list type and a borrowed one. Both compare and print by their items.
macro_rules! named_list {
    ($(#[$doc:meta])+ $owned:ident, $borrowed:ident) => {
        $(#[$doc])+
        #[derive(Clone, Default)]
        pub struct $owned(pub(crate) Vec<u8>);

        #[doc = concat!("A borrowed [`", stringify!($owned), "`].")]
        #[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
        pub struct $borrowed<'a>(#[serde(with = "serde_bytes")] pub(crate) &'a [u8]);

        impl $owned {
            /// Borrows the list.
            pub fn as_ref(&self) -> $borrowed<'_> {
                $borrowed(&self.0)
            }
        }

        impl<'a> $borrowed<'a> {
            /// Decodes a list from the front of `bytes`, without checking its items.
            #[doc(hidden)]
            #[inline]
            pub fn take(bytes: &mut &'a [u8]) -> Option<Self> {
                $crate::codec::take_bytes(bytes).map(Self)
            }

            /// Whether the list has no items.
            pub fn is_empty(self) -> bool {
                self.0.is_empty()
            }
        }

        impl From<$borrowed<'_>> for $owned {
            fn from(borrowed: $borrowed) -> Self {
                Self(borrowed.0.to_vec())
            }
        }

        impl PartialEq for $borrowed<'_> {
            fn eq(&self, other: &Self) -> bool {
                self.0 == other.0 || self.iter().eq(other.iter())
            }
        }

        impl PartialEq for $owned {
            fn eq(&self, other: &Self) -> bool {
                self.as_ref() == other.as_ref()
            }
        }

        impl Eq for $borrowed<'_> {}
        impl Eq for $owned {}

        impl std::fmt::Debug for $borrowed<'_> {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.debug_list().entries(self.iter()).finish()
            }
        }

        impl std::fmt::Debug for $owned {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                self.as_ref().fmt(f)
            }
        }
    };
}
pub(crate) use named_list;
