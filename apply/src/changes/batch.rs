//! What a change feed yields.

use applyonce_audit::Identity;

use crate::error::Result;
use crate::model::{ChangePosition, State};
use crate::record::{LocalNode, Record};
use crate::storage::{Image, StoredChange};

/// The selected changes of one transaction, or a part of them if they exceed 1 MiB.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChangeBatch {
    /// The transaction, or `None` for an expiry or the transfer of a body. For an import, it is the identity in the stamps.
    pub identity: Option<Identity>,
    /// The changes, at most one for each key. It is never empty.
    pub changes: Vec<RecordChange>,
    /// Whether the transaction ends here. Otherwise the next batch continues it.
    pub ends_transaction: bool,
    /// The position after this batch. Save it atomically with the batch's effects.
    pub position: ChangePosition,
}

/// One record before and after a transaction or an expiry.
///
/// To keep a copy, store `new` if it [exists](Record::exists), and otherwise remove the key. The
/// records hold only what is visible, so their [revisions](Record::revision) are not the store's.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RecordChange {
    /// The record before.
    pub old: Record,
    /// The record after.
    pub new: Record,
    /// Whether the change is a forget. Erase whatever you derived from the key's earlier changes.
    /// `new` holds what later writes have left, if anything.
    pub is_forget: bool,
    /// Whether the record existed before, but its values have been erased. After a forget, `old` is
    /// [`State::Forgotten`]. After the purge of a [released body](crate::residency), it is a stub.
    pub is_old_erased: bool,
    /// The same for `new`. A later change in the feed replaces it.
    pub is_new_erased: bool,
}

impl RecordChange {
    pub(super) fn from_stored(node: &LocalNode, stored: &StoredChange) -> Result<Self> {
        Ok(Self {
            old: build_record(node, stored.record, &stored.old)?,
            new: build_record(node, stored.record, &stored.new)?,
            is_forget: stored.is_forget,
            is_old_erased: stored.old.is_erased,
            is_new_erased: stored.new.is_erased,
        })
    }

    /// The record's table.
    pub fn table(&self) -> &str {
        self.new.table()
    }

    /// The record's key.
    pub fn key(&self) -> &[u8] {
        self.new.key()
    }

    pub(super) fn get_size_bytes(&self) -> usize {
        size_of::<Self>() + self.old.get_heap_bytes() + self.new.get_heap_bytes()
    }
}

fn build_record(node: &LocalNode, record_key: &[u8], image: &Image) -> Result<Record> {
    let is_forgotten = image.is_erased && image.row.is_none();
    let state = if is_forgotten { State::Forgotten } else { image.state };
    Record::with_state(node, record_key, image.row.map(<[u8]>::to_vec), state)
}
