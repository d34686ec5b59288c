//! Retention of the change feed: deleting its oldest entries.

use std::sync::Arc;

use applyonce_engine::{Cursor, Rows};

use crate::error::Result;
use crate::inner::StoreInner;
use crate::model::ChangePosition;
use crate::storage::{
    ChangeBounds, ChangeEntry, ChangeHead, Keyspace, Meta, Retention, keys, read_change_cursors,
};

/// One commit deletes at most this many entries, or about this many bytes of them.
const MAX_STEP_ENTRIES: u64 = 16 << 10;
const MAX_STEP_BYTES: u64 = 32 << 20;

/// Deletes the oldest entries of the change feed, as the store's [`Retention`] says.
pub struct ChangePruner {
    inner: Arc<StoreInner>,
}

/// The entries that one commit deletes.
struct Step {
    /// The feed's first position when the step was planned.
    planned_at: ChangePosition,
    cursors: Vec<(String, ChangePosition)>,
    numbers: Vec<u64>,
    /// The new first position, and the size of the entries between the two.
    first: ChangePosition,
    bytes: u64,
}

impl ChangePruner {
    pub fn new(inner: Arc<StoreInner>) -> Self {
        Self { inner }
    }

    /// Prunes at most the entries that exist now, so that it ends under any rate of commits.
    pub fn prune(&self) -> Result<()> {
        let end_number = self.inner.read(ChangeHead::load)?.next.number;
        let has_large_values = self.inner.node.values.is_used();
        while let Some(step) =
            self.inner.read(|rows| plan_step(rows, end_number, has_large_values))?
        {
            self.inner.check_open()?;
            self.commit_step(&step)?;
        }
        Ok(())
    }

    fn commit_step(&self, step: &Step) -> Result<()> {
        self.inner.with_commit_lock_synced(|committer| {
            let mut bounds = ChangeBounds::load(committer.rows())?;
            // A cursor that was saved meanwhile may need the entries, so the caller plans again.
            let is_needed = |cursor: &(String, ChangePosition)| {
                (step.planned_at..step.first).contains(&cursor.1) && !step.cursors.contains(cursor)
            };
            if bounds.first != step.planned_at
                || read_change_cursors(committer.rows())?.iter().any(is_needed)
            {
                return Ok(());
            }
            bounds.first = step.first;
            bounds.removed_bytes += step.bytes;
            committer.commit_rows(|journal| {
                for &number in &step.numbers {
                    journal.set(&ChangeEntry::build_key(number), None)?;
                    bounds.deleted_below = number + 1;
                }
                journal.save(&bounds)
            })
        })
    }
}

/// The next entries below `end_number` to delete, if there are any.
fn plan_step(rows: &impl Rows, end_number: u64, has_large_values: bool) -> Result<Option<Step>> {
    let bounds = ChangeBounds::load(rows)?;
    if bounds.deleted_below >= end_number {
        return Ok(None);
    }
    // Without a captured table, no position is valid.
    let retention = match bounds.list_captured_tables().next() {
        Some(_) => Retention::load(rows)?,
        None => Retention { bytes: 0, cap_bytes: 0 },
    };
    let retained_bytes = bounds.get_retained_bytes(&ChangeHead::load(rows)?);
    let cursors = read_change_cursors(rows)?;
    let cursor_numbers = cursors.iter().map(|(_, position)| position.number);
    let mut held_numbers: Vec<_> = cursor_numbers.collect();
    held_numbers.sort_unstable();
    let mut step = Step {
        planned_at: bounds.first,
        cursors,
        numbers: Vec::new(),
        first: bounds.first,
        bytes: 0,
    };

    let range = Keyspace::Changes.full_range();
    let range = range.at_least(&ChangeEntry::build_key(bounds.deleted_below));
    let is_within_retention = retained_bytes <= retention.bytes;
    let end_number = if is_within_retention { bounds.first.number } else { end_number };
    let mut cursor = Cursor::forward(range.below(&ChangeEntry::build_key(end_number)));
    while let Some((key, row)) = cursor.next(rows)? {
        let number = keys::parse_number(key)?;
        if number >= bounds.first.number {
            let kept_bytes = retained_bytes.saturating_sub(step.bytes);
            let is_held =
                kept_bytes <= retention.cap_bytes && held_numbers.binary_search(&number).is_ok();
            if kept_bytes <= retention.bytes || is_held {
                break;
            }
            let entry = ChangeEntry::decode(row)?;
            step.first = ChangePosition { number: number + 1, epoch: entry.epoch };
            step.bytes += (key.len() + row.len()) as u64;
            if has_large_values && let Some(change) = entry.change {
                step.bytes += change.get_value_bytes()?;
            }
        }
        step.numbers.push(number);
        if step.numbers.len() as u64 == MAX_STEP_ENTRIES || step.bytes >= MAX_STEP_BYTES {
            break;
        }
    }
    Ok((!step.numbers.is_empty()).then_some(step))
}
