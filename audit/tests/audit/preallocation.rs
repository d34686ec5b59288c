//! Preallocation: the zeros that the log writes after small groups.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use applyonce_audit::Position;
use applyonce_audit::fs::Disk;
use applyonce_audit::log::{Entry, Error, LogDirectory, LogRepairer, ScanItem, Writer};
use tempfile::TempDir;

use crate::SLOTS;

struct LogFixture {
    writer: Writer,
    log_directory: LogDirectory,
    path: PathBuf,
    _directory: TempDir,
}

impl LogFixture {
    fn new() -> Self {
        let directory = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let log_directory = LogDirectory::new(Arc::new(Disk), directory.path().into());
        log_directory.start_segment(Position(1)).unwrap();
        let path = fs::read_dir(&directory).unwrap().next().unwrap().unwrap().path();
        let writer = Writer::open(log_directory.clone(), Position(0)).unwrap();
        Self { writer, log_directory, path, _directory: directory }
    }

    /// Syncs a group with one entry of `bytes`, and returns the file's size.
    fn commit(&mut self, bytes: usize) -> u64 {
        self.writer.append(Entry::Local(&vec![7; bytes]));
        self.writer.submit(0).wait().unwrap();
        fs::metadata(&self.path).unwrap().len()
    }
}

#[test]
fn small_groups_rarely_change_the_file_size_and_survive_a_reopen() {
    let mut log = LogFixture::new();
    let mut sizes: Vec<_> = (0..5000).map(|_| log.commit(200)).collect();
    sizes.dedup();
    assert!(sizes.len() < 20, "{sizes:?}");
    drop(log.writer);
    assert_eq!(
        Writer::open(log.log_directory, Position(5000)).unwrap().last_position(),
        Position(5000)
    );
}

#[test]
fn large_groups_get_no_zeros_even_between_small_ones() {
    let mut log = LogFixture::new();
    for bytes in [100_000, 200].repeat(10) {
        assert!(log.commit(bytes) < SLOTS.end as u64 + log.writer.segment_bytes() + 100);
    }
}

#[test]
fn the_seal_before_the_zeros_detects_damage_and_recovers_the_salt() {
    let mut log = LogFixture::new();
    (0..20).for_each(|_| _ = log.commit(200));
    let last_frame = SLOTS.end + log.writer.segment_bytes() as usize - 78;
    drop(log.writer);
    let intact = fs::read(&log.path).unwrap();
    assert!(intact.ends_with(&[0; 100]));
    let wipe = |offsets: Range<usize>| {
        let mut bytes = intact.clone();
        bytes[offsets].fill(0);
        bytes[SLOTS].fill(0);
        fs::write(&log.path, bytes).unwrap();
    };

    wipe(last_frame..last_frame + 60);
    assert!(matches!(Writer::open(log.log_directory.clone(), Position(0)), Err(Error::Damaged(_))));

    wipe(0..SLOTS.end + 32);
    let mut entry_count = 0;
    let count = |found: ScanItem| {
        entry_count += usize::from(matches!(found, ScanItem::Entry(..)));
        Ok::<_, Error>(())
    };
    LogRepairer::scan_integrity(log.log_directory, Position(0), count).unwrap();
    assert_eq!(entry_count, 19);
}
