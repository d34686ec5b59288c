//! Positions in the change feed.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A position in one store's change feed: everything before it has been read.
///
/// Save it as [bytes](Self::to_bytes) or as text. Positions of one history order as their changes
/// do. A store rejects a position from another store or another history.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChangePosition {
    /// The number of the next entry.
    pub(crate) number: u64,
    /// The epoch of the previous entry. Epochs form a salted hash chain, so equal numbers and epochs
    /// imply equal histories, as equal indexes and terms do in Raft.
    pub(crate) epoch: u64,
}

impl ChangePosition {
    /// Its binary form.
    pub fn to_bytes(self) -> [u8; 16] {
        (u128::from(self.number) << 64 | u128::from(self.epoch)).to_be_bytes()
    }

    /// The position that [`to_bytes`](Self::to_bytes) encoded.
    ///
    /// # Errors
    ///
    /// If `bytes` is not 16 bytes long.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, ParsePositionError> {
        let bits = u128::from_be_bytes(bytes.try_into().map_err(|_| ParsePositionError)?);
        Ok(Self { number: (bits >> 64) as u64, epoch: bits as u64 })
    }
}

/// Text or bytes that are not a [`ChangePosition`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a change position; expected text such as 17-9f86d081884c7d65, or its 16 bytes")]
#[non_exhaustive]
pub struct ParsePositionError;

impl fmt::Display for ChangePosition {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}-{:016x}", self.number, self.epoch)
    }
}

impl fmt::Debug for ChangePosition {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "ChangePosition({self})")
    }
}

impl FromStr for ChangePosition {
    type Err = ParsePositionError;

    fn from_str(text: &str) -> Result<Self, ParsePositionError> {
        match text.split_once('-') {
            Some((number, epoch)) if epoch.len() == 16 => Ok(Self {
                number: number.parse().map_err(|_| ParsePositionError)?,
                epoch: u64::from_str_radix(epoch, 16).map_err(|_| ParsePositionError)?,
            }),
            _ => Err(ParsePositionError),
        }
    }
}

impl Serialize for ChangePosition {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            return serializer.collect_str(self);
        }
        (self.number, self.epoch).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for ChangePosition {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            return String::deserialize(deserializer)?.parse().map_err(de::Error::custom);
        }
        let (number, epoch) = Deserialize::deserialize(deserializer)?;
        Ok(Self { number, epoch })
    }
}
