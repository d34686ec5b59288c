//! The state of the change feed: its two ends, its tables and its cursors.
//!
//! Entries are rows, numbered consecutively. They are not read from the log, which an import
//! bypasses and whose local entries a purge empties.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use applyonce_audit::Limits;
use applyonce_engine::Rows;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::change_entry::{ChangeEntry, StoredChange};
use super::iteration::for_each_row;
use super::journal::Journal;
use super::keys::{Key, Keyspace};
use super::metadata::{Meta, RestoreCount};
use crate::error::{Error, Result};
use crate::model::ChangePosition;
use crate::storage::{ValueOwner, keys, metadata};

/// Distinguishes the key of a change cursor from that of a log cursor, which has no suffix.
pub const CHANGE_CURSOR_SUFFIX: &[u8] = b"q";

/// The end of the feed. It is the default until a table is first captured.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ChangeHead {
    pub next: ChangePosition,
    /// The size of all entries that were appended since the last restart.
    pub appended_bytes: u64,
}

impl Meta for ChangeHead {
    const NAME: &str = "changes";
}

impl ChangeHead {
    /// Stages an entry, and returns the position after it. Its epoch is a hash of the previous one
    /// and `salt`, which must differ between two histories that diverge here.
    pub fn append(
        journal: &mut Journal,
        salt: u64,
        change: Option<StoredChange>,
    ) -> Result<ChangePosition> {
        let head = Self::load(&journal.buffer)?;
        let epoch = xxh3_64_with_seed(&salt.to_le_bytes(), head.next.epoch);
        let key = ChangeEntry::build_key(head.next.number);
        let row = ChangeEntry { epoch, change }.encode();
        journal.set(&key, Some(&row))?;
        let next = ChangePosition { number: head.next.number + 1, epoch };
        let appended_bytes = head.appended_bytes + (key.len() + row.len()) as u64;
        journal.save(&Self { next, appended_bytes })?;
        Ok(next)
    }

    /// Makes the entry of `change`, which is appended next, keep and count its large values.
    pub fn retain_values(journal: &mut Journal, change: &StoredChange) -> Result<()> {
        let mut head = Self::load(&journal.buffer)?;
        let [old, new] = change.list_references()?;
        let only_new = new
            .iter()
            .filter(|reference| old.binary_search_by_key(&reference.id.0, |old| old.id.0).is_err());
        for reference in old.iter().chain(only_new) {
            ValueOwner::record_change(journal, reference.id, head.next.number)?;
        }
        head.appended_bytes += change.get_value_bytes()?;
        journal.save(&head)
    }
}

/// Which positions are valid.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ChangeBounds {
    /// The oldest retained position.
    pub first: ChangePosition,
    /// No entry has a lower number. Those between this and `first` await deletion.
    pub deleted_below: u64,
    /// How much of [`ChangeHead::appended_bytes`] has been pruned or erased.
    pub removed_bytes: u64,
    /// The store's [`RestoreCount`] at the last restart.
    restore_count: u64,
    /// Each table that has ever been captured, and since when if it still is.
    pub tables: BTreeMap<Box<str>, Option<ChangePosition>>,
    /// The position after the last change to `tables`.
    pub configured_at: ChangePosition,
}

impl Meta for ChangeBounds {
    const NAME: &str = "change bounds";
}

impl ChangeBounds {
    pub fn list_captured_tables(&self) -> impl Iterator<Item = &str> {
        self.tables.iter().filter(|(_, since)| since.is_some()).map(|(table, _)| &**table)
    }

    pub fn get_retained_bytes(&self, head: &ChangeHead) -> u64 {
        head.appended_bytes.saturating_sub(self.removed_bytes)
    }

    /// Whether [`configure`](Self::configure) has nothing to do.
    pub fn is_configured(&self, rows: &impl Rows, tables: &BTreeSet<&str>) -> Result<bool> {
        Ok(self.list_captured_tables().eq(tables.iter().copied())
            && (self.tables.is_empty() || !self.predates_restore(rows)?))
    }

