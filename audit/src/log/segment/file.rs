//! An open segment file, and its layout.

use std::ops::{Range, RangeInclusive};
use std::path::Path;
use std::sync::Arc;

use super::frame::FrameHeader;
use crate::Position;
use crate::fs::File;
use crate::log::{Error, Result};

pub(crate) const READ_AHEAD_BYTES: u64 = 256 << 10;
pub(crate) const HEADER_BYTES: u64 = 28;
/// The largest unit that a torn write is assumed to destroy.
pub(crate) const SECTOR_BYTES: u64 = 4096;
/// A copy with its end offset and checksum can exceed one sector.
pub(crate) const SLOT_BYTES: u64 = 2 * SECTOR_BYTES;
/// The segment's header has the first sector to itself, which is never rewritten.
pub(crate) const SLOT_OFFSETS: Range<u64> = SECTOR_BYTES..SECTOR_BYTES + 2 * SLOT_BYTES;

/// Each value is the format number in the segment's header.
#[derive(Clone, Copy)]
pub(crate) enum Layout {
    /// The frames follow the header. Such a segment is written in one pass, and never appended to.
    Compact = 1,
    /// The slots for [sector copies](super::sector_copy) lie between the header and the frames.
    Appendable = 2,
}

impl Layout {
    pub const ALL: [Self; 2] = [Self::Compact, Self::Appendable];

    pub fn get_frames_offset(self) -> u64 {
        match self {
            Self::Compact => HEADER_BYTES,
            Self::Appendable => SLOT_OFFSETS.end,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Segment {
    pub first: Position,
    pub salt: u32,
    /// The offset of the first frame.
    pub frames_offset: u64,
    pub file: Arc<dyn File>,
    pub path: Arc<Path>,
}

impl Segment {
    pub fn has_slots(&self) -> bool {
        self.frames_offset > HEADER_BYTES
    }

    /// The bytes of the header and the frames in a file of `size` bytes.
    pub fn exclude_slots(&self, size: u64) -> u64 {
        size.saturating_sub(self.frames_offset - HEADER_BYTES)
    }

    /// The first valid frame header within `offsets` and `positions` that `is_match` accepts, with
    /// its offset.
    pub fn find_frame_header(
        &self,
        offsets: Range<u64>,
        positions: RangeInclusive<u64>,
        is_match: impl Fn(u64, &FrameHeader) -> bool,
    ) -> Result<Option<(u64, FrameHeader)>> {
        for start in offsets.clone().step_by(READ_AHEAD_BYTES as usize) {
            let end = offsets.end.min(start + READ_AHEAD_BYTES + FrameHeader::BYTES as u64);
            let mut bytes = vec![0; (end - start) as usize];
            self.file.read_at(&mut bytes, start)?;
            let found = FrameHeader::search(&bytes, positions.clone(), self.salt)
                .map(|(distance, header)| (start + distance as u64, header))
                .find(|(offset, header)| is_match(*offset, header));
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Writes `parts` end to end from `offset` on.
    pub fn write_parts(&self, parts: &[&[u8]], mut offset: u64) -> std::io::Result<()> {
        for part in parts {
            self.file.write_at(part, offset)?;
            offset += part.len() as u64;
        }
        Ok(())
    }

    pub fn damaged(&self, offset: u64, problem: &'static str) -> Error {
        Error::damaged(&self.path, offset, problem)
    }

    /// The offset after the last non-zero byte. A frame or a seal may end later.
    pub fn find_data_end(&self) -> std::io::Result<u64> {
        let mut end = self.file.size()?;
        while end > 0 {
            let start = end.saturating_sub(READ_AHEAD_BYTES);
            let mut bytes = vec![0; (end - start) as usize];
            self.file.read_at(&mut bytes, start)?;
            if let Some(last) = bytes.iter().rposition(|byte| *byte != 0) {
                return Ok(start + last as u64 + 1);
            }
            end = start;
        }
        Ok(0)
    }
}
