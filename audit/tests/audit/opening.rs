//! Opening a killed log of either format, with and without write access.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use applyonce_audit::fs::{Disk, File, FileSystem};
use applyonce_audit::log::{Entry, Error, LogBuilder, LogDirectory, LogRepairer, ScanItem, Writer};
use applyonce_audit::{Header, LogKey, Position, Transaction, split_outcomes};
use tempfile::TempDir;

use crate::SLOTS;

const TORN_BYTES: &[u8] = b"the start of a torn group, which is longer than a seal";

/// Panics at any call that needs write access. Permissions would not stop a test that runs as root.
struct WriteProtectedDisk;

impl FileSystem for WriteProtectedDisk {
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        panic!("created {path:?}")
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        panic!("opened {path:?} for writing")
    }

    fn open_read_only(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Disk.open_read_only(path)
    }

    fn rename(&self, from: &Path, _: &Path) -> io::Result<()> {
        panic!("renamed {from:?}")
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        panic!("removed {path:?}")
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        Disk.list(directory)
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        panic!("synced {directory:?}")
    }

    fn free_bytes(&self, _: &Path) -> io::Result<u64> {
        Ok(0)
    }
}

fn read_files(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let paths = Disk.list(directory).unwrap();
    paths.into_iter().map(|path| (path.clone(), fs::read(path).unwrap())).collect()
}

fn open_writable(directory: &TempDir) -> Writer {
    Writer::open(LogDirectory::new(Arc::new(Disk), directory.path().into()), Position(0)).unwrap()
}

fn read_transactions(writer: &Writer) -> Vec<Vec<u8>> {
    let mut reader = writer.log().read_from(Position(1));
    let mut transactions = Vec::new();
    while let Some((_, entry)) = reader.read().unwrap() {
        if let Entry::Transaction(bytes) = entry {
            transactions.push(split_outcomes(bytes).0.to_vec());
        }
    }
    transactions
}

fn assert_indexed(writer: &mut Writer, transactions: &[Vec<u8>]) {
    for encoded in transactions.iter().chain(transactions.iter().rev()) {
        let (origin, log_key) = Header::peek_identity(encoded).unwrap();
        assert!(writer.contains(origin, log_key, encoded).unwrap());
        assert!(!writer.contains(origin, log_key, &[encoded, &[0][..]].concat()).unwrap());
        let found = writer.find_lowest(origin, log_key, log_key).unwrap().unwrap();
        assert_eq!(writer.read(&found).unwrap(), *encoded);
    }
}

/// The released fixture's log, with a torn group in place of its last seal. It has 11 transactions.
fn make_killed_format_1_log() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/format-1/lmdb/log");
    let mut files = read_files(&fixture);
    let last_segment = files.values_mut().next_back().unwrap();
    last_segment.splice(last_segment.len() - 28.., TORN_BYTES.iter().copied());
    for (path, bytes) in files {
        fs::write(directory.path().join(path.file_name().unwrap()), bytes).unwrap();
    }
    directory
}

/// 11 transactions, no indexes, a leftover file, and a destroyed last sector.
fn make_killed_format_2_log() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    LogDirectory::new(Arc::new(Disk), directory.path().into()).start_segment(Position(1)).unwrap();
    let mut writer = open_writable(&directory);
    for log_key in 1..=11 {
        writer.append(Entry::Transaction(Transaction::new("a", log_key).as_bytes()));
        writer.submit(0).wait().unwrap();
        if log_key % 4 == 0 {
            writer.roll().unwrap();
        }
    }
    drop(writer);
    let mut files = read_files(directory.path());
    let (path, mut bytes) = files.pop_last().unwrap();
    bytes[SLOTS.end..].fill(0xa5);
    fs::write(path, bytes).unwrap();
    let indexes = files.keys().filter(|path| path.extension().unwrap() == "index");
    indexes.for_each(|path| fs::remove_file(path).unwrap());
    fs::write(directory.path().join("1.log.unfinished"), "leftover").unwrap();
    directory
}

#[test]
fn a_killed_log_opens_read_only_and_no_file_changes() {
    for directory in [make_killed_format_1_log(), make_killed_format_2_log()] {
        let initial_files = read_files(directory.path());
        let log_directory =
            LogDirectory::new(Arc::new(WriteProtectedDisk), directory.path().into());
        let mut writer = Writer::open_read_only(log_directory.clone(), Position(0)).unwrap();
        let mut transactions = read_transactions(&writer);
        assert_eq!(transactions.len(), 11);
        assert!(matches!(writer.check_capacity(1), Err(Error::ReadOnly(_))));
        assert!(matches!(writer.roll(), Err(Error::ReadOnly(_))));

        // As the store does with a transaction that its rows already reflect.
        let pending = Transaction::new("pending", 1);
        writer.append(Entry::Transaction(pending.as_bytes()));
        writer.submit(0).wait().unwrap();
        transactions.push(pending.as_bytes().into());
        assert_eq!(read_transactions(&writer), transactions);
        assert_indexed(&mut writer, &transactions);

        let reject_loss = |found: ScanItem| match found {
            ScanItem::Loss(loss) => panic!("{loss}"),
            ScanItem::Entry(..) => Ok::<_, Error>(()),
        };
        for positions in writer.log().segment_positions() {
            writer.log().scan_integrity(positions, reject_loss).unwrap();
        }
        LogRepairer::scan_integrity(log_directory, Position(0), reject_loss).unwrap();
        writer.prune(Position(10));
        writer.log().delete_pruned().unwrap();
        drop(writer);
        assert!(read_files(directory.path()) == initial_files);
    }
}

