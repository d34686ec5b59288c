//! A commit that is larger than memory. Its changes accumulate in a scratch engine that overlays
//! the store's rows, and are then written to the store's engine as a single batch.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{BufferView, BufferWriter, Cursor, Rows, WriteBuffer};
use crate::{Batch, Direction, Engine, KeyRange, Result, Snapshot, VisitChange, VisitRow};

/// The first byte of a scratch row's value is a tag. The new value follows `SET_TAG`.
const SET_TAG: u8 = 1;
const DELETE_TAG: u8 = 0;

/// The changes that a spilling writer has frozen, as a batch for [`BufferWriter::write_through`].
pub struct Spill {
    _buffer: WriteBuffer,
    scratch: Arc<Mutex<Box<dyn Engine>>>,
}

impl BufferWriter {
    /// Creates a second writer over this one's rows, whose checkpoints go to `scratch`, an empty
    /// engine. This writer must make no change while the second is in use.
    ///
    /// # Errors
    ///
    /// As for [`WriteBuffer::open`].
    pub fn spill(&self, scratch: Box<dyn Engine>, capacity_bytes: usize) -> Result<(Spill, Self)> {
        let scratch = Arc::new(Mutex::new(scratch));
        let engine =
            ScratchEngine { engine: Arc::clone(&scratch), base: self.view(self.sequence()) };
        let (buffer, writer) = WriteBuffer::open(Box::new(engine), capacity_bytes)?;
        Ok((Spill { _buffer: buffer, scratch }, writer))
    }
}

impl Batch for Spill {
    fn for_each(&self, visit: &mut VisitChange) -> Result<()> {
        let changes = ScratchRows(self.scratch.lock().snapshot()?);
        let mut cursor = Cursor::forward(KeyRange::default());
        while let Some((key, change)) = cursor.next(&changes)? {
            visit(key, decode_change(change))?;
        }
        Ok(())
    }
}

fn decode_change(change: &[u8]) -> Option<&[u8]> {
    change.strip_prefix(&[SET_TAG])
}

struct ScratchEngine {
    engine: Arc<Mutex<Box<dyn Engine>>>,
    base: BufferView,
}

impl Engine for ScratchEngine {
    fn write(&mut self, batch: &dyn Batch) -> Result<()> {
        self.engine.lock().write(&TaggedBatch(batch))
    }

    fn snapshot(&self) -> Result<Box<dyn Snapshot>> {
        let changes = ScratchRows(self.engine.lock().snapshot()?);
        Ok(Box::new(ScratchSnapshot { changes, base: self.base.clone() }))
    }
}

/// Stores every change as a tagged row, so that a deletion hides the row of the base.
struct TaggedBatch<'a>(&'a dyn Batch);

impl Batch for TaggedBatch<'_> {
    fn for_each(&self, visit: &mut VisitChange) -> Result<()> {
        let mut change = Vec::new();
        self.0.for_each(&mut |key, value| {
            change.clear();
            change.push(if value.is_some() { SET_TAG } else { DELETE_TAG });
            change.extend_from_slice(value.unwrap_or_default());
            visit(key, Some(&change))
        })
    }
}

struct ScratchRows(Box<dyn Snapshot>);

impl Rows for ScratchRows {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.0.get(key)
    }

    fn scan(&self, range: &KeyRange, direction: Direction, visit: &mut VisitRow) -> Result<()> {
        self.0.scan(range, direction, visit)
    }
}

struct ScratchSnapshot {
    changes: ScratchRows,
    base: BufferView,
}

impl Snapshot for ScratchSnapshot {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        match self.changes.get(key)? {
            Some(change) => Ok(decode_change(&change).map(<[u8]>::to_vec)),
            None => self.base.get(key),
        }
    }

    fn scan(&self, range: &KeyRange, direction: Direction, visit: &mut VisitRow) -> Result<()> {
        let mut change_cursor = Cursor::new(range.clone(), direction);
        let mut base_cursor = Cursor::new(range.clone(), direction);
        let mut change = change_cursor.next(&self.changes)?;
        let mut base_row = base_cursor.next(&self.base)?;
        loop {
            let ordering = match (change, base_row) {
                (Some((changed_key, _)), Some((base_key, _))) => {
                    direction.compare(changed_key, base_key)
                }
                (Some(_), None) => Ordering::Less,
                (None, Some(_)) => Ordering::Greater,
                (None, None) => return Ok(()),
            };
            let row = match change {
                Some((key, change)) if ordering.is_le() => {
                    decode_change(change).map(|value| (key, value))
                }
                _ => base_row,
            };
            if let Some((key, value)) = row
                && visit(key, value).is_break()
            {
                return Ok(());
            }
            if ordering.is_le() {
                change = change_cursor.next(&self.changes)?;
            }
            if ordering.is_ge() {
                base_row = base_cursor.next(&self.base)?;
            }
        }
    }
}

impl fmt::Debug for Spill {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Spill").finish_non_exhaustive()
    }
}
