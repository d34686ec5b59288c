//! Writes a complete segment, for a purge, a repair or a restore.

use std::fmt;
use std::ops::Range;

use super::frame_builder::FrameBuilder;
use crate::fs::UNFINISHED;
use crate::log::index::memory::OpenIndex;
use crate::log::segment::directory::LogDirectory;
use crate::log::segment::file::{Layout, Segment};
use crate::log::segment::frame::FrameHeader;
use crate::log::{Entry, FRAME_BYTES, Result};
use crate::{Position, split_outcomes};

/// A segment under a temporary name. Dropping it before the rename removes the file.
pub struct Replacement {
    directory: LogDirectory,
    pub(crate) segment: Segment,
    pub(crate) index: OpenIndex,
    frame: FrameBuilder,
    frame_first: Position,
    frame_offset: u64,
    next: Position,
    /// Held open so that its blocks are freed when this is dropped, and not during the rename.
    pub(crate) old: Option<Segment>,
}

impl Replacement {
    pub(crate) fn new(log_directory: &LogDirectory, first: Position) -> Result<Self> {
        Self::with_layout(log_directory, first, Layout::Compact)
    }

    pub(crate) fn with_layout(
        log_directory: &LogDirectory,
        first: Position,
        layout: Layout,
    ) -> Result<Self> {
        let path = log_directory.segment_path(first).with_added_extension(UNFINISHED);
        let index = OpenIndex::new()?;
        let segment = log_directory.create_segment(&path, first, layout)?;
        Ok(Self {
            directory: log_directory.clone(),
            frame_offset: segment.frames_offset,
            segment,
            index,
            frame: FrameBuilder::default(),
            frame_first: first,
            next: first,
            old: None,
        })
    }

    pub(crate) fn get_positions(&self) -> Range<Position> {
        self.segment.first..self.next
    }

    pub(crate) fn push(&mut self, entry: Entry) -> Result<()> {
        let body_offset = self.frame_offset + FrameHeader::BYTES as u64;
        if let Entry::Transaction(bytes) = entry {
            self.index
                .insert(split_outcomes(bytes).0, body_offset + self.frame.get_body_bytes() as u64);
        }
        if entry.bytes().len() < FRAME_BYTES {
            self.frame.push(entry, &[]);
        } else {
            self.frame.push_unbuffered(entry, &[], 0, |parts, offset| {
                self.segment.write_parts(parts, body_offset + offset)
            })?;
        }
        self.next = self.next.next();
        if self.frame.get_body_bytes() >= FRAME_BYTES { self.end_frame() } else { Ok(()) }
    }

    fn end_frame(&mut self) -> Result<()> {
        let mut header = Vec::new();
        self.frame.build_header(self.frame_first).append_to(&mut header, self.segment.salt);
        self.segment.file.write_at(&header, self.frame_offset)?;
        self.frame_offset += (header.len() + self.frame.get_body_bytes()) as u64;
        let buffer = &self.frame.buffer;
        self.segment.file.write_at(buffer, self.frame_offset - buffer.len() as u64)?;
        self.frame.clear();
        self.frame_first = self.next;
        Ok(())
    }

    /// Finishes the segment, and durably renames it to its final name.
    pub(crate) fn commit(mut self) -> Result<()> {
        self.finish()?;
        self.rename()?;
        self.directory.sync()
    }

    pub(crate) fn finish(&mut self) -> Result<()> {
        if self.frame.entry_count > 0 {
            self.end_frame()?;
        }
        // Without a seal, corruption in the log's last frame would look like a torn write.
        if self.next > self.segment.first {
            let seal = FrameHeader::encode_seal(self.next, self.segment.salt);
            self.segment.file.write_at(&seal, self.frame_offset)?;
        }
        Ok(self.segment.file.sync()?)
    }

    /// Renames the file to the segment's name. The old index is removed first, because it holds
    /// fingerprints of the old entries.
    pub(crate) fn rename(&self) -> Result<()> {
        let fs = &self.directory.fs;
        fs.remove_if_present(&self.directory.index_path(self.segment.first))?;
        Ok(fs.rename(&self.segment.path, &self.directory.segment_path(self.segment.first))?)
    }
}

impl LogDirectory {
    /// Adds an empty segment that begins at `first`. A new log needs one before it is opened.
    ///
    /// # Errors
    ///
    /// Fails if the segment cannot be written, renamed or synced.
    pub fn start_segment(&self, first: Position) -> Result<()> {
        Replacement::with_layout(self, first, Layout::Appendable)?.commit()
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        // If this fails, the next open removes it.
        let _ = self.directory.fs.remove_if_present(&self.segment.path);
    }
}

/// Writes a complete log into an empty directory, for a restore.
#[derive(Debug)]
pub struct LogBuilder {
    segment: Replacement,
    segment_bytes: u64,
}

impl LogBuilder {
    /// Starts a log at position `first`, with segments of about `segment_bytes`.
    ///
    /// # Errors
    ///
    /// Fails if a segment cannot be written.
    pub fn new(directory: &LogDirectory, first: Position, segment_bytes: u64) -> Result<Self> {
        Ok(Self { segment: Replacement::new(directory, first)?, segment_bytes })
    }

    /// The position of the next entry.
    pub fn position(&self) -> Position {
        self.segment.next
    }

    /// Adds an entry.
    ///
    /// # Errors
    ///
    /// Fails if a segment cannot be written.
    pub fn push(&mut self, entry: Entry) -> Result<()> {
        self.segment.push(entry)?;
        let size = self.segment.frame_offset + self.segment.frame.get_body_bytes() as u64;
        if size >= self.segment_bytes {
            let next = Replacement::new(&self.segment.directory, self.segment.next)?;
            let mut full = std::mem::replace(&mut self.segment, next);
            full.finish()?;
            full.rename()?;
        }
        Ok(())
    }

    /// Makes the log durable.
    ///
    /// # Errors
    ///
    /// Fails if a segment cannot be written.
    pub fn finish(self) -> Result<()> {
        self.segment.commit()
    }
}

impl fmt::Debug for Replacement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Replacement")
            .field("path", &self.segment.path)
            .field("positions", &self.get_positions())
            .finish_non_exhaustive()
    }
}
