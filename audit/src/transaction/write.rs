//! One write of a transaction, and its operation.

use serde::{Deserialize, Serialize};

use crate::{FieldsRef, PatchRef, ResidencyRef, Version, codec};

/// The byte that ends the writes of an encoded transaction.
pub const END_TAG: u8 = 0;
/// The byte that precedes a write is this plus the write's flags.
const WRITE_TAG: u8 = 1;
/// The flag of a write that is followed by its expiry.
const HAS_EXPIRY: u8 = 1;
const IS_PROJECTED: u8 = 2;

/// One write of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Write<'a> {
    /// The record's table.
    pub table: &'a str,
    /// The record's key; empty for a truncate.
    #[serde(with = "serde_bytes")]
    pub key: &'a [u8],
    /// The write's own version, if it does not take the transaction's.
    pub version: Option<Version>,
    /// The operation.
    #[serde(borrow)]
    pub op: Op<'a>,
    /// The version at which the record expires, where 0 is never. Only a put, an invalidate or a
    /// patch has one. A patch without it leaves the record's expiry as it is.
    pub expires_at: Option<Version>,
    /// Whether it has only the stub fields of the write that its origin made, because it was sent to
    /// a node outside the record's residency.
    pub is_projected: bool,
}

/// The operation of a write. Operations take effect in stamp order.
// The order of the variants is part of the wire format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op<'a> {
    /// Replaces the record with a live one.
    Put {
        /// Its fields.
        #[serde(borrow)]
        fields: FieldsRef<'a>,
        /// The nodes that serve them.
        #[serde(borrow)]
        residency: ResidencyRef<'a>,
    },
    /// Replaces the record with a stub, whose body is stored elsewhere.
    Invalidate {
        /// The fields kept for search.
        #[serde(borrow)]
        fields: FieldsRef<'a>,
        /// The nodes that serve them.
        #[serde(borrow)]
        residency: ResidencyRef<'a>,
    },
    /// Replaces the record with a tombstone, even if the key is absent.
    Delete,
    /// Deletes, and erases the payload of every write on the key at or below its version.
    Forget {
        /// Who requested the erasure.
        requestor: &'a str,
        /// The legal basis.
        basis: &'a str,
    },
    /// Edits fields. A stub stays a stub; an absent or removed record becomes live.
    Patch(#[serde(borrow)] PatchRef<'a>),
    /// Sets the residency and nothing else.
    Relocate(#[serde(borrow)] ResidencyRef<'a>),
    /// A message for subscribers. It changes no state.
    Publish(#[serde(borrow)] FieldsRef<'a>),
    /// Replaces a forgotten put, invalidate, patch or publish, and has the effect of that forget.
    Erased {
        /// The version of the key's forget marker.
        forgotten_at: Version,
    },
    /// Deletes every key of the table, whether or not it has been seen.
    Truncate,
}

impl<'a> Op<'a> {
    /// A put that every node serves.
    pub fn put(fields: impl Into<FieldsRef<'a>>) -> Self {
        Op::Put { fields: fields.into(), residency: ResidencyRef::default() }
    }

    /// An invalidate that every node serves.
    pub fn invalidate(fields: impl Into<FieldsRef<'a>>) -> Self {
        Op::Invalidate { fields: fields.into(), residency: ResidencyRef::default() }
    }

    /// Whether it carries values, which a forget erases.
    pub fn has_payload(&self) -> bool {
        matches!(self, Op::Put { .. } | Op::Invalidate { .. } | Op::Patch(_) | Op::Publish(_))
    }

    /// Whether it is a put or an invalidate.
    pub fn replaces_record(&self) -> bool {
        matches!(self, Op::Put { .. } | Op::Invalidate { .. })
    }

    /// Whether a write with this operation can have an expiry.
    pub fn can_expire(&self) -> bool {
        matches!(self, Op::Put { .. } | Op::Invalidate { .. } | Op::Patch(_))
    }

    /// Whether it raises the key's forget marker.
    pub fn forgets(&self) -> bool {
        matches!(self, Op::Forget { .. } | Op::Erased { .. })
    }

    /// Its name in JSON.
    pub fn name(&self) -> &'static str {
        match self {
            Op::Put { .. } => "put",
            Op::Invalidate { .. } => "invalidate",
            Op::Delete => "delete",
            Op::Forget { .. } => "forget",
            Op::Patch(_) => "patch",
            Op::Relocate(_) => "relocate",
            Op::Publish(_) => "publish",
            Op::Erased { .. } => "erased",
            Op::Truncate => "truncate",
        }
    }
}

impl<'a> Write<'a> {
    /// A write at its transaction's version.
    pub fn new(table: &'a str, key: &'a [u8], op: Op<'a>) -> Self {
        Self { table, key, version: None, op, expires_at: None, is_projected: false }
    }

    /// Whether the write affects the record `key` of `table`. A truncate affects every key.
    pub fn reaches(&self, table: &str, key: &[u8]) -> bool {
        self.table == table && (self.key == key || matches!(self.op, Op::Truncate))
    }

    /// Gives the write a version of its own.
    pub fn at(self, version: impl Into<Version>) -> Self {
        Self { version: Some(version.into()), ..self }
    }

    /// Sets the record's expiry, in the store's version unit. 0 removes it.
    pub fn expiring_at(self, version: impl Into<Version>) -> Self {
        Self { expires_at: Some(version.into()), ..self }
    }

    /// Appends the write's wire encoding.
    pub(crate) fn append_to(&self, out: &mut Vec<u8>) {
        let parts = (self.table, serde_bytes::Bytes::new(self.key), self.version, &self.op);
        let tag = WRITE_TAG + if self.is_projected { IS_PROJECTED } else { 0 };
        match self.expires_at {
            None => codec::append(out, &(tag, parts)),
            Some(expires_at) => codec::append(out, &(tag + HAS_EXPIRY, parts, expires_at)),
        }
    }

    /// Decodes the next write of `encoded`. Returns `Some(None)` at the end of the writes, and
    /// `None` if they are malformed.
    #[inline]
    pub(crate) fn take(encoded: &mut &'a [u8]) -> Option<Option<Self>> {
        let tag = *encoded.split_off_first()?;
        if tag == END_TAG {
            return Some(None);
        }
        let table = codec::take_str(encoded)?;
        let key = codec::take_bytes(encoded)?;
        let version = codec::take_option(encoded)?;
        let op = codec::take(encoded)?;
        let flags = tag - WRITE_TAG;
        if flags > HAS_EXPIRY | IS_PROJECTED {
            return None;
        }
        let expires_at = if flags & HAS_EXPIRY == 0 { None } else { Some(codec::take(encoded)?) };
        let is_projected = flags & IS_PROJECTED != 0;
        Some(Some(Self { table, key, version, op, expires_at, is_projected }))
    }
}
