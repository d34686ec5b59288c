//! The owned, encoded transaction and its builder methods.

use std::borrow::Borrow;
use std::fmt;

use super::write::END_TAG;
use crate::{
    AsFields, Header, Identity, Invalid, LogKey, Op, Patch, Provenance, Residency, TransactionRef,
    Version, Write,
};

/// A transaction, held in its wire encoding.
///
/// Building one never fails: a store checks shape and limits when it is applied.
///
/// ```
/// # use applyonce_audit::{Transaction, fields};
/// let transaction = Transaction::new("b", 7)
///     .prev(4)
///     .put("users", "ada", fields! { "email": "ada@example.org" })
///     .add("stats", "users", "count", 1);
/// assert_eq!(transaction.writes().count(), 2);
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Transaction {
    pub(crate) encoded: Vec<u8>,
}

impl Transaction {
    /// An empty transaction with this identity.
    pub fn new(origin: &str, log_key: impl Into<LogKey>) -> Self {
        Self::with_header(&Header { origin, log_key: log_key.into(), ..Header::default() })
    }

    /// An empty transaction with this header.
    pub fn with_header(header: &Header) -> Self {
        let mut encoded = Vec::with_capacity(128);
        header.append_to(&mut encoded);
        encoded.push(END_TAG);
        Self { encoded }
    }

    /// Wraps `encoded`, the result of [`as_bytes`](Self::as_bytes) on any node.
    ///
    /// # Errors
    ///
    /// [`Invalid::Encoding`] or [`Invalid::Format`] if `encoded` is not a transaction.
    pub fn decode(encoded: Vec<u8>) -> Result<Self, Invalid> {
        TransactionRef::decode(&encoded)?;
        Ok(Self { encoded })
    }

    /// The wire encoding.
    pub fn as_bytes(&self) -> &[u8] {
        &self.encoded
    }

    /// Promises that the origin has no transaction between `prev` and this one.
    pub fn prev(self, prev: impl Into<LogKey>) -> Self {
        self.under(&Header { prev: Some(prev.into()), ..self.header() })
    }

    /// Sets the version of the writes, which is otherwise the log key.
    pub fn version(self, version: impl Into<Version>) -> Self {
        self.under(&Header { version: Some(version.into()), ..self.header() })
    }

    /// Records who made the transaction, and when.
    pub fn provenance(self, provenance: Provenance) -> Self {
        self.under(&Header { provenance, ..self.header() })
    }

    /// Adds any write, such as one with its own version or residency.
    pub fn write(mut self, write: Write) -> Self {
        self.push(write);
        self
    }

    /// Adds a write in place, as when one transaction arrives in several frames.
    pub fn push(&mut self, write: Write) {
        self.encoded.pop();
        write.append_to(&mut self.encoded);
        self.encoded.push(END_TAG);
    }

    crate::write_shorthands!(Self => Self);

    /// Its identity, order and provenance.
    pub fn header(&self) -> Header<'_> {
        self.split_header().0
    }

    /// Its identity.
    pub fn identity(&self) -> Identity {
        self.header().identity()
    }

    /// Its writes, in order.
    pub fn writes(&self) -> impl Iterator<Item = Write<'_>> {
        let mut rest = self.split_header().1;
        std::iter::from_fn(move || Write::take(&mut rest).flatten())
    }

    /// A copy with only the writes for which `keep` returns true.
    pub fn only(&self, keep: impl FnMut(&Write) -> bool) -> Self {
        let mut filtered = Self::with_header(&self.header());
        for write in self.writes().filter(keep) {
            filtered.push(write);
        }
        filtered
    }

    /// A copy with the same writes and another `header`.
    pub fn under(&self, header: &Header) -> Self {
        let mut encoded = Vec::with_capacity(self.encoded.len() + 32);
        header.append_to(&mut encoded);
        encoded.extend_from_slice(self.split_header().1);
        Self { encoded }
    }

    fn split_header(&self) -> (Header<'_>, &[u8]) {
        let mut rest = self.as_bytes();
        // Every constructor wrote or checked the header.
        (Header::take(&mut rest).unwrap_or_default(), rest)
    }
}

impl From<&TransactionRef<'_>> for Transaction {
    fn from(transaction: &TransactionRef) -> Self {
        Self { encoded: transaction.encode() }
    }
}

impl AsRef<[u8]> for Transaction {
    fn as_ref(&self) -> &[u8] {
        self.as_bytes()
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let writes: Vec<_> = self.writes().collect();
        f.debug_tuple("Transaction").field(&self.header()).field(&writes).finish()
    }
}
