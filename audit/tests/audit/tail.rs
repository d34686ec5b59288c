//! Truncation and corruption at every offset of the last segment: a torn write is dropped, and
//! damage is reported.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use applyonce_audit::Position;
use applyonce_audit::fs::Disk;
use applyonce_audit::log::{Entry, Error, LogDirectory, Result, Writer};
use tempfile::TempDir;

use crate::SLOTS;

const GROUPS: usize = 3;
const FRAMES_PER_GROUP: usize = 2;

/// A segment of synced groups of frames, with one entry in each frame.
struct SegmentFixture {
    log_directory: LogDirectory,
    path: PathBuf,
    bytes: Vec<u8>,
    /// The offset at which each frame ends.
    ends: Vec<usize>,
    _directory: TempDir,
}

impl SegmentFixture {
    fn new() -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let log_directory = LogDirectory::new(Arc::new(Disk), directory.path().into());
        log_directory.start_segment(Position(1)).unwrap();
        let path = fs::read_dir(&directory).unwrap().next().unwrap().unwrap().path();
        let header_bytes = fs::read(&path).unwrap().len();

        let mut writer = Writer::open(log_directory.clone(), Position(0)).unwrap();
        let mut ends = vec![];
        for _ in 0..GROUPS {
            for _ in 0..FRAMES_PER_GROUP {
                writer.append(Entry::Local(b"an entry"));
                writer.submit(0);
                ends.push(header_bytes + writer.segment_bytes() as usize);
            }
            writer.log().ticket().wait().unwrap();
        }
        Self { log_directory, bytes: fs::read(&path).unwrap(), path, ends, _directory: directory }
    }

    /// Writes `bytes` to the segment, opens the log, and returns its entry count.
    fn open(&self, bytes: &[u8]) -> Result<usize> {
        fs::write(&self.path, bytes).unwrap();
        let writer = Writer::open(self.log_directory.clone(), Position(0))?;
        let mut reader = writer.log().read_from(Position(1));
        let mut entry_count = 0;
        while let Some((_, entry)) = reader.read()? {
            assert_eq!(entry, Entry::Local(b"an entry"));
            entry_count += 1;
        }
        Ok(entry_count)
    }

    fn get_bytes_without_copies(&self) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        bytes[SLOTS].fill(0);
        bytes
    }

    fn count_frames_before(&self, offset: usize) -> usize {
        self.ends.partition_point(|end| *end <= offset)
    }

    fn last_group(&self) -> std::ops::Range<usize> {
        self.ends[(GROUPS - 1) * FRAMES_PER_GROUP - 1]..self.ends[self.ends.len() - 1]
    }
}

#[test]
fn a_partial_write_keeps_the_complete_frames_before_it() {
    let segment = SegmentFixture::new();
    for length in segment.last_group().start..=segment.bytes.len() {
        assert_eq!(
            segment.open(&segment.bytes[..length]).unwrap(),
            segment.count_frames_before(length)
        );
    }
}

/// A disk may write the sectors of one group in any order.
#[test]
fn a_hole_in_a_group_whose_sync_never_ended_is_a_torn_write() {
    let segment = SegmentFixture::new();
    for offset in segment.last_group() {
        let mut bytes = segment.get_bytes_without_copies();
        bytes.truncate(segment.last_group().end);
        bytes[offset] ^= 0xff;
        assert_eq!(segment.open(&bytes).unwrap(), segment.count_frames_before(offset));
    }
}

#[test]
fn a_destroyed_last_sector_is_restored_from_its_copy() {
    let segment = SegmentFixture::new();
    for fill in [0, 0xa5] {
        let mut bytes = segment.bytes.clone();
        bytes[SLOTS.end..].fill(fill);
        assert_eq!(segment.open(&bytes).unwrap(), GROUPS * FRAMES_PER_GROUP);
        assert_eq!(fs::read(&segment.path).unwrap()[SLOTS.end..], segment.bytes[SLOTS.end..]);
    }
}

#[test]
fn any_flipped_bit_in_synced_bytes_without_a_copy_is_damage() {
    let segment = SegmentFixture::new();
    for offset in (0..28).chain(SLOTS.end..segment.last_group().end) {
        let mut bytes = segment.get_bytes_without_copies();
        bytes[offset] ^= 1 << (offset % 8);
        let Err(Error::Damaged(damage)) = segment.open(&bytes) else { panic!("offset {offset}") };
        assert_eq!(damage.file, segment.path);
        assert!(damage.offset as usize <= offset);
        assert_eq!(
            segment.count_frames_before(damage.offset as usize),
            segment.count_frames_before(offset)
        );
    }
}
