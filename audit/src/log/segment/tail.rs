//! The end of the last segment, and the test that distinguishes a torn write from corruption.

use std::io;

use super::file::Segment;
use super::frame::FrameHeader;
use crate::Position;
use crate::log::Result;

/// The end of what has been appended, or of what has been synced.
#[derive(Clone, Copy)]
pub(crate) struct Tail {
    /// The position that the next entry takes.
    pub next: Position,
    /// The offset of the next frame in the last segment.
    pub offset: u64,
    /// The mark that the writer attached to the last frame.
    pub mark: u64,
}

/// Whether a later group follows the invalid frame at `tail`. A group is written only after the
/// previous one is synced, so that frame was durable and is now corrupt.
pub(crate) fn was_synced_past(segment: &Segment, tail: Tail, size: u64) -> Result<bool> {
    let positions = tail.next.0 + 1..=tail.next.0.saturating_add(size.saturating_sub(tail.offset));
    let is_later_group =
        |offset: u64, header: &FrameHeader| u64::from(header.group_offset) < offset - tail.offset;
    Ok(segment.find_frame_header(tail.offset..size, positions, is_later_group)?.is_some())
}

/// Whether anything but a seal and zeros follows `tail`.
pub(crate) fn has_trailing_bytes(segment: &Segment, tail: Tail) -> io::Result<bool> {
    let length = segment.find_data_end()?.saturating_sub(tail.offset);
    if length > FrameHeader::BYTES as u64 {
        return Ok(true);
    }
    let mut bytes = vec![0; length as usize];
    segment.file.read_at(&mut bytes, tail.offset)?;
    Ok(!FrameHeader::encode_seal(tail.next, segment.salt).starts_with(&bytes))
}

/// Marks everything before `tail` as synced. The seal is optional, so a write error is ignored.
pub(crate) fn write_seal(segment: &Segment, tail: Tail) {
    let _ = segment.file.write_at(&FrameHeader::encode_seal(tail.next, segment.salt), tail.offset);
}
