//! The total order of writes.

use serde::{Deserialize, Serialize};

use crate::{LogKey, Origin, Version};

/// A write's sort key in the total order that all replicas share. Stamps compare field by field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stamp<O = Origin> {
    /// The write's version.
    pub version: Version,
    /// A forget sorts after every other write of its version, so it erases a write that ties with
    /// it.
    pub is_forget: bool,
    /// The origin of the write's transaction.
    pub origin: O,
    /// The log key of the write's transaction.
    pub log_key: LogKey,
    /// The write's index in its transaction, from 0, not counting dropped no-ops.
    pub index: u32,
}

/// A [`Stamp`] that borrows its origin.
pub type StampRef<'a> = Stamp<&'a str>;

impl From<StampRef<'_>> for Stamp {
    fn from(stamp: StampRef) -> Self {
        let Stamp { version, is_forget, origin, log_key, index } = stamp;
        Self { version, is_forget, origin: origin.into(), log_key, index }
    }
}

impl Stamp {
    /// Borrows the stamp.
    pub fn as_ref(&self) -> StampRef<'_> {
        let Self { version, is_forget, log_key, index, .. } = *self;
        Stamp { version, is_forget, origin: &self.origin, log_key, index }
    }
}
