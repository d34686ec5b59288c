//! Adding and removing hooks and indexes. Their rows are built and deleted in small commits, called
//! *batches*, between which other commits can run.

mod hooks;
mod indexes;
mod orphans;

pub use orphans::OrphanSweep;

use applyonce_engine::{Cursor, KeyRange};

use super::commit_log::CommitLog;
use crate::error::Result;
use crate::hook::HookRunner;
use crate::storage::Journal;

/// A batch ends after this many rows, or once it has read or written this many bytes.
pub const BATCH_ROWS: usize = 256;
const BATCH_BYTES: usize = 1 << 20;

/// The parts of the committer that a backfill needs.
pub struct Backfiller<'a> {
    commit_log: &'a mut CommitLog,
    runner: &'a mut HookRunner,
    orphans: &'a mut OrphanSweep,
}

impl<'a> Backfiller<'a> {
    pub(super) fn new(
        commit_log: &'a mut CommitLog,
        runner: &'a mut HookRunner,
        orphans: &'a mut OrphanSweep,
    ) -> Self {
        Self { commit_log, runner, orphans }
    }
}

/// Visits the first batch of rows in `range`. Returns the lowest key that is left, or `None` if it
/// has reached the end.
fn visit_batch(
    journal: &mut Journal,
    range: KeyRange,
    mut visit: impl FnMut(&mut Journal, &[u8], &[u8]) -> Result<()>,
) -> Result<Option<Vec<u8>>> {
    let mut cursor = Cursor::forward(range.clone()).with_expected_rows(BATCH_ROWS);
    let mut row_count = 0;
    let mut read_bytes = 0;
    while let Some((key, row)) = cursor.next(&journal.buffer)? {
        visit(journal, key, row)?;
        row_count += 1;
        read_bytes += row.len();
        if row_count == BATCH_ROWS || read_bytes.max(journal.entry.len()) >= BATCH_BYTES {
            return Ok(Some(range.above(key).start));
        }
    }
    Ok(None)
}
