//! The work that a change of a table's budget leaves: counting its existing records, evicting what
//! is over a lower budget, and deleting the usage rows once it has none.

use std::time::Instant;

use applyonce_engine::Cursor;

use crate::commit::Committer;
use crate::error::Result;
use crate::inner::StoreInner;
use crate::merge::Row;
use crate::storage::{CountedTables, Keyspace, Meta, RecordUsage, keys};

/// The commit lock is released after this many rows, or this many evicted bytes.
const STEP_ROWS: usize = 1024;
const STEP_BYTES: u64 = 256 << 10;

/// Works until `deadline`. Returns whether nothing is left that this program can do.
pub fn apply_budgets(inner: &StoreInner, deadline: Option<Instant>) -> Result<bool> {
    if inner.read(CountedTables::load)?.0.is_empty() {
        return Ok(true);
    }
    let engine_bytes = inner.directory.measure_engine_bytes()?;
    let is_writable = inner.with_committer(|committer| {
        committer.hooks().usage.engine_bytes = engine_bytes;
        Ok(committer.check_writable().is_ok())
    })?;
    while is_writable && !inner.with_commit_lock_synced(run_step)? {
        inner.check_open()?;
        if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Returns whether nothing is left to do.
fn run_step(committer: &mut Committer) -> Result<bool> {
    for (table, resume_from) in CountedTables::load(committer.rows())?.0 {
        if !committer.hooks().usage.has_budget(&Keyspace::Records.build_key(&table, &[])) {
            delete_usage_rows(committer, &table)?;
            return Ok(false);
        }
        if let Some(resume_from) = resume_from {
            count_records(committer, &table, &resume_from)?;
            return Ok(false);
        }
    }
    committer.evict_over_budget(STEP_BYTES)
}

fn count_records(committer: &mut Committer, table: &str, resume_from: &[u8]) -> Result<()> {
    committer.commit_with_hooks(|hooks, journal| {
        let mut cursor = Cursor::forward(Keyspace::Records.name_range(table).at_least(resume_from));
        let mut next_key = None;
        for _ in 0..STEP_ROWS {
            let Some((record, row)) = cursor.next(&journal.buffer)? else {
                next_key = None;
                break;
            };
            hooks.usage.recount_row(journal, record, &Row::decode(Some(row))?)?;
            next_key = Some([record, &[0]].concat().into());
        }
        let mut counted = CountedTables::load(&journal.buffer)?;
        counted.0.insert(table.into(), next_key);
        journal.save(&counted)
    })
}

fn delete_usage_rows(committer: &mut Committer, table: &str) -> Result<()> {
    committer.commit_rows(|journal| {
        let table_row = Keyspace::CacheUsage.build_key(table, &[]);
        let mut cursor = Cursor::forward(Keyspace::CacheUsage.name_range(table).above(&table_row));
        for _ in 0..STEP_ROWS {
            let Some((key, _)) = cursor.next(&journal.buffer)? else {
                let mut counted = CountedTables::load(&journal.buffer)?;
                counted.0.remove(table);
                return journal.save(&counted);
            };
            let record = keys::with_keyspace(key, Keyspace::Records);
            let usage = RecordUsage::load(&journal.buffer, &record)?;
            RecordUsage::replace(journal, &record, usage, None)?;
        }
        Ok(())
    })
}
