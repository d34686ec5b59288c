//! Reading a range chunk by chunk, without holding a lock between chunks.

use std::fmt;
use std::ops::ControlFlow;

use crate::{Direction, KeyRange, Result, VisitRow};

/// An ordered map to read: a [`BufferView`](super::BufferView) or a [`BufferWriter`](super::BufferWriter).
pub trait Rows {
    /// The value of `key`.
    ///
    /// # Errors
    ///
    /// [`Error::ViewExpired`](crate::Error::ViewExpired) if the view has expired, or the engine's
    /// error if its read fails.
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>>;

    /// Visits the rows of `range` in order. `visit` runs under the buffer's locks, so it must be
    /// brief and must not use the buffer; a [`Cursor`] has neither restriction.
    ///
    /// # Errors
    ///
    /// As for [`get`](Self::get).
    fn scan(&self, range: &KeyRange, direction: Direction, visit: &mut VisitRow) -> Result<()>;
}

impl<R: Rows + ?Sized> Rows for &R {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        R::get(self, key)
    }

    fn scan(&self, range: &KeyRange, direction: Direction, visit: &mut VisitRow) -> Result<()> {
        R::scan(self, range, direction, visit)
    }
}

/// Chunks start small and grow, because many scans read only their first rows.
const FIRST_CHUNK_ROWS: usize = 4;
const MAX_CHUNK_ROWS: usize = 1024;
const MAX_CHUNK_BYTES: usize = 256 << 10;

/// A position in a scan. It borrows nothing, so its owner may write between steps.
pub struct Cursor {
    /// The range after the current chunk, or `None` if that chunk is the last.
    unread_range: Option<KeyRange>,
    direction: Direction,
    bytes: Vec<u8>,
    /// For each row of the chunk, the offsets in `bytes` of its start, its value and its end.
    chunk: Vec<[usize; 3]>,
    next_index: usize,
    /// The maximum row count of the next chunk.
    max_chunk_rows: usize,
}

impl Cursor {
    /// A cursor before the first row of `range`.
    pub fn new(range: KeyRange, direction: Direction) -> Self {
        Self {
            unread_range: Some(range),
            direction,
            bytes: Vec::new(),
            chunk: Vec::new(),
            next_index: 0,
            max_chunk_rows: FIRST_CHUNK_ROWS,
        }
    }

    /// Sizes the first chunk for `row_count` rows, so that one seek finds them all.
    pub fn with_expected_rows(self, row_count: usize) -> Self {
        let max_chunk_rows = row_count.clamp(1, MAX_CHUNK_ROWS);
        Self { max_chunk_rows, chunk: Vec::with_capacity(max_chunk_rows), ..self }
    }

    /// A cursor that reads `range` in ascending order.
    pub fn forward(range: KeyRange) -> Self {
        Self::new(range, Direction::Forward)
    }

    /// Returns the next key and value in `rows`, or `None` at the end of the range.
    ///
    /// # Errors
    ///
    /// The error of [`Rows::scan`], after which the cursor is at its end.
    pub fn next(&mut self, rows: &(impl Rows + ?Sized)) -> Result<Option<(&[u8], &[u8])>> {
        if self.next_index == self.chunk.len() {
            self.read_chunk(rows).inspect_err(|_| self.next_index = self.chunk.len())?;
        }
        let Some(&[start, value_start, end]) = self.chunk.get(self.next_index) else {
            return Ok(None);
        };
        self.next_index += 1;
        Ok(Some((&self.bytes[start..value_start], &self.bytes[value_start..end])))
    }

    fn read_chunk(&mut self, rows: &(impl Rows + ?Sized)) -> Result<()> {
        let Some(range) = self.unread_range.take() else { return Ok(()) };
        if range.is_empty() {
            return Ok(());
        }
        let max_rows = self.max_chunk_rows;
        self.max_chunk_rows = MAX_CHUNK_ROWS.min(max_rows * 4);
        let Self { bytes, chunk, .. } = self;
        bytes.clear();
        chunk.clear();
        self.next_index = 0;
        let mut is_full = false;
        rows.scan(&range, self.direction, &mut |key, value| {
            let start = bytes.len();
            if start == 0 {
                bytes.reserve(MAX_CHUNK_BYTES.min(max_rows * (key.len() + value.len()) / 4 * 5));
            }
            bytes.extend_from_slice(key);
            bytes.extend_from_slice(value);
            chunk.push([start, start + key.len(), bytes.len()]);
            is_full = chunk.len() >= max_rows || bytes.len() >= MAX_CHUNK_BYTES;
            if is_full { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        if is_full && let Some(&[start, value_start, _]) = chunk.last() {
            let last_key = &bytes[start..value_start];
            self.unread_range = Some(match self.direction {
                Direction::Forward => range.above(last_key),
                Direction::Reverse => range.below(last_key),
            });
        }
        Ok(())
    }
}

impl fmt::Debug for Cursor {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Cursor").field("direction", &self.direction).finish_non_exhaustive()
    }
}
