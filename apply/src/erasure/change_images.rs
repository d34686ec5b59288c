//! Removing forgotten values and dropped bodies from the entries of the change feed.

use applyonce_engine::{Cursor, Direction, KeyRange, Rows};
use foldhash::HashSet;

use super::dropped_bodies::DroppedBodies;
use super::purger::Batch;
use crate::error::Result;
use crate::inner::StoreInner;
use crate::merge::{Row, Rules};
use crate::model::State;
use crate::storage::{
    ChangeBounds, ChangeEntry, ChangeHead, Image, Key, Keyspace, Meta, StoredTables, keys,
};
use crate::table::Tables;

/// One view reads this many bytes of entries, and one commit rewrites the affected ones among them.
const STEP_BYTES: usize = 4 << 20;

/// Reads the entries from the newest to the oldest.
struct ImageEraser<'a> {
    forgotten: &'a Batch,
    dropped: &'a DroppedBodies,
    bounds: ChangeBounds,
    tables: Tables,
    /// The records in `dropped` for which an entry has been read that leaves them without a body.
    /// Only older images are stripped: a copy needs those of a body that has returned since.
    bodiless: HashSet<Key>,
}

#[derive(Default)]
struct Step {
    /// The key, new row and decrease in counted size of each entry that has changed.
    rewritten: Vec<(Key, Vec<u8>, i64)>,
    bodiless: HashSet<Key>,
    unread: Option<KeyRange>,
}

/// Overwrites the entries that have an image which a forget covers, or a body that was dropped. The
/// old bytes are then dead space, which the rest of the purge removes. The caller holds the jobs'
/// lock, so no entry is pruned meanwhile.
pub fn erase_change_images(
    inner: &StoreInner,
    forgotten: &Batch,
    dropped: &DroppedBodies,
) -> Result<()> {
    let (bounds, head, stored_tables) = inner.read(|rows| {
        Ok((ChangeBounds::load(rows)?, ChangeHead::load(rows)?, StoredTables::load(rows)?))
    })?;
    let was_captured = |record: &Key| {
        keys::split_key(record).is_some_and(|(table, _)| bounds.tables.contains_key(table.as_str()))
    };
    if bounds.tables.is_empty() || !forgotten.keys().chain(dropped.list_records()).any(was_captured)
    {
        return Ok(());
    }
    let range = Keyspace::Changes.full_range();
    let range = range.at_least(&ChangeEntry::build_key(bounds.deleted_below));
    let mut unread = Some(range.below(&ChangeEntry::build_key(head.next.number)));
    let tables = Tables::without_functions(&stored_tables);
    let mut eraser =
        ImageEraser { forgotten, dropped, bounds, tables, bodiless: HashSet::default() };
    while let Some(range) = unread {
        inner.check_open()?;
        let step = inner.read(|rows| eraser.read_step(rows, range.clone()))?;
        if !step.rewritten.is_empty() {
            commit_step(inner, &step)?;
        }
        eraser.bodiless.extend(step.bodiless);
        unread = step.unread;
    }
    Ok(())
}

impl ImageEraser<'_> {
    /// It changes nothing in `self`, since it is retried if its view expires.
    fn read_step(&self, rows: &impl Rows, range: KeyRange) -> Result<Step> {
        let mut step = Step::default();
        let mut read_bytes = 0;
        let mut cursor = Cursor::new(range.clone(), Direction::Reverse);
        while let Some((key, row)) = cursor.next(rows)? {
            let number = keys::parse_number(key)?;
            if let Some(erased) = self.erase_entry(rows, number, row, &mut step.bodiless)? {
                let removed_bytes = count_bytes(row)? - count_bytes(&erased)?;
                step.rewritten.push((key.into(), erased, removed_bytes));
            }
            read_bytes += row.len();
            if read_bytes >= STEP_BYTES {
                step.unread = Some(range.below(key));
                break;
            }
        }
        Ok(step)
    }

    /// The entry's new row, if it has anything to remove.
    fn erase_entry(
        &self,
        rows: &impl Rows,
        number: u64,
        row: &[u8],
        newly_bodiless: &mut HashSet<Key>,
    ) -> Result<Option<Vec<u8>>> {
        let (old_stub, new_stub);
        let mut entry = ChangeEntry::decode(row)?;
        let Some(change) = &mut entry.change else { return Ok(None) };
        let record = change.record;
        let mut is_changed = self.forgotten.contains_key(record) && change.erase_covered(rows)?;
        if self.dropped.contains(record) {
            let rules = self.tables.get(record).rules();
            new_stub = strip_body(&change.new, &rules)?;
            if new_stub.is_none() {
                newly_bodiless.insert(record.into());
            }
            if newly_bodiless.contains(record)
                || self.bodiless.contains(record)
                || !self.is_readable(number, record)
            {
                old_stub = strip_body(&change.old, &rules)?;
                for (image, stub) in [(&mut change.old, &old_stub), (&mut change.new, &new_stub)] {
                    if let Some(stub) = stub {
                        *image = Image { state: State::Stub, is_erased: true, row: Some(stub) };
                        is_changed = true;
                    }
                }
            }
        }
        Ok(is_changed.then(|| entry.encode()))
    }

    /// Whether any feed can read the entry. If not, the record's later changes may have no entries.
    fn is_readable(&self, number: u64, record: &[u8]) -> bool {
        let table = keys::split_key(record).map(|(table, _)| table).unwrap_or_default();
        let captured_since = self.bounds.tables.get(table.as_str()).copied().flatten();
        captured_since.is_some_and(|since| number >= since.max(self.bounds.first).number)
    }
}

/// The size of an entry's row, with the large values that retention counts for it.
fn count_bytes(row: &[u8]) -> Result<i64> {
    let value_bytes =
        ChangeEntry::decode(row)?.change.map_or(Ok(0), |change| change.get_value_bytes())?;
    Ok(row.len() as i64 + value_bytes as i64)
}

fn strip_body(image: &Image, rules: &Rules) -> Result<Option<Vec<u8>>> {
    Ok(Row::decode(image.row)?.strip_image_body(rules))
}

fn commit_step(inner: &StoreInner, step: &Step) -> Result<()> {
    inner.with_commit_lock_synced(|committer| {
        committer.commit_rows(|journal| {
            let mut bounds = ChangeBounds::load(&journal.buffer)?;
            for (key, row, removed_bytes) in &step.rewritten {
                journal.set(key, Some(row))?;
                if keys::parse_number(key)? >= bounds.first.number {
                    bounds.removed_bytes =
                        bounds.removed_bytes.saturating_add_signed(*removed_bytes);
                }
            }
            journal.save(&bounds)
        })
    })
}
