//! Scans a log that may be damaged, and reports each valid entry and each unreadable range.

use std::fmt;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::PathBuf;

use serde::Serialize;

use super::salvage;
use crate::log::segment::directory::LogDirectory;
use crate::log::segment::file::{HEADER_BYTES, Segment};
use crate::log::segment::frame::FrameHeader;
use crate::log::segment::scan::Scan;
use crate::log::segment::tail;
use crate::log::segment::tail::Tail;
use crate::log::{Entry, Error, Log, Result};
use crate::{Position, Receipts};

/// How much of a damaged range is decoded to name its transactions.
const MAX_DECODED_BYTES: u64 = 1 << 20;

/// A range of the log that cannot be read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Loss {
    /// The segment file.
    pub file: PathBuf,
    /// The offsets of the corrupt bytes; empty if bytes are only missing.
    pub bytes: Range<u64>,
    /// A description of the damage.
    pub problem: &'static str,
    /// The positions of the lost entries; empty if there were none.
    pub positions: Range<Position>,
    /// Whether the log ends here, so that any number of later positions may be lost too.
    pub is_open_ended: bool,
    /// The identities of lost transactions, from the segment's index or the corrupt bytes. The set
    /// may be incomplete, and an identity that was itself corrupted may be wrong.
    pub transactions: Receipts,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { file, bytes, problem, positions: Range { start, end }, .. } = self;
        write!(f, "{}, offset {}", file.display(), bytes.start)?;
        if !bytes.is_empty() {
            write!(f, " to {}", bytes.end - 1)?;
        }
        match end.0 - start.0 {
            _ if self.is_open_ended => write!(f, ": {problem}; lost: all from position {start} on"),
            0 => write!(f, ": {problem}; no entry is lost"),
            1 => write!(f, ": {problem}; lost: position {start}"),
            _ => write!(f, ": {problem}; lost: positions {start} to {}", end.0 - 1),
        }
    }
}

/// An item of an integrity scan. Items are visited in log order.
#[derive(Debug)]
pub enum ScanItem<'a> {
    /// An entry in a valid frame.
    Entry(Position, Entry<'a>),
    /// An unreadable range.
    Loss(Loss),
}

/// What is known of a segment's end.
#[derive(Clone, Copy)]
pub(crate) enum SegmentEnd {
    /// It holds every position before this one.
    Before(Position),
    /// It is the last segment. It reaches `checkpoint`, and may end in a torn group after that.
    Open { checkpoint: Position },
    /// It was full, but the later segments are missing.
    Unknown { checkpoint: Position },
}

impl Log {
    /// Reads `positions`, one item of [`segment_positions`](Self::segment_positions), from the file
    /// and verifies every checksum. It visits nothing if the segment has been pruned.
    ///
    /// # Errors
    ///
    /// An I/O error, [`Error::Format`], or the error of `visit`. Corruption is passed to `visit`,
    /// and is not an error.
    pub fn scan_integrity<E: From<Error>>(
        &self,
        mut positions: Range<Position>,
        mut visit: impl FnMut(ScanItem) -> Result<(), E>,
    ) -> Result<(), E> {
        let log_directory = &self.0.directory;
        // The open segment of a read-only log has its recovered state only in memory.
        let in_memory = log_directory.fs.is_read_only.then(|| self.0.state.lock().open.clone());
        let select_file = |segment: Segment| {
            Ok(in_memory.clone().filter(|open| open.first == segment.first).unwrap_or(segment))
        };
        // A purge may merge the segment into an earlier one at any time.
        while let Some(first) = self.find_segment(positions.start) {
            let mut is_removed = false;
            log_directory.scan_segment(
                first,
                SegmentEnd::Before(positions.end),
                select_file,
                |found| {
                    match &found {
                        _ if is_removed => return Ok(()),
                        ScanItem::Entry(position, _) if *position < positions.start => {
                            return Ok(());
                        }
                        ScanItem::Entry(position, _) => positions.start = position.next(),
                        ScanItem::Loss(_) if self.find_segment(first) != Some(first) => {
                            is_removed = true;
                            return Ok(());
                        }
                        ScanItem::Loss(_) => {}
                    }
                    visit(found)
                },
            )?;
            if !is_removed || positions.is_empty() {
                break;
            }
        }
        Ok(())
    }
}

impl LogDirectory {
    /// Scans the segment that `select_file` returns for the opened file. Returns the position after
    /// the last entry or loss that it visited.
    pub(crate) fn scan_segment<E: From<Error>>(
        &self,
        first: Position,
        end: SegmentEnd,
        select_file: impl FnOnce(Segment) -> io::Result<Segment>,
        mut visit: impl FnMut(ScanItem) -> Result<(), E>,
    ) -> Result<Position, E> {
        let mut integrity_scan = IntegrityScan { directory: self, first, end, size: 0 };
        let segment = match integrity_scan.open()? {
            OpenedSegment::Valid(segment) => segment,
            OpenedSegment::Salvaged(segment) => {
                visit(ScanItem::Loss(integrity_scan.build_loss(
                    0..HEADER_BYTES,
                    CORRUPT_HEADER,
                    first,
                    Some(first),
                )))?;
                segment
            }
            OpenedSegment::Lost(problem) => {
                let loss = integrity_scan.build_loss(0..integrity_scan.size, problem, first, None);
                let next = loss.positions.end;
                visit(ScanItem::Loss(loss))?;
                return Ok(next);
            }
        };

        let segment = select_file(segment).map_err(Error::from)?;
        integrity_scan.size = segment.file.size().map_err(Error::from)?;

        let mut scan = Scan::new(segment.clone());
        while !matches!(end, SegmentEnd::Before(end) if scan.next >= end) {
            let next = scan.next;
            let mut offset = scan.frame_offset;
            if scan.has_next(integrity_scan.size)? {
                match scan.take() {
                    Ok((_, entry)) => {
                        visit(ScanItem::Entry(next, entry))?;
                        continue;
                    }
                    Err(Error::Damaged(damage)) => offset = damage.offset,
                    Err(error) => return Err(error.into()),
                }
            } else if integrity_scan.may_end_at(&segment, Tail { next, offset, mark: 0 })? {
                break;
            }
            let resumed = integrity_scan.find_frame(&segment, next, offset + 1)?;
            let loss = integrity_scan.build_frame_loss(&segment, next, offset, resumed)?;
            let lost_to = loss.positions.end;
            visit(ScanItem::Loss(loss))?;
            let Some((position, offset)) = resumed else { return Ok(lost_to) };
            scan = Scan::at(position, offset, segment.clone());
        }
        Ok(scan.next)
    }
}

