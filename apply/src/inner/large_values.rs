//! Finding and deleting the value files that nothing refers to, for collection and for purges.

use applyonce_engine::{Cursor, KeyRange, Rows};

use super::StoreInner;
use crate::error::Result;
use crate::model::ValueId;
use crate::storage::ValueOwner;

/// One view reads this many owner rows, and one commit deletes at most as many.
pub const STEP_VALUES: usize = 4096;

impl StoreInner {
    /// Examines the first owner rows in `range`, and returns the values that no row refers to and
    /// that `is_candidate` accepts, with the rest of the range.
    pub fn find_unreferenced_values(
        &self,
        range: &KeyRange,
        is_candidate: impl Fn(ValueId, &ValueOwner) -> bool,
    ) -> Result<(Vec<ValueId>, Option<KeyRange>)> {
        self.check_open()?;
        self.read(|rows| {
            let mut cursor = Cursor::forward(range.clone());
            let mut ids = Vec::new();
            let mut row_count = 0;
            while let Some((key, row)) = cursor.next(rows)? {
                let id = ValueOwner::parse_key(key)?;
                let owner = ValueOwner::decode(row)?;
                if is_candidate(id, &owner) && !owner.is_in_rows(rows, id)? {
                    ids.push(id);
                }
                row_count += 1;
                if row_count == STEP_VALUES {
                    return Ok((ids, Some(range.clone().above(key))));
                }
            }
            Ok((ids, None))
        })
    }

    /// Durably deletes values. A checkpoint must have followed the view in which they were found
    /// unreferenced, since replay can pass a value of an earlier row to a merge function.
    pub fn delete_values(&self, ids: &[ValueId]) -> Result<()> {
        for ids in ids.chunks(STEP_VALUES) {
            self.check_open()?;
            // Files first: that works on a full disk, and the rows let a failure be retried.
            self.remove_value_files(ids)?;
            self.with_commit_lock_synced(|committer| {
                committer.commit_rows(|journal| {
                    ids.iter().try_for_each(|id| journal.set(&ValueOwner::build_key(*id), None))
                })
            })?;
        }
        Ok(())
    }

    /// Deletes the files that a crash, a failed sync or a failed install has left without an owner
    /// row. The caller holds the maintenance jobs' lock, so no install is running.
    pub fn delete_orphaned_values(&self) -> Result<()> {
        let files = &self.node.values;
        for ids in files.list_ids()?.chunks(STEP_VALUES) {
            self.check_open()?;
            let candidates = self.read(|rows| filter_unowned(rows, ids))?;
            if candidates.is_empty() {
                continue;
            }
            // Under the lock, recovery has decided the outcome of every earlier commit.
            let mut orphans = Vec::new();
            self.with_commit_lock_synced(|committer| {
                orphans = filter_unowned(committer.rows(), &candidates)?;
                orphans.retain(|id| !files.is_uncommitted(*id));
                Ok(())
            })?;
            self.remove_value_files(&orphans)?;
        }
        Ok(())
    }

    fn remove_value_files(&self, ids: &[ValueId]) -> Result<()> {
        let files = &self.node.values;
        ids.iter().try_for_each(|id| files.remove_file(*id))?;
        Ok(files.sync_directory()?)
    }
}

fn filter_unowned(rows: &impl Rows, ids: &[ValueId]) -> Result<Vec<ValueId>> {
    let mut unowned = Vec::new();
    for &id in ids {
        if rows.get(&ValueOwner::build_key(id))?.is_none() {
            unowned.push(id);
        }
    }
    Ok(unowned)
}
