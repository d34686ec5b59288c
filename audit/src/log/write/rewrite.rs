//! Rewrites full segments for a purge: redacts them, and merges small neighbours.
//!
//! A merged segment takes the name of its first part, and the other parts are then deleted, oldest
//! first. A segment ends where the next file begins, so each intermediate state is a valid log.

use std::ops::Range;

use crate::Position;
use crate::log::segment::file::Segment;
use crate::log::segment::scan::Scan;
use crate::log::segment::tail::Tail;
use crate::log::segment::{sector_copy, tail};
use crate::log::{Entry, Log, Replacement, Result, SegmentSize, Writer};

/// A segment up to this size is merged with its successor, however small that is.
const SMALL_SEGMENT_BYTES: u64 = 256 << 10;

impl Log {
    /// The full segments before `end`, for [`redact`](Self::redact). Neighbours that should be
    /// merged are one item, of at most `segment_bytes`. That includes their `external_bytes`: the
    /// size of what their entries keep in other files.
    ///
    /// # Errors
    ///
    /// Fails if the size of a segment cannot be read.
    pub fn plan_rewrites(
        &self,
        end: Position,
        segment_bytes: u64,
        external_bytes: impl Fn(&Range<Position>) -> u64,
    ) -> Result<Vec<SegmentSize>> {
        let mut segments = self.segments()?;
        segments.pop();
        let mut plan: Vec<SegmentSize> = Vec::new();
        for mut segment in segments.into_iter().filter(|segment| segment.positions.start < end) {
            // Merging only similar sizes copies each byte a logarithmic number of times.
            while let Some(previous) = plan.pop_if(|previous| {
                let positions = previous.positions.start..segment.positions.end;
                previous.bytes + segment.bytes + external_bytes(&positions) <= segment_bytes
                    && previous.bytes <= SMALL_SEGMENT_BYTES.max(2 * segment.bytes)
            }) {
                segment.positions.start = previous.positions.start;
                segment.bytes += previous.bytes;
            }
            plan.push(segment);
        }
        Ok(plan)
    }

    /// Writes one copy of the full segments with these `positions`. Local entries become empty, and
    /// each transaction is replaced with the result of `redact` if that is `Some`. Returns `None`
    /// if nothing would change.
    ///
    /// # Errors
    ///
    /// Fails if a segment is corrupt or unreadable, or the copy cannot be written.
    pub fn redact(
        &self,
        positions: Range<Position>,
        mut redact: impl FnMut(&[u8]) -> Option<Vec<u8>>,
    ) -> Result<Option<Replacement>> {
        let log_directory = &self.0.directory;
        let mut parts = self.segment_positions();
        parts.retain(|part| positions.contains(&part.start));
        let old = log_directory.open_segment(positions.start)?;
        if parts.len() == 1 && !needs_rewrite(&old, positions.end, &mut redact)? {
            return Ok(None);
        }

        let mut replacement = Replacement::new(log_directory, positions.start)?;
        for part in parts {
            let mut scan = Scan::new(log_directory.open_segment(part.start)?);
            let size = scan.segment.file.size()?;
            while scan.next < part.end {
                match scan.require(size)?.1 {
                    Entry::Local(_) => replacement.push(Entry::Local(&[]))?,
                    Entry::Transaction(encoded) => {
                        let redacted = redact(encoded);
                        let encoded = redacted.as_deref().unwrap_or(encoded);
                        replacement.push(Entry::Transaction(encoded))?;
                    }
                }
            }
        }
        replacement.finish()?;
        replacement.old = Some(old);
        Ok(Some(replacement))
    }
}

fn needs_rewrite(
    segment: &Segment,
    end: Position,
    mut redact: impl FnMut(&[u8]) -> Option<Vec<u8>>,
) -> Result<bool> {
    let size = segment.file.size()?;
    let mut scan = Scan::new(segment.clone());
    while scan.next < end {
        let would_change = match scan.require(size)?.1 {
            Entry::Local(rows) => !rows.is_empty(),
            Entry::Transaction(encoded) => redact(encoded).is_some(),
        };
        if would_change {
            return Ok(true);
        }
    }
    // Payload can also lie outside the segment's entries: after an interrupted merge, in a torn
    // group, or in a sector copy.
    let tail = Tail { next: end, offset: scan.frame_offset, mark: 0 };
    Ok(scan.is_inside_frame()
        || tail::has_trailing_bytes(segment, tail)?
        || !sector_copy::are_slots_empty(segment)?)
}

impl Writer {
    /// Replaces the segments that [`Log::redact`] copied. If it merged several, their files remain
    /// until [`Log::delete_pruned`].
    ///
    /// # Errors
    ///
    /// Fails if the old index cannot be removed or the rename fails.
    pub fn replace(&mut self, replacement: &mut Replacement) -> Result<()> {
        let positions = replacement.get_positions();
        self.full_indexes.reload(positions.start);
        let reader_files = self.log.0.reader_files.lock();
        let mut sizes = self.log.0.full_sizes.lock();
        sizes.retain(|first, _| !positions.contains(first));
        replacement.rename()?;
        // A reader of the old first part would look in it for the entries of the other parts.
        reader_files.revoke(positions.clone());
        let is_kept = |first: &Position| *first == positions.start || !positions.contains(first);
        self.log.0.state.lock().segments.retain(is_kept);
        drop((sizes, reader_files));
        self.full_indexes.remove(|first| positions.contains(&first));
        self.full_indexes.add(&replacement.segment, &mut replacement.index);
        Ok(())
    }
}
