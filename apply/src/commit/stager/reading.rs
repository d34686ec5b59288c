//! Reading the rows and markers of the keys that a transaction writes, unless the result cannot
//! affect the merge.

use applyonce_audit::{Op, TransactionRef};
use applyonce_engine::Rows;
use smallvec::SmallVec;

use super::RecordStager;
use crate::commit::commit_log::CommitLog;
use crate::commit::target::{Target, Targets};
use crate::error::Result;
use crate::storage::{Key, Keyspace, read_marker, read_row};

impl RecordStager {
    /// The targets in the order of their last writes, which is the order that hooks see.
    pub fn read_targets(
        &mut self,
        commit_log: &CommitLog,
        transaction: &TransactionRef,
    ) -> Result<Targets> {
        let get_table_and_key =
            |index: &usize| (transaction.writes[*index].table, transaction.writes[*index].key);
        let mut indexes: SmallVec<usize, 8> = (0..transaction.writes.len()).collect();
        indexes.sort_by_key(get_table_and_key);
        let mut targets = Targets::new();
        let mut truncate: Option<usize> = None;
        for writes in
            indexes.chunk_by(|left, right| get_table_and_key(left) == get_table_and_key(right))
        {
            let (table, key) = get_table_and_key(&writes[0]);
            truncate.take_if(|truncate| get_table_and_key(truncate).0 != table);
            let record = Keyspace::Records.build_key(table, key);
            targets.push(self.read_target(commit_log, transaction, record, writes, truncate)?);
            // A table's truncates sort before its other writes, as they have no key.
            if key.is_empty() {
                truncate = writes.iter().copied().max_by_key(|&index| transaction.stamp(index));
            }
        }
        targets.sort_unstable_by_key(|target| target.writes.last().copied());
        Ok(targets)
    }

    fn read_target(
        &mut self,
        commit_log: &CommitLog,
        transaction: &TransactionRef,
        key: Key,
        writes: &[usize],
        truncated_by: Option<usize>,
    ) -> Result<Target> {
        let versions = writes.iter().map(|&index| transaction.stamp(index).version);
        let lowest = versions.clone().min().unwrap_or_default();
        let highest = versions.max().unwrap_or_default();
        let max_stored_version = self.version_filter.raise(&key, highest);
        let truncates = matches!(transaction.writes[writes[0]].op, Op::Truncate);
        if truncates {
            self.version_filter.raise_all(highest);
        }

        let mut ops = writes.iter().map(|&index| transaction.writes[index].op);
        // A write that replaces the whole record, and is newer than every write to its key, needs
        // the old row only for hooks.
        let needs_row = match ops.find(|op| !matches!(op, Op::Publish(_))) {
            // A message goes only to its record's residents.
            None => {
                truncated_by.is_some()
                    || commit_log.progress().tables_with_residency.may_contain(&key)
            }
            Some(Op::Patch(_) | Op::Relocate(_)) => true,
            // So that the old entry in the index of expiries is removed.
            Some(_) if transaction.writes[writes[0]].expires_at.is_some() => true,
            Some(_replaces_everything) => lowest <= max_stored_version || self.hooks.observes(&key),
        };
        let needs_marker =
            lowest <= max_stored_version && Some(lowest) <= commit_log.progress().highest_marker;

        let rows = commit_log.rows();
        let stored = if !needs_row {
            None
        } else if commit_log.progress().has_truncates {
            read_row(rows, &key)?
        } else {
            rows.get(&key)?
        };
        let marker = if needs_marker { read_marker(rows, &key)?.map(Box::new) } else { None };
        Ok(Target {
            stored,
            marker,
            raises_marker: false,
            truncates,
            truncated_by,
            writes: SmallVec::from(writes),
            key,
        })
    }
}
