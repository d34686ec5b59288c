//! Reading a segment's entries in order.

use std::ops::Range;

use super::file::{READ_AHEAD_BYTES, Segment};
use super::frame::{ENTRY_PREFIX_BYTES, FrameHeader};
use crate::Position;
use crate::log::{Entry, Result};

/// Reads the entries of a segment in order, checking each frame before it yields from it.
pub(crate) struct Scan {
    pub segment: Segment,
    /// The position of the next entry.
    pub next: Position,
    /// The offset of the next frame.
    pub frame_offset: u64,
    /// The offsets of the current frame's unread entries.
    unread: Range<u64>,
    window: Vec<u8>,
    window_offset: u64,
}

impl Scan {
    pub fn new(segment: Segment) -> Self {
        Self::at(segment.first, segment.frames_offset, segment)
    }

    /// A scan from the frame at `frame_offset`, which begins with position `next`.
    pub fn at(next: Position, frame_offset: u64, segment: Segment) -> Self {
        Self { segment, next, frame_offset, unread: 0..0, window: Vec::new(), window_offset: 0 }
    }

    /// Whether there is another entry below offset `limit`, in a valid frame.
    pub fn has_next(&mut self, limit: u64) -> Result<bool> {
        if !self.unread.is_empty() {
            return Ok(true);
        }
        let salt = self.segment.salt;
        let next = self.next;
        let body_offset = self.frame_offset + FrameHeader::BYTES as u64;
        let header = self.load(self.frame_offset..body_offset, limit)?;
        let header = header.and_then(|bytes| FrameHeader::decode(bytes, salt));
        let Some(header) = header.filter(|header| header.first_position == next.0) else {
            return Ok(false);
        };
        let body = body_offset..body_offset + u64::from(header.body_bytes);
        let is_valid = |bytes: &[u8]| crc32fast::hash(bytes) == header.body_checksum;
        if body.is_empty() || !self.load(body.clone(), limit)?.is_some_and(is_valid) {
            return Ok(false);
        }
        self.frame_offset = body.end;
        self.unread = body;
        Ok(true)
    }

    /// The next entry and its offset. [`has_next`](Self::has_next) must have returned true.
    pub fn take(&mut self) -> Result<(u64, Entry<'_>)> {
        debug_assert!(self.is_inside_frame());
        let Range { start, end } = self.unread;
        let within = (start - self.window_offset) as usize..(end - self.window_offset) as usize;
        let entry = Entry::decode_first(&self.window[within])
            .ok_or_else(|| self.segment.damaged(start, "an entry overruns its frame"))?;
        self.unread.start += (ENTRY_PREFIX_BYTES + entry.bytes().len()) as u64;
        self.next = self.next.next();
        Ok((start, entry))
    }

    /// As [`take`](Self::take), where the log is known to hold another entry.
    pub fn require(&mut self, limit: u64) -> Result<(u64, Entry<'_>)> {
        self.require_next(limit)?;
        self.take()
    }

    /// As [`has_next`](Self::has_next), where the log is known to hold another entry.
    pub fn require_next(&mut self, limit: u64) -> Result<()> {
        if !self.has_next(limit)? {
            return Err(self.segment.damaged(self.frame_offset, "a frame is corrupt or missing"));
        }
        Ok(())
    }

    /// Whether the current frame has unread entries.
    pub fn is_inside_frame(&self) -> bool {
        !self.unread.is_empty()
    }

    /// Frees the memory of a large frame that has been read.
    pub fn release_large_window(&mut self) {
        if !self.is_inside_frame() && self.window.capacity() > 2 * READ_AHEAD_BYTES as usize {
            self.window = Vec::new();
        }
    }

    fn load(&mut self, requested: Range<u64>, limit: u64) -> Result<Option<&[u8]>> {
        if requested.end > limit {
            return Ok(None);
        }
        let window_end = self.window_offset + self.window.len() as u64;
        if requested.start < self.window_offset || requested.end > window_end {
            let end = requested.end.max(requested.start + READ_AHEAD_BYTES).min(limit);
            self.window.resize((end - requested.start) as usize, 0);
            self.window.shrink_to(2 * READ_AHEAD_BYTES as usize);
            self.window_offset = requested.start;
            let read = self.segment.file.read_at(&mut self.window, requested.start);
            read.inspect_err(|_| self.window.clear())?;
        }
        let start = (requested.start - self.window_offset) as usize;
        Ok(Some(&self.window[start..][..(requested.end - requested.start) as usize]))
    }
}
