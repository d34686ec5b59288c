//! Copies of a segment's last partial sector.
//!
//! Appending rewrites the sector in which the synced frames end, and a power loss can destroy all of
//! a sector that is being written. So each sync also writes the new last partial sector to one of
//! two slots before the frames. The slots alternate, so the copy of the previous sync stays intact.

use std::io;
use std::sync::Arc;

use super::file::{SECTOR_BYTES, SLOT_BYTES, SLOT_OFFSETS, Segment};
use super::frame;
use super::overlay::OverlayFile;

/// The bytes of a segment from the last sector boundary up to offset `end`.
#[derive(Clone)]
pub(crate) struct SectorCopy {
    pub end: u64,
    bytes: Vec<u8>,
}

impl SectorCopy {
    /// Reads the partial sector from its original offset.
    pub fn read_original(segment: &Segment, end: u64) -> io::Result<Self> {
        let mut bytes = vec![0; (end % SECTOR_BYTES) as usize];
        segment.file.read_at(&mut bytes, end - end % SECTOR_BYTES)?;
        Ok(Self { end, bytes })
    }

    fn get_start(&self) -> u64 {
        self.end - self.bytes.len() as u64
    }

    /// The copy after a write of `written` up to offset `end`. The write must begin at `self.end`,
    /// or be at least a sector long.
    pub fn advance(&self, written: &[u8], end: u64) -> Self {
        let length = (end % SECTOR_BYTES) as usize;
        let bytes = match written.len().checked_sub(length) {
            Some(start) => written[start..].to_vec(),
            None => [&self.bytes, written].concat(),
        };
        debug_assert_eq!(bytes.len(), length);
        Self { end, bytes }
    }

    pub fn write_original(&self, segment: &Segment) -> io::Result<()> {
        segment.file.write_at(&self.bytes, self.get_start())
    }

    pub fn write_slot(&self, segment: &Segment, slot_index: usize) -> io::Result<()> {
        let mut slot = Vec::with_capacity(self.bytes.len() + size_of::<u64>() + size_of::<u32>());
        slot.extend(self.end.to_le_bytes());
        slot.extend_from_slice(&self.bytes);
        slot.extend(frame::compute_checksum(&slot, segment.salt));
        segment.file.write_at(&slot, get_slot_offset(slot_index))
    }

    fn decode(slot: &[u8], salt: u32) -> Option<Self> {
        let end = u64::from_le_bytes(*slot.first_chunk()?);
        let length = size_of::<u64>() + (end % SECTOR_BYTES) as usize + size_of::<u32>();
        let checked = frame::strip_checksum(slot.get(..length)?, salt)?;
        let bytes = checked[size_of::<u64>()..].to_vec();
        (end >= SLOT_OFFSETS.end).then_some(Self { end, bytes })
    }
}

fn get_slot_offset(slot_index: usize) -> u64 {
    SLOT_OFFSETS.start + slot_index as u64 * SLOT_BYTES
}

/// The bytes of both slots, or none if the segment has no slots.
fn read_slot_bytes(segment: &Segment) -> io::Result<Vec<u8>> {
    if !segment.has_slots() || segment.file.size()? < SLOT_OFFSETS.end {
        return Ok(Vec::new());
    }
    let mut bytes = vec![0; 2 * SLOT_BYTES as usize];
    segment.file.read_at(&mut bytes, SLOT_OFFSETS.start)?;
    Ok(bytes)
}

/// The valid copy in each slot.
pub(crate) fn read_slots(segment: &Segment) -> io::Result<[Option<SectorCopy>; 2]> {
    let bytes = read_slot_bytes(segment)?;
    let mut slots = bytes.chunks(SLOT_BYTES as usize);
    Ok(std::array::from_fn(|_| SectorCopy::decode(slots.next()?, segment.salt)))
}

pub(crate) fn are_slots_empty(segment: &Segment) -> io::Result<bool> {
    Ok(read_slot_bytes(segment)?.iter().all(|byte| *byte == 0))
}

pub(crate) fn erase_slot(segment: &Segment, slot_index: usize) -> io::Result<()> {
    segment.file.write_at(&[0; SLOT_BYTES as usize], get_slot_offset(slot_index))
}

/// Durably erases both copies, which hold payload. The frames must have been synced.
pub(crate) fn erase_slots(segment: &Segment) -> io::Result<()> {
    erase_slot(segment, 0)?;
    erase_slot(segment, 1)?;
    segment.file.sync()
}

/// Durably restores each sector that differs from its copy.
pub(crate) fn restore_sectors(segment: &Segment) -> io::Result<()> {
    let size = segment.file.size()?;
    // A sync makes the size durable, so a copy that ends beyond it was never acknowledged.
    for copy in read_slots(segment)?.into_iter().flatten().filter(|copy| copy.end <= size) {
        if SectorCopy::read_original(segment, copy.end)?.bytes != copy.bytes {
            let file = segment.path.display();
            let offset = copy.get_start();
            tracing::info!(%file, offset, "a log sector is incomplete or torn; using its copy");
            copy.write_original(segment)?;
            segment.file.sync()?;
        }
    }
    Ok(())
}

/// The segment with its sectors restored in memory. Writes to the result never reach the file.
pub(crate) fn restore_in_memory(segment: Segment) -> io::Result<Segment> {
    let segment = Segment { file: Arc::new(OverlayFile::new(segment.file)?), ..segment };
    restore_sectors(&segment)?;
    Ok(segment)
}