const CORRUPT_HEADER: &str = "the segment header is corrupt";

enum OpenedSegment {
    Valid(Segment),
    /// The header is corrupt, but the salt was recovered, so the frames can be verified.
    Salvaged(Segment),
    Lost(&'static str),
}

struct IntegrityScan<'a> {
    directory: &'a LogDirectory,
    first: Position,
    end: SegmentEnd,
    size: u64,
}

impl IntegrityScan<'_> {
    fn open(&mut self) -> Result<OpenedSegment> {
        match self.directory.open_segment(self.first) {
            Ok(segment) => Ok(OpenedSegment::Valid(segment)),
            Err(Error::Io(cause)) if cause.kind() == ErrorKind::NotFound => {
                Ok(OpenedSegment::Lost("the segment is missing"))
            }
            Err(Error::Damaged(_)) => self.salvage(),
            Err(error) => Err(error),
        }
    }

    fn salvage(&mut self) -> Result<OpenedSegment> {
        let path = self.directory.segment_path(self.first);
        let file = self.directory.fs.open(&path)?;
        let mut segment = Segment {
            first: self.first,
            salt: 0,
            frames_offset: HEADER_BYTES,
            file,
            path: path.into(),
        };
        self.size = segment.file.size()?;
        let data_end = segment.find_data_end()?;
        for salt in salvage::find_salt_candidates(self.directory, &segment)? {
            segment.salt = salt;
            segment.frames_offset = salvage::find_frames_offset(&segment)?;
            // A salt derived from a corrupt seal validates only that seal.
            let found = self.find_frame(&segment, self.first, segment.frames_offset)?;
            let is_confirmed = |(position, offset)| {
                position == self.first || offset + (FrameHeader::BYTES as u64) < data_end
            };
            if found.is_some_and(is_confirmed) {
                return Ok(OpenedSegment::Salvaged(segment));
            }
        }
        Ok(OpenedSegment::Lost(CORRUPT_HEADER))
    }

    /// Whether `tail` is a valid end of the log, by the same test as when the log is opened.
    fn may_end_at(&self, segment: &Segment, tail: Tail) -> Result<bool> {
        let SegmentEnd::Open { checkpoint } = self.end else { return Ok(false) };
        Ok(tail.next > checkpoint
            && tail.offset <= self.size
            && !tail::was_synced_past(segment, tail, self.size)?)
    }

    /// The position and offset of the first valid frame header from `offset` on, not below `next`.
    fn find_frame(
        &self,
        segment: &Segment,
        next: Position,
        offset: u64,
    ) -> Result<Option<(Position, u64)>> {
        let positions = match self.end {
            SegmentEnd::Before(end) => next.0..=end.0,
            _ => next.0..=next.0.saturating_add(self.size),
        };
        let found = segment.find_frame_header(offset..self.size, positions, |_, _| true)?;
        Ok(found.map(|(offset, header)| (Position(header.first_position), offset)))
    }

    fn build_frame_loss(
        &self,
        segment: &Segment,
        next: Position,
        offset: u64,
        resumed: Option<(Position, u64)>,
    ) -> Result<Loss> {
        let (position, end) = resumed.unzip();
        let bytes = offset..end.unwrap_or(self.size).max(offset);
        let mut start = vec![0; (bytes.end - offset).min(MAX_DECODED_BYTES) as usize];
        segment.file.read_at(&mut start, offset)?;
        let after_seal = start.strip_prefix(&*FrameHeader::encode_seal(next, segment.salt));
        let is_sealed = after_seal.is_some_and(|rest| rest.iter().all(|byte| *byte == 0));
        let mut loss = if start.is_empty() || is_sealed {
            let problem = "the segment ends here, but later positions were logged";
            self.build_loss(offset..offset, problem, next, position)
        } else {
            self.build_loss(bytes, "a frame is corrupt", next, position)
        };
        if loss.transactions.is_empty() {
            loss.transactions = salvage::find_identities_in_frame(&start);
        }
        Ok(loss)
    }

    /// The loss from position `from` up to `resumes`, or else to the segment's end.
    fn build_loss(
        &self,
        bytes: Range<u64>,
        problem: &'static str,
        from: Position,
        resumes: Option<Position>,
    ) -> Loss {
        let (to, is_open_ended) = match (resumes, self.end) {
            (Some(to), _) | (None, SegmentEnd::Before(to)) => (to, false),
            (None, SegmentEnd::Open { checkpoint } | SegmentEnd::Unknown { checkpoint }) => {
                (from.max(checkpoint.next()), true)
            }
        };
        let offsets = bytes.start..resumes.map_or(u64::MAX, |_| bytes.end);
        Loss {
            file: self.directory.segment_path(self.first),
            bytes,
            problem,
            positions: from..to,
            is_open_ended,
            transactions: salvage::find_identities_in_index(self.directory, self.first, offsets),
        }
    }
}
