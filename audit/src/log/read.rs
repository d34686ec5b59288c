//! Sequential reads of the log. A reader sees only synced entries, and holds no lock during a read
//! of them.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use super::segment::file::Segment;
use super::segment::revocable::RevocableFile;
use super::segment::scan::Scan;
use super::{Entry, Error, Log, Result};
use crate::Position;

/// Reads entries in order.
pub struct Reader {
    log: Log,
    next: Position,
    read_position: Option<ReadPosition>,
}

/// A scan, with the end position and end offset of its segment's durable entries at the last
/// `locate`.
struct ReadPosition {
    scan: Scan,
    file_handle: Arc<RevocableFile>,
    end: Position,
    limit: u64,
}

impl Log {
    /// A reader whose first entry is at `position`.
    pub fn read_from(&self, position: Position) -> Reader {
        let mut reader_files = self.0.reader_files.lock();
        let state = self.0.state.lock();
        // At the durable end the offset is known, so the segment need not be scanned.
        let read_position = (position == state.durable.next).then(|| {
            let (open, file_handle) = reader_files.register(state.open.clone());
            let scan = Scan::at(position, state.durable.offset, open);
            ReadPosition { scan, file_handle, end: position, limit: state.durable.offset }
        });
        Reader { log: self.clone(), next: position.max(Position(1)), read_position }
    }
}

impl Reader {
    /// The position of the next entry.
    pub fn position(&self) -> Position {
        self.next
    }

    /// The next entry, or `None` at the durable end of the log.
    ///
    /// # Errors
    ///
    /// [`Error::Pruned`] if the position is no longer in the log, [`Error::Closed`], or an
    /// unreadable or corrupt segment.
    pub fn read(&mut self) -> Result<Option<(Position, Entry<'_>)>> {
        loop {
            match self.seek() {
                Ok(true) => break,
                Ok(false) => {
                    if let Some(ReadPosition { scan, .. }) = &mut self.read_position {
                        scan.release_large_window();
                    }
                    return Ok(None);
                }
                // A purge revoked the file, so the next `seek` reopens the segment.
                Err(_)
                    if self
                        .read_position
                        .as_ref()
                        .is_some_and(|read_position| read_position.file_handle.is_revoked()) =>
                {
                    self.read_position = None;
                }
                Err(error) => return Err(error),
            }
        }
        let Some(ReadPosition { scan, limit, .. }) = &mut self.read_position else {
            return Ok(None);
        };
        let (_, entry) = scan.require(*limit)?;
        let position = self.next;
        self.next = position.next();
        Ok(Some((position, entry)))
    }

    /// Brings the frame of the next entry into memory, if that entry is durable.
    fn seek(&mut self) -> Result<bool> {
        if self.read_position.as_ref().is_none_or(|read_position| self.next >= read_position.end)
            && !self.locate()?
        {
            return Ok(false);
        }
        let Some(ReadPosition { scan, limit, .. }) = &mut self.read_position else {
            return Ok(false);
        };
        while scan.next < self.next {
            scan.require(*limit)?;
        }
        scan.require_next(*limit)?;
        Ok(true)
    }

    /// Finds the segment that holds the next entry, if that entry is durable.
    fn locate(&mut self) -> Result<bool> {
        let mut reader_files = self.log.0.reader_files.lock();
        let state = self.log.0.state.lock();
        if self.next >= state.durable.next {
            return Ok(false);
        }
        if state.is_closed {
            return Err(Error::Closed);
        }
        let next_segment_index = state.segments.partition_point(|first| *first <= self.next);
        let Some(&first) = state.segments[..next_segment_index].last() else {
            return Err(Error::Pruned { requested: self.next, first: state.segments[0] });
        };
        let end = state.segments.get(next_segment_index).copied();
        let durable = state.durable;
        let open = state.open.clone();
        drop(state);

        let read_position = match self
            .read_position
            .take()
            .filter(|read_position| read_position.scan.segment.first == first)
        {
            Some(read_position) => read_position,
            None => {
                let (segment, file_handle) = reader_files.register(if end.is_none() {
                    open
                } else {
                    self.open_full_segment(first)?
                });
                ReadPosition { scan: Scan::new(segment), file_handle, end: first, limit: 0 }
            }
        };
        let read_position = self.read_position.insert(read_position);
        read_position.limit =
            if end.is_some() { read_position.scan.segment.file.size()? } else { durable.offset };
        read_position.end = end.unwrap_or(durable.next);
        Ok(true)
    }

    fn open_full_segment(&self, segment: Position) -> Result<Segment> {
        self.log.0.directory.open_segment(segment).map_err(|error| {
            let requested = self.next;
            let first = self.log.positions().start;
            if requested < first { Error::Pruned { requested, first } } else { error }
        })
    }

    /// Waits for the next entry, and returns whether it became durable before `deadline`.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`] if the log is closed first.
    pub fn wait(&self, deadline: Option<Instant>) -> Result<bool> {
        self.log.wait_for_entry(self.next, deadline)
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Reader").field("position", &self.next).finish_non_exhaustive()
    }
}
