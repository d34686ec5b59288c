//! Repairs a closed log. Lost entries become empty local entries, which preserves positions.

use std::collections::BTreeSet;
use std::fmt;
use std::io::ErrorKind;

use super::integrity_scan::{ScanItem, SegmentEnd};
use crate::Position;
use crate::log::segment::directory::LogDirectory;
use crate::log::segment::sector_copy;
use crate::log::{Entry, Error, Replacement, Result};

/// The empty entries for one loss take 1 GiB at most.
const MAX_LOST_POSITIONS: u64 = 1 << 28;

/// The segments of a closed log, missing ones included, and which of them are damaged.
pub struct LogRepairer {
    directory: LogDirectory,
    segments: Vec<ScannedSegment>,
    end: Position,
}

struct ScannedSegment {
    first: Position,
    end: SegmentEnd,
    /// The position after the segment's last entry.
    next: Position,
    is_damaged: bool,
}

impl LogRepairer {
    /// Scans the whole log, which must reach `checkpoint`, and changes no file.
    ///
    /// # Errors
    ///
    /// An I/O error, [`Error::Format`], [`Error::TooMuchLost`], or the error of `visit`. Corruption
    /// is passed to `visit`, and is not an error.
    pub fn scan_integrity<E: From<Error>>(
        directory: LogDirectory,
        checkpoint: Position,
        mut visit: impl FnMut(ScanItem) -> Result<(), E>,
    ) -> Result<Self, E> {
        let mut segments = Vec::new();
        let mut next = Position(0);
        let read_only = directory.to_read_only();
        for (first, end) in list_expected_segments(&read_only, checkpoint)? {
            let mut is_damaged = false;
            next = read_only.scan_segment(first, end, sector_copy::restore_in_memory, |found| {
                if let ScanItem::Loss(loss) = &found {
                    if loss.positions.end.0 - loss.positions.start.0 > MAX_LOST_POSITIONS {
                        return Err(Error::TooMuchLost(loss.file.as_path().into()).into());
                    }
                    is_damaged = true;
                }
                visit(found)
            })?;
            segments.push(ScannedSegment { first, end, next, is_damaged });
        }
        Ok(Self { directory, segments, end: next })
    }

    /// The position at which the repair appends its `note`.
    pub fn end(&self) -> Position {
        self.end
    }

    /// Appends `note` as a local entry, and rewrites the damaged segments. Each local entry from
    /// `revise_from` on is replaced with the result of `revise`.
    ///
    /// Segments are rewritten from newest to oldest, each atomically and durably. So a scan finds a
    /// loss again until `note` is durable and all later entries are revised.
    ///
    /// # Errors
    ///
    /// An I/O error. The repair can then be run again.
    pub fn repair(
        self,
        note: &[u8],
        revise_from: Option<Position>,
        revise: impl Fn(&[u8]) -> Vec<u8>,
        mut after_segment: impl FnMut(),
    ) -> Result<()> {
        self.directory.remove_unfinished()?;
        self.finish_last_segment()?;
        let mut last = Replacement::new(&self.directory, self.end)?;
        last.push(Entry::Local(note))?;
        last.commit()?;

        let is_revised = |position| revise_from.is_some_and(|from| from <= position);
        for segment in self.segments.iter().rev().filter(|segment| segment.first < self.end) {
            if !segment.is_damaged && !is_revised(segment.next) {
                continue;
            }
            let mut repaired = Replacement::new(&self.directory, segment.first)?;
            let copy_item = |item: ScanItem| match item {
                ScanItem::Entry(position, Entry::Local(rows)) if is_revised(position) => {
                    repaired.push(Entry::Local(&revise(rows)))
                }
                ScanItem::Entry(_, entry) => repaired.push(entry),
                ScanItem::Loss(loss) => (loss.positions.start.0..loss.positions.end.0)
                    .try_for_each(|_| repaired.push(Entry::Local(&[]))),
            };
            let restore = sector_copy::restore_in_memory;
            self.directory.scan_segment(segment.first, segment.end, restore, copy_item)?;
            repaired.commit()?;
            after_segment();
        }
        Ok(())
    }

    /// Appending the note makes the last segment a full one, which is read without its sector
    /// copies.
    fn finish_last_segment(&self) -> Result<()> {
        let Some(last) = self.segments.last() else { return Ok(()) };
        let segment = match self.directory.open_segment(last.first) {
            // Without a header the segment is damaged, and is rewritten anyway.
            Err(Error::Damaged(_)) => return Ok(()),
            Err(Error::Io(cause)) if cause.kind() == ErrorKind::NotFound => return Ok(()),
            segment => segment?,
        };
        if !sector_copy::are_slots_empty(&segment)? {
            sector_copy::restore_sectors(&segment)?;
            // A killed writer may have left the last sector unsynced.
            segment.file.sync()?;
            sector_copy::erase_slots(&segment)?;
        }
        Ok(())
    }
}

/// The existing segments, and the missing ones that an index or `checkpoint` implies.
fn list_expected_segments(
    directory: &LogDirectory,
    checkpoint: Position,
) -> Result<Vec<(Position, SegmentEnd)>> {
    let (present, indexed) = match directory.list_segments() {
        Err(Error::Io(cause)) if cause.kind() == ErrorKind::NotFound => Default::default(),
        present => (present?, directory.list_positions(".index")?),
    };
    let needed = checkpoint.next();
    // An index before the first needed segment may be left over from pruning.
    let start = match present.first() {
        Some(&first) if first <= needed => first,
        _ => indexed.iter().copied().rfind(|first| *first <= needed).unwrap_or(needed),
    };
    let first_positions: BTreeSet<_> =
        present.iter().chain(&indexed).copied().chain([start]).collect();
    let end = |first: Position| match first_positions.range(first..).nth(1) {
        Some(&next) => SegmentEnd::Before(next),
        None if indexed.contains(&first) => SegmentEnd::Unknown { checkpoint },
        None => SegmentEnd::Open { checkpoint },
    };
    Ok(first_positions.range(start..).map(|&first| (first, end(first))).collect())
}

impl fmt::Debug for LogRepairer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("LogRepairer")
            .field("directory", &self.directory)
            .field("end", &self.end)
            .finish_non_exhaustive()
    }
}
