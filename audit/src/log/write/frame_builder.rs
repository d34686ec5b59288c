//! The frame that is being built. A large entry goes to the file without being copied.

use std::io;

use crate::Position;
use crate::fs::File;
use crate::log::Entry;
use crate::log::segment::frame::FrameHeader;

/// The maximum capacity that an idle buffer keeps after a large commit.
pub(crate) const MAX_IDLE_BUFFER_BYTES: usize = 8 << 20;

#[derive(Default)]
pub(crate) struct FrameBuilder {
    pub entry_count: u32,
    /// The length and checksum of the start of the body, which is already in the file.
    written_bytes: usize,
    written_checksum: crc32fast::Hasher,
    /// The rest of the body.
    pub buffer: Vec<u8>,
}

impl FrameBuilder {
    pub fn get_body_bytes(&self) -> usize {
        self.written_bytes + self.buffer.len()
    }

    pub fn push(&mut self, entry: Entry, trailer: &[u8]) {
        self.buffer.extend_from_slice(&entry.encode_prefix(trailer));
        self.buffer.extend_from_slice(entry.bytes());
        self.buffer.extend_from_slice(trailer);
        self.entry_count += 1;
    }

    /// Adds `entry`, and buffers only its last `buffered_bytes` and `trailer`. `write` receives the
    /// parts before those, and their offset in the body. If it fails, the frame is unchanged.
    pub fn push_unbuffered(
        &mut self,
        entry: Entry,
        trailer: &[u8],
        buffered_bytes: usize,
        write: impl FnOnce(&[&[u8]], u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let (start, end) = entry.bytes().split_at(entry.bytes().len() - buffered_bytes);
        let parts = [&self.buffer[..], &entry.encode_prefix(trailer), start];
        write(&parts, self.written_bytes as u64)?;
        for part in parts {
            self.written_checksum.update(part);
            self.written_bytes += part.len();
        }
        self.buffer.clear();
        self.buffer.extend_from_slice(end);
        self.buffer.extend_from_slice(trailer);
        self.entry_count += 1;
        Ok(())
    }

    pub fn build_header(&self, first: Position) -> FrameHeader {
        let mut checksum = self.written_checksum.clone();
        checksum.update(&self.buffer);
        FrameHeader {
            first_position: first.0,
            entry_count: self.entry_count,
            body_bytes: self.get_body_bytes() as u32,
            group_offset: 0,
            body_checksum: checksum.finalize(),
        }
    }

    /// Fills `output` from `offset` in `file`, as if the body were already at `body_offset`.
    pub fn read_at(
        &self,
        file: &dyn File,
        body_offset: u64,
        output: &mut [u8],
        offset: u64,
    ) -> io::Result<()> {
        let buffer_offset = body_offset + self.written_bytes as u64;
        let stored_bytes = buffer_offset.saturating_sub(offset).min(output.len() as u64);
        let (stored, buffered) = output.split_at_mut(stored_bytes as usize);
        if !stored.is_empty() {
            file.read_at(stored, offset)?;
        }
        let start = offset.saturating_sub(buffer_offset) as usize;
        io::Read::read_exact(&mut self.buffer.get(start..).unwrap_or_default(), buffered)
    }

    pub fn clear(&mut self) {
        self.entry_count = 0;
        self.written_bytes = 0;
        self.written_checksum.reset();
        self.buffer.clear();
        self.buffer.shrink_to(MAX_IDLE_BUFFER_BYTES);
    }
}
