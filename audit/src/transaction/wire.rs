//! The encoding of a transaction, the same on the wire and in the log: a format byte, the header,
//! each write after a tag byte, and an end tag.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::write::END_TAG;
use crate::{Identity, Invalid, LogKey, Op, Stamp, StampRef, Version, Write, codec};

const FORMAT: u8 = 1;

/// A transaction's identity, order and provenance.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header<'a> {
    /// The source that created the transaction.
    pub origin: &'a str,
    /// The origin's number for it.
    pub log_key: LogKey,
    /// A promise that the origin has no transaction between this log key and `log_key`.
    pub prev: Option<LogKey>,
    /// The version of its writes, if not the log key.
    pub version: Option<Version>,
    /// Who made it, and when.
    #[serde(borrow)]
    pub provenance: Provenance<'a>,
}

/// Audit data. It never affects order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Provenance<'a> {
    /// Who made the transaction.
    #[serde(borrow)]
    pub actor: Option<&'a str>,
    /// The client's clock, by convention in microseconds since 1970.
    pub client_time: Option<i64>,
}

impl<'a> Header<'a> {
    /// Reads only the origin and log key of an encoded transaction.
    #[inline]
    pub fn peek_identity(encoded: &'a [u8]) -> Option<(&'a str, LogKey)> {
        codec::take(&mut encoded.strip_prefix(&[FORMAT])?)
    }

    /// Decodes the header at the front of `encoded` and advances to the writes.
    ///
    /// # Errors
    ///
    /// [`Invalid::Format`] for an unknown format byte, and otherwise [`Invalid::Encoding`].
    pub fn take(encoded: &mut &'a [u8]) -> Result<Self, Invalid> {
        match encoded.split_off_first() {
            Some(&FORMAT) => codec::take(encoded).ok_or(Invalid::Encoding),
            Some(&other) => Err(Invalid::Format(other)),
            None => Err(Invalid::Encoding),
        }
    }

    pub(crate) fn append_to(&self, out: &mut Vec<u8>) {
        codec::append(out, &(FORMAT, self));
    }

    /// The transaction's identity.
    pub fn identity(&self) -> Identity {
        Identity { origin: self.origin.into(), log_key: self.log_key }
    }

    /// The lowest log key that this transaction covers: the one after `prev`, or else `log_key`.
    pub fn covers_from(&self) -> LogKey {
        self.prev.map_or(self.log_key, LogKey::next)
    }

    /// The version of `write`, after defaults.
    pub fn version_of(&self, write: &Write) -> Version {
        write.version.or(self.version).unwrap_or(Version(self.log_key.0))
    }

    /// The stamp with which `write` takes effect as the `index`th of this transaction.
    pub fn stamp(&self, index: usize, write: &Write) -> StampRef<'a> {
        let version = match write.op {
            Op::Erased { forgotten_at } => forgotten_at,
            _ => self.version_of(write),
        };
        let origin = self.origin;
        let log_key = self.log_key;
        let is_forget = write.op.forgets();
        Stamp { version, is_forget, origin, log_key, index: index as u32 }
    }
}

/// A decoded transaction that borrows from its encoding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TransactionRef<'a> {
    /// Its identity, order and provenance.
    pub header: Header<'a>,
    /// Its writes.
    pub writes: SmallVec<Write<'a>, 1>,
}

impl<'a> TransactionRef<'a> {
    /// Decodes all of `encoded`. [`Limits::validate`](crate::Limits::validate) also checks it.
    ///
    /// # Errors
    ///
    /// [`Invalid::Encoding`] or [`Invalid::Format`] if `encoded` is not exactly one transaction.
    pub fn decode(mut encoded: &'a [u8]) -> Result<Self, Invalid> {
        let mut transaction = Self { header: Header::take(&mut encoded)?, writes: SmallVec::new() };
        while let Some(write) = Write::take(&mut encoded).ok_or(Invalid::Encoding)? {
            transaction.writes.push(write);
        }
        if encoded.is_empty() { Ok(transaction) } else { Err(Invalid::Encoding) }
    }

    /// The encoding.
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.header.append_to(&mut out);
        for write in &self.writes {
            write.append_to(&mut out);
        }
        out.push(END_TAG);
        out
    }

    /// The stamp of the `index`th write.
    pub fn stamp(&self, index: usize) -> StampRef<'a> {
        self.header.stamp(index, &self.writes[index])
    }
}
