//! Every write to the last segment. The invariant: a sector that holds durable frames is written
//! only while a synced [copy](crate::log::segment::sector_copy) of those frames exists and is not being written.

use std::io::{self, ErrorKind};

use crate::log::segment::file::Segment;
use crate::log::segment::frame::FrameHeader;
use crate::log::segment::sector_copy::SectorCopy;
use crate::log::segment::tail::Tail;
use crate::log::segment::{sector_copy, tail};

/// What remains to be done before the next append, in this order.
#[derive(Clone, Copy, PartialEq)]
enum RecoveryStep {
    /// No slot holds `last_sector`.
    WriteCopy,
    /// Bytes of a failed or torn group may follow the tail.
    Truncate,
    /// The free slot may hold a copy of that group, and the last sector may be torn.
    Rewrite,
    Ready,
    /// The segment takes no more frames, and its last sector is synced.
    Finished,
}

pub(crate) struct Appender {
    tail: Tail,
    last_sector: SectorCopy,
    /// The slot that the next copy overwrites.
    free_slot_index: usize,
    next_step: RecoveryStep,
}

impl Appender {
    /// An appender at `tail`, up to which the segment is synced. It only reads.
    pub fn load(segment: &Segment, tail: Tail) -> io::Result<Self> {
        let ends = sector_copy::read_slots(segment)?.map(|copy| copy.map(|copy| copy.end));
        let durable_ends = ends.map(|end| end.filter(|end| *end <= tail.offset));
        let has_stale_copy = ends != durable_ends;
        let is_empty = tail.offset == segment.frames_offset && !has_stale_copy;
        let next_step = if !segment.has_slots() {
            RecoveryStep::Finished
        } else if !is_empty && !ends.contains(&Some(tail.offset)) {
            RecoveryStep::WriteCopy
        } else if has_stale_copy || tail::has_trailing_bytes(segment, tail)? {
            RecoveryStep::Truncate
        } else {
            RecoveryStep::Ready
        };
        Ok(Self {
            tail,
            last_sector: SectorCopy::read_original(segment, tail.offset)?,
            free_slot_index: usize::from(durable_ends[0] > durable_ends[1]),
            next_step,
        })
    }

    /// Skips the pending steps. Only for a segment whose writes stay in memory.
    pub fn skip_recovery(&mut self) {
        self.next_step = RecoveryStep::Ready;
    }

    /// Durably drops everything after the tail, as after a failed write.
    pub fn discard_unsynced(&mut self, segment: &Segment) -> io::Result<()> {
        if matches!(self.next_step, RecoveryStep::Rewrite | RecoveryStep::Ready) {
            self.next_step = RecoveryStep::Truncate;
        }
        self.recover(segment)
    }

    /// Completes the pending steps and writes the seal. A store on a full disk must stay readable,
    /// so a step that needs disk space may be left to the next append.
    pub fn recover(&mut self, segment: &Segment) -> io::Result<()> {
        let is_disk_full = |error: &io::Error| {
            matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
        };
        match self.prepare(segment) {
            Ok(()) if self.next_step == RecoveryStep::Ready => tail::write_seal(segment, self.tail),
            Err(error) if self.next_step == RecoveryStep::Truncate || !is_disk_full(&error) => {
                return Err(error);
            }
            _ => {}
        }
        Ok(())
    }

    fn prepare(&mut self, segment: &Segment) -> io::Result<()> {
        if self.next_step == RecoveryStep::WriteCopy {
            self.last_sector.write_slot(segment, self.free_slot_index)?;
            segment.file.sync()?;
            self.free_slot_index ^= 1;
            self.next_step = RecoveryStep::Truncate;
        }
        if self.next_step == RecoveryStep::Truncate {
            segment.file.truncate(self.tail.offset)?;
            segment.file.sync()?;
            self.next_step = RecoveryStep::Rewrite;
        }
        if self.next_step == RecoveryStep::Rewrite {
            self.last_sector.write_original(segment)?;
            sector_copy::erase_slot(segment, self.free_slot_index)?;
            segment.file.sync()?;
            self.next_step = RecoveryStep::Ready;
        }
        Ok(())
    }

    /// Writes consecutive `parts` of the next group from `offset` on, ahead of the rest of it.
    pub fn write_ahead(
        &mut self,
        segment: &Segment,
        parts: &[&[u8]],
        offset: u64,
    ) -> io::Result<()> {
        self.prepare(segment)?;
        segment.write_parts(parts, offset)
    }

    /// Writes and syncs the group that ends at `end`, followed by `zero_count` zeros. What `group`
    /// lacks after its first frame header was written by [`write_ahead`](Self::write_ahead).
    pub fn write_group(
        &mut self,
        segment: &Segment,
        group: &[u8],
        zero_count: usize,
        end: Tail,
    ) -> io::Result<()> {
        self.prepare(segment)?;
        let last_sector = self.last_sector.advance(group, end.offset);
        if let Err(error) = self.write_and_sync(segment, group, zero_count, &last_sector) {
            // After a failed sync, the page cache can hold bytes that never reach the disk.
            // Recovery truncates them, and this early attempt covers a restart before recovery.
            let _ = segment.file.truncate(self.tail.offset);
            return Err(error);
        }
        self.tail = end;
        self.last_sector = last_sector;
        self.free_slot_index ^= 1;
        tail::write_seal(segment, end);
        Ok(())
    }

    fn write_and_sync(
        &self,
        segment: &Segment,
        mut group: &[u8],
        zero_count: usize,
        last_sector: &SectorCopy,
    ) -> io::Result<()> {
        let start = self.tail.offset;
        let end = last_sector.end;
        if (group.len() as u64) < end - start {
            let (header, rest) = group.split_at(FrameHeader::BYTES);
            segment.file.write_at(header, start)?;
            group = rest;
        }
        segment.file.write_at(group, end - group.len() as u64)?;
        // Only a read-only log, whose writes stay in memory, appends to a segment without slots.
        if segment.has_slots() {
            last_sector.write_slot(segment, self.free_slot_index)?;
        }
        if zero_count > 0 {
            // The zeros are optional, so a disk with space for the group alone accepts it.
            let _ = segment.file.write_at(&vec![0; zero_count], end);
        }
        segment.file.sync()
    }

    /// Syncs the seal, which rewrote the last sector, and then erases the copies.
    pub fn finish(&mut self, segment: &Segment) -> io::Result<()> {
        self.prepare(segment)?;
        if self.next_step == RecoveryStep::Ready {
            // If the sync fails, the sector may be torn, and a retry would not write it again.
            self.next_step = RecoveryStep::Rewrite;
            tail::write_seal(segment, self.tail);
            segment.file.sync()?;
            self.next_step = RecoveryStep::Finished;
        }
        if segment.has_slots() { sector_copy::erase_slots(segment) } else { Ok(()) }
    }
}