#[test]
fn a_format_1_segment_is_never_written_and_a_purge_drops_its_torn_group() {
    let directory = make_killed_format_1_log();
    let mut initial_segments = read_files(directory.path());
    initial_segments.retain(|path, _| path.extension().unwrap() == "log");
    let mut writer = open_writable(&directory);
    let mut transactions = read_transactions(&writer);
    assert_eq!(transactions.len(), 11);
    let added = Transaction::new("new", 1);
    writer.append(Entry::Transaction(added.as_bytes()));
    writer.submit(0).wait().unwrap();
    transactions.push(added.as_bytes().into());
    assert_indexed(&mut writer, &transactions);
    drop(writer);

    let mut files = read_files(directory.path());
    assert!(initial_segments.iter().all(|(path, bytes)| files[path] == *bytes));
    let (path, mut bytes) = files.pop_last().unwrap();
    bytes[SLOTS.end..].fill(0);
    fs::write(path, bytes).unwrap();
    let mut writer = open_writable(&directory);
    assert_eq!(read_transactions(&writer), transactions);

    // The first pass empties the local entries; after it, only the torn group calls for a rewrite.
    let (torn_path, _) = initial_segments.pop_last().unwrap();
    for _ in 0..2 {
        let positions = writer.log().segment_positions()[initial_segments.len()].clone();
        let mut replacement = writer.log().redact(positions, |_| None).unwrap().unwrap();
        writer.replace(&mut replacement).unwrap();
        let bytes = fs::read(&torn_path).unwrap();
        assert!(!bytes.ends_with(TORN_BYTES));
        fs::write(&torn_path, [&bytes, TORN_BYTES].concat()).unwrap();
    }
    assert_eq!(read_transactions(&writer), transactions);
}

#[test]
fn a_format_1_index_names_the_transactions_of_a_missing_segment() {
    let directory = make_killed_format_1_log();
    fs::remove_file(directory.path().join(format!("{:020}.log", 16))).unwrap();
    let mut losses = Vec::new();
    let log_directory = LogDirectory::new(Arc::new(Disk), directory.path().into());
    LogRepairer::scan_integrity(log_directory, Position(0), |found| {
        if let ScanItem::Loss(loss) = found {
            losses.push(loss);
        }
        Ok::<_, Error>(())
    })
    .unwrap();
    let [loss] = &losses[..] else { panic!("{losses:?}") };
    let origins = Vec::from_iter(loss.transactions.iter().map(|(origin, _)| origin.to_string()));
    assert_eq!(origins, ["b"]);
}

#[test]
fn a_full_segment_holds_no_sector_copy() {
    let directory = make_killed_format_2_log();
    let read_slots =
        || fs::read(directory.path().join(format!("{:020}.log", 9))).unwrap()[SLOTS].to_vec();
    let mut writer = open_writable(&directory);
    assert!(read_slots().iter().any(|byte| *byte != 0));
    writer.roll().unwrap();
    assert!(read_slots().iter().all(|byte| *byte == 0));
}

#[test]
fn a_range_lookup_spans_several_indexes_that_cannot_be_saved() {
    for directory in [make_killed_format_1_log(), make_killed_format_2_log()] {
        let log_directory =
            LogDirectory::new(Arc::new(WriteProtectedDisk), directory.path().into());
        let mut writer = Writer::open_read_only(log_directory, Position(0)).unwrap();
        for encoded in read_transactions(&writer) {
            let (origin, log_key) = Header::peek_identity(&encoded).unwrap();
            let found = writer.find_lowest(origin, log_key, LogKey(u64::MAX)).unwrap().unwrap();
            assert_eq!(writer.read(&found).unwrap(), encoded);
        }
    }
}

/// The payload has zeros at the offsets where an appendable segment has its slots.
#[test]
fn a_compact_segment_with_a_corrupt_header_and_a_zero_payload_loses_no_entry() {
    let directory = tempfile::tempdir().unwrap();
    let log_directory = LogDirectory::new(Arc::new(Disk), directory.path().into());
    let mut log_builder = LogBuilder::new(&log_directory, Position(1), u64::MAX).unwrap();
    log_builder.push(Entry::Local(&[0; SLOTS.end])).unwrap();
    log_builder.finish().unwrap();
    let (path, mut bytes) = read_files(directory.path()).pop_last().unwrap();
    bytes[0] ^= 1;
    fs::write(path, bytes).unwrap();

    let mut entry_count = 0;
    LogRepairer::scan_integrity(log_directory, Position(0), |found| {
        entry_count += usize::from(matches!(found, ScanItem::Entry(..)));
        Ok::<_, Error>(())
    })
    .unwrap();
    assert_eq!(entry_count, 1);
}
