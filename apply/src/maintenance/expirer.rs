//! Telling hooks, indexes and change feeds of records that have expired. Expiring is not a write:
//! only their rows and the [`ExpiryWatermark`] change. If the clock is set back, so is the
//! watermark, and they see those records return, as reads do.

use std::time::Duration;

use applyonce_engine::{Cursor, Direction, KeyRange, Rows};

use crate::commit::Committer;
use crate::error::Result;
use crate::hook::{Cause, Change};
use crate::inner::StoreInner;
use crate::merge::Row;
use crate::record::{HookTime, Record};
use crate::storage::{
    ExpiryWatermark, Keyspace, Meta, build_expiry_key, has_row, parse_expiry_key,
};

/// How often the expirer's thread looks for records that have expired.
pub const EXPIRY_INTERVAL: Duration = Duration::from_millis(200);
/// The commit lock is released after this many records.
const STEP_RECORDS: usize = 512;

/// Reports every expiry up to now. Returns whether it could: a program that lacks a hook cannot.
pub fn report_expiries(inner: &StoreInner) -> Result<bool> {
    loop {
        inner.check_open()?;
        let is_due = inner.read(|rows| {
            let watermark = ExpiryWatermark::load(rows)?.0;
            let has_entries =
                !watermark.is_empty() || has_row(rows, Keyspace::Expiries.full_range())?;
            if !has_entries {
                return Ok(false);
            }
            let target = build_expiry_key(inner.get_expiry_version().next(), &[]);
            Ok(*watermark > *target || has_row(rows, build_range(&watermark, &target))?)
        })?;
        if !is_due {
            return Ok(true);
        }
        if inner.with_committer(|committer| Ok(committer.check_writable().is_err()))? {
            return Ok(false);
        }
        inner.with_commit_lock_synced(run_step)?;
    }
}

fn build_range(start: &[u8], end: &[u8]) -> KeyRange {
    Keyspace::Expiries.full_range().at_least(start).below(end)
}

/// Moves the watermark towards the present.
fn run_step(committer: &mut Committer) -> Result<()> {
    let watermark = ExpiryWatermark::load(committer.rows())?.0;
    let target = build_expiry_key(committer.get_expiry_version().next(), &[]).to_vec();
    let is_forward = watermark < target;
    let mut cursor = if is_forward {
        Cursor::forward(build_range(&watermark, &target))
    } else {
        Cursor::new(build_range(&target, &watermark), Direction::Reverse)
    };
    for _ in 0..STEP_RECORDS {
        let Some((entry, _)) = cursor.next(committer.rows())? else {
            return committer.commit_rows(|journal| journal.save(&ExpiryWatermark(target)));
        };
        let successor: &[u8] = if is_forward { &[0] } else { &[] };
        move_past_entry(committer, entry, ExpiryWatermark([entry, successor].concat()))?;
    }
    Ok(())
}

fn move_past_entry(
    committer: &mut Committer,
    entry: &[u8],
    watermark: ExpiryWatermark,
) -> Result<()> {
    let (expires_at, key) = parse_expiry_key(entry)?;
    let node = committer.node().clone();
    committer.commit_with_hooks(|hooks, journal| {
        let row = journal.buffer.get(key)?;
        if Row::decode(row.as_deref())?.expires_at() != Some(expires_at) {
            return journal.set(entry, None);
        }
        let old = &Record::new(&node, key, row.clone(), &HookTime(&journal.buffer))?;
        journal.save(&watermark)?;
        if !hooks.observes(key) {
            return Ok(());
        }
        let new = &Record::new(&node, key, row, &HookTime(&journal.buffer))?;
        let change = Change { old, new, is_forget: false, cause: Cause::Expiry };
        hooks.run_for_single_change(&change, journal)
    })
}
