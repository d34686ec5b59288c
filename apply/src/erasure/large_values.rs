//! Erasing the files of large values that were forgotten, or dropped with their body.

use applyonce_audit::Position;
use applyonce_audit::log::Entry;
use foldhash::HashSet;

use crate::error::Result;
use crate::inner::StoreInner;
use crate::model::ValueId;
use crate::storage::{Keyspace, ValueOwner, list_entry_references};

/// Deletes the unreferenced values of the records that `is_purged` accepts, whatever readers they
/// have, and all orphaned files. The log before `end`, the rows and the change images have been
/// purged, so none refers to a covered value.
pub fn erase_values(
    inner: &StoreInner,
    is_purged: impl Fn(&[u8]) -> bool,
    end: Position,
) -> Result<()> {
    let files = &inner.node.values;
    if !files.is_used() {
        return Ok(());
    }
    let logged_ids = list_logged_ids(inner, end)?;
    let is_candidate = |id, owner: &ValueOwner| {
        is_purged(owner.record) && owner.position < Some(end) && !logged_ids.contains(&id)
    };
    let mut ids = Vec::new();
    let mut unread = Some(Keyspace::ValueOwners.full_range());
    while let Some(range) = &unread {
        let (found, remaining) = inner.find_unreferenced_values(range, is_candidate)?;
        ids.extend(found);
        unread = remaining;
    }
    if !ids.is_empty() {
        inner.checkpoint()?;
        inner.delete_values(&ids)?;
    }
    inner.delete_orphaned_values()?;
    // A failed commit removes its files without a sync.
    Ok(files.sync_directory()?)
}

fn list_logged_ids(inner: &StoreInner, end: Position) -> Result<HashSet<ValueId>> {
    let mut ids = HashSet::default();
    let mut reader = inner.log.read_from(inner.log.positions().start);
    while reader.position() < end
        && let Some((_, entry)) = reader.read()?
    {
        if let Entry::Transaction(entry) = entry {
            ids.extend(list_entry_references(entry)?.iter().map(|(_, reference)| reference.id));
        }
    }
    Ok(ids)
}
