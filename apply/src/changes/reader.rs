//! Reading the entries of the change feed, and grouping them by transaction.

use std::sync::Arc;

use applyonce_engine::{BufferView, Rows};

use super::batch::{ChangeBatch, RecordChange};
use super::filter::ChangeFilter;
use crate::error::{Error, Result};
use crate::inner::StoreInner;
use crate::model::ChangePosition;
use crate::read::FeedReader;
use crate::storage::{
    CHANGE_ENTRY, ChangeBounds, ChangeEntry, ChangeHead, Meta, Progress, UnloggedChanges,
};

/// A batch ends with the change that takes it past this size.
const MAX_BATCH_BYTES: usize = 1 << 20;
/// A search for the next selected change takes a new view after this many entries.
const MAX_SKIPPED_ENTRIES: u64 = 4096;

/// Entries are read by key, since a scan would make the write buffer sort its rows.
pub struct ChangeReader {
    inner: Arc<StoreInner>,
    filter: ChangeFilter,
    position: ChangePosition,
    limits: Option<ReadLimits>,
    /// The number and row of the entry that ended the last batch, and begins the next.
    lookahead: Option<(u64, Vec<u8>)>,
}

/// What the reader knows of the store, until the log's durable mark moves.
#[derive(Clone, Copy)]
struct ReadLimits {
    durable_mark: u64,
    /// The number of the first entry that is not durable.
    end_number: u64,
    has_markers: bool,
}

impl ChangeReader {
    /// `position` must have passed [`ChangeBounds::check_position`].
    pub fn new(inner: &Arc<StoreInner>, filter: ChangeFilter, position: ChangePosition) -> Self {
        Self { inner: Arc::clone(inner), filter, position, limits: None, lookahead: None }
    }

    fn load_limits(&self, rows: &BufferView, durable_mark: u64) -> Result<ReadLimits> {
        self.filter.check_complete_from(&ChangeBounds::load(rows)?, self.position)?;
        let mut end_number = ChangeHead::load(rows)?.next.number;
        let UnloggedChanges(unlogged) = UnloggedChanges::load(rows)?;
        if self.position.number < unlogged.end {
            // The call fails while the engine has a write that may not be durable.
            let checkpointed =
                self.inner.buffer.get_checkpointed(&ChangeHead::key()).ok().flatten();
            if ChangeHead::decode(checkpointed)?.next.number < unlogged.end {
                end_number = unlogged.start;
            }
        }
        let has_markers = Progress::load(rows)?.highest_marker.is_some();
        Ok(ReadLimits { durable_mark, end_number, has_markers })
    }

    /// Reads one batch or skips some entries. It moves the position only if it succeeds.
    fn read_step(&mut self, rows: &BufferView, limits: ReadLimits) -> Result<Option<ChangeBatch>> {
        let mut position = self.position;
        let mut identity = None;
        let mut changes = Vec::new();
        let mut size_bytes = 0;
        let mut ends_transaction = true;
        while position.number < limits.end_number {
            if changes.is_empty() && position.number - self.position.number >= MAX_SKIPPED_ENTRIES {
                break;
            }
            let row = self.read_entry(rows, position.number)?;
            let entry = ChangeEntry::decode(&row)?;
            if !changes.is_empty() && !entry.continues_transaction() {
                self.lookahead = Some((position.number, row));
                break;
            }
            if let Some(mut stored) = entry.change
                && self.filter.matches(stored.record)
            {
                // Split only before a selected change, so that a later batch ends the transaction.
                if size_bytes >= MAX_BATCH_BYTES {
                    ends_transaction = false;
                    break;
                }
                if limits.has_markers {
                    stored.erase_covered(rows)?;
                }
                if changes.is_empty() {
                    identity = stored.get_identity();
                }
                let change = RecordChange::from_stored(&self.inner.node, &stored)?;
                size_bytes += change.get_size_bytes();
                changes.push(change);
            }
            position = ChangePosition { number: position.number + 1, epoch: entry.epoch };
        }
        self.position = position;
        if changes.is_empty() {
            return Ok(None);
        }
        Ok(Some(ChangeBatch { identity, changes, ends_transaction, position }))
    }

    fn read_entry(&mut self, rows: &BufferView, number: u64) -> Result<Vec<u8>> {
        if let Some((lookahead_number, row)) = self.lookahead.take()
            && lookahead_number == number
        {
            return Ok(row);
        }
        if let Some(row) = rows.get(&ChangeEntry::build_key(number))? {
            return Ok(row);
        }
        // `rows` can be newer than the cached limits.
        ChangeBounds::load(rows)?.check_retained(self.position)?;
        Err(Error::DamagedRow(CHANGE_ENTRY))
    }

    /// Returns the batch, if any, and whether the reader is at the end.
    fn read_from_new_view(&mut self) -> Result<(Option<ChangeBatch>, bool)> {
        let durable_mark = self.inner.log.durable_mark();
        let rows = self.inner.get_durable_view();
        let limits = match self.limits {
            Some(limits) if limits.durable_mark == durable_mark => limits,
            _ => *self.limits.insert(self.load_limits(&rows, durable_mark)?),
        };
        let batch = self.read_step(&rows, limits)?;
        Ok((batch, self.position.number >= limits.end_number))
    }
}

impl FeedReader for ChangeReader {
    type Item = ChangeBatch;
    type Position = ChangePosition;

    fn position(&self) -> ChangePosition {
        self.position
    }

    fn seek(&mut self, position: ChangePosition) {
        if position != self.position {
            self.position = position;
            self.limits = None;
        }
    }

    fn read(&mut self) -> Result<Option<ChangeBatch>> {
        loop {
            self.inner.check_open()?;
            match self.read_from_new_view() {
                Ok((None, false)) | Err(Error::Engine(applyonce_engine::Error::ViewExpired)) => {}
                result => return result.map(|(batch, _)| batch),
            }
        }
    }

    fn get_size_bytes(batch: &ChangeBatch) -> usize {
        batch.changes.iter().map(RecordChange::get_size_bytes).sum()
    }

    fn list_keys(batch: &ChangeBatch) -> impl Iterator<Item = (&str, &[u8])> {
        batch.changes.iter().map(|change| (change.table(), change.key()))
    }
}
