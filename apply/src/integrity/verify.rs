//! Checking an open store against itself.
//!
//! Every checked invariant is preserved by later commits, so each step takes a new view. A
//! verification therefore pins no memory, holds no lock and delays no purge.

use applyonce_audit::log::{Entry, ScanItem};
use applyonce_engine::{Cursor, KeyRange};

use super::indexes::IndexChecker;
use super::large_values::{check_logged_values, check_row_value, list_row_references};
use super::log_entries::check_log_entry;
use super::report::{Problem, Verification};
use super::rows::check_stored_row;
use crate::error::Result;
use crate::inner::StoreInner;
use crate::storage::{Meta, Progress};

const STEP_ROWS: u64 = 4096;

/// Checks the log and then the rows, and calls `progress` with the report so far.
pub fn verify_store(
    inner: &StoreInner,
    mut progress: impl FnMut(&Verification),
) -> Result<Verification> {
    let _span = tracing::info_span!("verify").entered();
    inner.sync_deferred();
    let mut report = Verification::default();
    verify_log(inner, &mut report, &mut progress)?;
    let mut unread = Some(KeyRange::default());
    while let Some(range) = unread {
        unread = verify_row_batch(inner, range, &mut report)?;
        progress(&report);
    }
    Ok(report)
}

fn verify_log(
    inner: &StoreInner,
    report: &mut Verification,
    progress: &mut impl FnMut(&Verification),
) -> Result<()> {
    for positions in inner.log.segment_positions() {
        inner.log.scan_integrity(positions, |found| {
            match found {
                ScanItem::Loss(loss) => report.add(Problem::Log(loss)),
                ScanItem::Entry(_, Entry::Local(_)) => {}
                ScanItem::Entry(position, Entry::Transaction(encoded)) => {
                    let mut problems =
                        inner.read(|rows| check_log_entry(rows, position, encoded))?;
                    problems.extend(check_logged_values(inner, position, encoded)?);
                    for problem in problems {
                        report.add(problem);
                    }
                    report.transactions += 1;
                    progress(report);
                }
            }
            Result::<()>::Ok(())
        })?;
        report.segments += 1;
    }
    Ok(())
}

/// Checks up to `STEP_ROWS` rows of `range`, and returns the unchecked part of it.
fn verify_row_batch(
    inner: &StoreInner,
    range: KeyRange,
    report: &mut Verification,
) -> Result<Option<KeyRange>> {
    let tables = inner.with_committer(|committer| Ok(committer.tables().clone()))?;
    let (row_count, problems, remaining, values) = inner.read(|view| {
        let mut cursor = Cursor::forward(range.clone());
        let mut problems = Vec::new();
        // A progress row that does not decode is reported when the scan reaches it.
        let progress = Progress::load(view).ok();
        let indexes = IndexChecker::new(view, &inner.node)?;
        let mut values = Vec::new();
        let mut row_count = 0;
        while let Some((key, value)) = cursor.next(view)? {
            problems.extend(check_stored_row(view, &tables, progress, key, value)?);
            problems.extend(indexes.check_row(key, value)?);
            if inner.node.values.is_used() {
                let references = list_row_references(view, key, value)?.into_iter();
                values.extend(
                    references.map(|(record, reference)| (key.to_vec(), record, reference)),
                );
            }
            row_count += 1;
            if row_count == STEP_ROWS {
                return Ok((row_count, problems, Some(range.clone().above(key)), values));
            }
        }
        Ok((row_count, problems, None, values))
    })?;
    report.rows += row_count;
    for problem in problems {
        report.add(problem);
    }
    // Without the view, since reading the files can take long.
    for (key, record, reference) in values {
        inner.check_open()?;
        if let Some(problem) = check_row_value(inner, &key, &record, reference)? {
            report.add(problem);
        }
    }
    Ok(remaining)
}
