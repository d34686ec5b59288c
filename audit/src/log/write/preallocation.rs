//! Preallocation with zeros after the log's end. A sync that overwrites them changes neither the
//! file's size nor its blocks, so it does not wait for the file system's journal.

use std::ops::Range;

use crate::log::segment::frame::FrameHeader;

/// For a larger group, writing its bytes twice costs more than the journal commit.
const SMALL_GROUP_BYTES: u64 = 32 << 10;
const MIN_BYTES: u64 = 1 << 10;
const MAX_BYTES: u64 = 256 << 10;

/// The zeros at the end of the open segment. Their count is at most the size of the consecutive
/// small groups before them, so bulk writes and short-lived segments write almost none.
#[derive(Default)]
pub(crate) struct Preallocation {
    end: u64,
    small_bytes: u64,
}

impl Preallocation {
    /// Records a group at the offsets `group`, and returns how many zeros to write after it.
    pub fn extend_after(&mut self, group: Range<u64>) -> usize {
        let bytes = group.end - group.start;
        self.small_bytes = if bytes <= SMALL_GROUP_BYTES { self.small_bytes + bytes } else { 0 };
        let has_room_for_seal = group.end + FrameHeader::BYTES as u64 <= self.end;
        if has_room_for_seal || self.small_bytes < MIN_BYTES {
            return 0;
        }
        let zeros = self.small_bytes.min(MAX_BYTES);
        self.end = group.end + zeros;
        zeros as usize
    }
}
