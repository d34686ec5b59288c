//! Recovers the salt, the layout and the transaction identities of a damaged segment.

use std::ops::Range;

use crate::log::index::file as index_file;
use crate::log::index::file::IndexFile;
use crate::log::segment::directory::LogDirectory;
use crate::log::segment::file::{HEADER_BYTES, SLOT_OFFSETS, Segment};
use crate::log::segment::frame::{ENTRY_PREFIX_BYTES, FrameHeader};
use crate::log::segment::sector_copy;
use crate::log::{Entry, Result};
use crate::{Limits, Position, Receipts, TransactionRef, split_outcomes};

/// Candidates for the salt of a segment whose header is corrupt. They come only from the index, the
/// seal and the first frame, because any other bytes may be payload.
pub(crate) fn find_salt_candidates(
    directory: &LogDirectory,
    segment: &Segment,
) -> Result<Vec<u32>> {
    let directory =
        IndexFile::open(directory, segment.first).and_then(|file| file.read_directory());
    let mut salts = Vec::from_iter(directory.as_deref().and_then(recover_salt));
    let size = segment.file.size()?;
    let data_end = segment.find_data_end()?;
    // The seal's checksum may itself end in zeros.
    let seal_ends = data_end..data_end + size_of::<u32>() as u64;
    let offsets = seal_ends.map(|end| end.saturating_sub(FrameHeader::BYTES as u64));
    let holds_header =
        |offset: &u64| *offset >= HEADER_BYTES && offset + FrameHeader::BYTES as u64 <= size;
    // In a compact segment, the offset that follows the slots may lie inside a payload.
    let is_padded = is_zero(segment, 2 * HEADER_BYTES..SLOT_OFFSETS.start)?;
    let first_frame_offset = if is_padded { SLOT_OFFSETS.end } else { HEADER_BYTES };
    for offset in offsets.chain([first_frame_offset]).filter(holds_header) {
        let mut header = [0; FrameHeader::BYTES];
        segment.file.read_at(&mut header, offset)?;
        salts.extend(recover_salt(&header));
    }
    Ok(salts)
}

/// The offset of the first frame of a segment whose header is corrupt, given its salt.
pub(crate) fn find_frames_offset(segment: &Segment) -> Result<u64> {
    let compact_header = HEADER_BYTES..HEADER_BYTES + FrameHeader::BYTES as u64;
    let positions = segment.first.0..=segment.first.0;
    if segment.file.size()? >= compact_header.end
        && segment.find_frame_header(compact_header, positions, |_, _| true)?.is_some()
    {
        return Ok(HEADER_BYTES);
    }
    let appendable = Segment { frames_offset: SLOT_OFFSETS.end, ..segment.clone() };
    let has_copy = sector_copy::read_slots(&appendable)?.iter().any(Option::is_some);
    let has_slots = has_copy || is_zero(segment, SLOT_OFFSETS)?;
    Ok(if has_slots { SLOT_OFFSETS.end } else { HEADER_BYTES })
}

/// Whether the file has these `offsets`, and only zeros at them.
fn is_zero(segment: &Segment, offsets: Range<u64>) -> Result<bool> {
    if segment.file.size()? < offsets.end {
        return Ok(false);
    }
    let mut bytes = vec![0; (offsets.end - offsets.start) as usize];
    segment.file.read_at(&mut bytes, offsets.start)?;
    Ok(bytes.iter().all(|byte| *byte == 0))
}

/// Computes the salt for which the trailing checksum of `checked` matches, by running CRC-32
/// backwards.
fn recover_salt(checked: &[u8]) -> Option<u32> {
    const POLYNOMIAL: u32 = 0xEDB8_8320;
    let (bytes, checksum) = checked.split_last_chunk()?;
    let mut state = !u32::from_le_bytes(*checksum);
    for byte in bytes.iter().rev() {
        for _ in 0..8 {
            state = if state >> 31 == 0 { state << 1 } else { (state ^ POLYNOMIAL) << 1 | 1 };
        }
        state ^= u32::from(*byte);
    }
    Some(!state)
}

/// The identities that the index of `segment`, if it exists, lists at `offsets`.
pub(crate) fn find_identities_in_index(
    directory: &LogDirectory,
    segment: Position,
    offsets: Range<u64>,
) -> Receipts {
    let mut identities = Receipts::default();
    let Some(file) = IndexFile::open(directory, segment) else { return identities };
    let bytes = file.read_directory().unwrap_or_default();
    let directory =
        recover_salt(&bytes).and_then(|salt| index_file::decode_directory(&bytes, salt));
    let Some(directory) = directory else { return identities };
    for (origin, blocks) in directory.origins {
        let slots = blocks.iter().filter_map(|block| file.read_block(block, directory.layout));
        for slot in slots.flatten().filter(|slot| offsets.contains(&slot.offset.into())) {
            identities.insert(&origin, slot.log_key..=slot.log_key);
        }
    }
    identities
}

/// The transactions that still decode in a frame that fails its checksum.
pub(crate) fn find_identities_in_frame(frame: &[u8]) -> Receipts {
    let mut identities = Receipts::default();
    let mut rest = frame.get(FrameHeader::BYTES..).unwrap_or_default();
    while let Some(entry) = Entry::decode_first(rest) {
        if let Entry::Transaction(bytes) = entry
            && let Ok(TransactionRef { header, .. }) =
                Limits::default().validate(split_outcomes(bytes).0)
        {
            identities.insert(header.origin, header.log_key..=header.log_key);
        }
        rest = &rest[ENTRY_PREFIX_BYTES + entry.bytes().len()..];
    }
    identities
}
