//! One entry of the change feed as it is stored, and erasing its images.

use applyonce_audit::{Identity, Version, codec};
use applyonce_engine::Rows;
use serde::{Deserialize, Serialize};

use super::keys::{Key, Keyspace};
use super::markers::read_marker;
use crate::error::Result;
use crate::merge::{BaseKind, Row};
use crate::model::{State, ValueReference};
use crate::storage::metadata;

pub const CHANGE_ENTRY: &str = "change entry";

#[derive(Serialize, Deserialize)]
pub struct ChangeEntry<'a> {
    pub epoch: u64,
    /// `None` for an entry that only separates the positions before and after a change of the
    /// captured tables.
    #[serde(borrow)]
    pub change: Option<StoredChange<'a>>,
}

#[derive(Serialize, Deserialize)]
pub struct StoredChange<'a> {
    /// Whether the previous entry belongs to the same transaction.
    pub continues_transaction: bool,
    /// The origin and log key of the transaction, if a transaction made the change.
    #[serde(borrow)]
    pub identity: Option<(&'a str, u64)>,
    /// The key of the record's row.
    #[serde(with = "serde_bytes")]
    pub record: &'a [u8],
    pub is_forget: bool,
    #[serde(borrow)]
    pub old: Image<'a>,
    #[serde(borrow)]
    pub new: Image<'a>,
}

/// A record before or after a change.
#[derive(Serialize, Deserialize)]
pub struct Image<'a> {
    /// The state at the time of the change, or a stub once a purge has removed its body.
    pub state: State,
    /// Whether the record existed, and a forget has removed `row` or a purge has removed its body.
    pub is_erased: bool,
    /// `None` for a key without a row, and once forgotten.
    #[serde(borrow, with = "serde_bytes")]
    pub row: Option<&'a [u8]>,
}

impl<'a> ChangeEntry<'a> {
    pub fn build_key(number: u64) -> Key {
        Keyspace::Changes.build_numbered_key(number)
    }

    pub fn decode(row: &'a [u8]) -> Result<Self> {
        metadata::decode(row, CHANGE_ENTRY)
    }

    pub fn encode(&self) -> Vec<u8> {
        codec::encode(self)
    }

    pub fn continues_transaction(&self) -> bool {
        self.change.as_ref().is_some_and(|change| change.continues_transaction)
    }
}

impl StoredChange<'_> {
    /// The references of the old and of the new image.
    pub fn list_references(&self) -> Result<[Vec<ValueReference>; 2]> {
        let old = Row::decode(self.old.row)?.list_references();
        Ok([old, Row::decode(self.new.row)?.list_references()])
    }

    /// The size of the large values that only one of the images has. Retention counts them, as the
    /// entry may be all that keeps them on disk.
    pub fn get_value_bytes(&self) -> Result<u64> {
        let mut references = self.list_references()?.concat();
        references.sort_by_key(|reference| reference.id.0);
        let groups = references.chunk_by(|left, right| left.id == right.id);
        Ok(groups.filter(|group| group.len() == 1).map(|group| group[0].size_bytes).sum())
    }

    pub fn get_identity(&self) -> Option<Identity> {
        let (origin, log_key) = self.identity?;
        Some(Identity { origin: origin.into(), log_key: log_key.into() })
    }

    /// Erases the images that the record's marker in `rows` covers. Returns whether it erased any.
    pub fn erase_covered(&mut self, rows: &impl Rows) -> Result<bool> {
        let Some(marker) = read_marker(rows, self.record)? else { return Ok(false) };
        let is_old_erased = self.old.erase_if_covered(marker.version)?;
        let is_new_erased = self.new.erase_if_covered(marker.version)?;
        Ok(is_old_erased || is_new_erased)
    }
}

impl Image<'_> {
    /// A row can hold a value of any write from its base on, so its base decides, and not its
    /// latest write. Every row from after a forget has that forget or a later write as its base.
    fn erase_if_covered(&mut self, marker: Version) -> Result<bool> {
        let row = Row::decode(self.row)?;
        let has_payload = row.patched.is_some()
            || row
                .base
                .is_some_and(|base| matches!(base.kind, BaseKind::Put | BaseKind::Invalidate));
        let is_base_covered =
            row.base_stamp().is_none_or(|base| (base.version, base.is_forget) < (marker, true));
        let is_covered = has_payload && is_base_covered;
        if is_covered {
            self.is_erased = self.state.exists();
            self.row = None;
        }
        Ok(is_covered)
    }
}