    /// Makes `tables` the captured ones, and restarts the feed if a restore or repair has made its
    /// entries incomplete.
    pub fn configure(journal: &mut Journal, tables: &BTreeSet<&str>) -> Result<()> {
        let mut bounds = Self::load(&journal.buffer)?;
        if bounds.tables.is_empty() || bounds.predates_restore(&journal.buffer)? {
            bounds.restart(journal)?;
        }
        bounds.configured_at = ChangeHead::append(journal, generate_epoch()?, None)?;
        for (table, since) in &mut bounds.tables {
            since.take_if(|_| !tables.contains(&**table));
        }
        for &table in tables {
            bounds.tables.entry(table.into()).or_default().get_or_insert(bounds.configured_at);
        }
        journal.save(&bounds)
    }

    /// Invalidates every position so far, after records have changed without being captured.
    pub fn invalidate_positions(journal: &mut Journal) -> Result<()> {
        let mut bounds = Self::load(&journal.buffer)?;
        if bounds.tables.is_empty() { Ok(()) } else { bounds.restart(journal) }
    }

    fn restart(&mut self, journal: &mut Journal) -> Result<()> {
        let number = ChangeHead::load(&journal.buffer)?.next.number + 1;
        self.first = ChangePosition { number, epoch: generate_epoch()? };
        self.removed_bytes = 0;
        self.restore_count = RestoreCount::load(&journal.buffer)?.0;
        journal.save(&ChangeHead { next: self.first, appended_bytes: 0 })?;
        journal.save(self)
    }

    fn predates_restore(&self, rows: &impl Rows) -> Result<bool> {
        Ok(self.restore_count != RestoreCount::load(rows)?.0)
    }

    /// Fails if the entries from `position` on are no longer retained.
    pub fn check_retained(&self, position: ChangePosition) -> Result<()> {
        if position.number < self.first.number {
            let reason = "retention has passed it, or a restore, repair or install came after it";
            return Err(Error::ChangesUnavailable { position, reason });
        }
        Ok(())
    }

    /// Fails unless `position` is a retained position of this store's history.
    pub fn check_position(&self, rows: &impl Rows, position: ChangePosition) -> Result<()> {
        self.check_retained(position)?;
        let expected_epoch = if position.number == self.first.number {
            Some(self.first.epoch)
        } else {
            let previous = rows.get(&ChangeEntry::build_key(position.number - 1))?;
            previous.as_deref().map(ChangeEntry::decode).transpose()?.map(|entry| entry.epoch)
        };
        if expected_epoch != Some(position.epoch) || self.predates_restore(rows)? {
            let reason = "it is from another store, or from before a restore or repair";
            return Err(Error::ChangesUnavailable { position, reason });
        }
        Ok(())
    }
}

/// The numbers of the last entries that bypassed the log. Views show them before they are durable,
/// which they are only once the engine holds them.
#[derive(Default, Serialize, Deserialize)]
pub struct UnloggedChanges(pub Range<u64>);

impl Meta for UnloggedChanges {
    const NAME: &str = "unlogged changes";
}

impl UnloggedChanges {
    /// Records the entries since `previous_head`, if there are any.
    pub fn save_since(journal: &mut Journal, previous_head: ChangeHead) -> Result<()> {
        let numbers = previous_head.next.number..ChangeHead::load(&journal.buffer)?.next.number;
        if numbers.is_empty() { Ok(()) } else { journal.save(&Self(numbers)) }
    }
}

pub fn generate_epoch() -> Result<u64> {
    Ok(getrandom::u64().map_err(std::io::Error::from)?)
}

pub fn build_change_cursor_key(name: &str) -> Result<Key> {
    Limits::check_name("cursor name", name)?;
    Ok(Keyspace::Cursors.build_key(name, CHANGE_CURSOR_SUFFIX))
}

pub fn decode_change_cursor(row: &[u8]) -> Result<ChangePosition> {
    metadata::decode(row, "change cursor")
}

/// Each change cursor's name and position.
pub fn read_change_cursors(rows: &impl Rows) -> Result<Vec<(String, ChangePosition)>> {
    let mut cursors = Vec::new();
    for_each_row(rows, Keyspace::Cursors.full_range(), |key, row| {
        let (name, suffix) = keys::split_key(key).ok_or(Error::DamagedRow("cursor"))?;
        if suffix == CHANGE_CURSOR_SUFFIX {
            cursors.push((name, decode_change_cursor(row)?));
        }
        Ok(())
    })?;
    Ok(cursors)
}
