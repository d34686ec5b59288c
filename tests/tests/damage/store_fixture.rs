//! A small store with several log segments, and helpers that corrupt and repair it.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use applyonce::{Builder, Digest, Error, Lmdb, RepairPlan, Store, Transaction, fields};
use applyonce_tests::{Engine, TestStore, apply_duplicates, index};

/// The size of a segment's header, a frame's header and a seal.
pub const HEADER_BYTES: usize = 28;
/// The slots for copies of the last sector, in a segment that has been appended to. Frames follow.
pub const SLOTS: Range<usize> = 4096..20480;
/// How many transactions the engine of a killed store holds.
pub const CHECKPOINTED: usize = 3;

/// A closed store, and the digest of its records.
pub struct StoreFixture {
    pub node: TestStore,
    pub digest: Digest,
}

/// Each transaction adds to `n`, so losing or repeating one changes the digest.
pub fn build_transactions() -> Vec<Transaction> {
    let transaction = |key: u64| {
        let transaction = Transaction::new("a", key).add("t", "sum", "n", 1 << key);
        match key {
            1 | 4 => transaction.put("t", "k", fields! { "v": key as i64 }),
            6 => transaction.delete("t", "k"),
            7 => transaction.forget("t", "f", "r", "b"),
            _ => transaction,
        }
    };
    (1..=8).map(transaction).collect()
}

pub fn configure(builder: Builder) -> Builder {
    index::install(builder).segment_bytes(420).manual_maintenance()
}

impl StoreFixture {
    /// A cleanly closed store, whose engine holds every transaction. Each transaction has its own
    /// frame.
    pub fn closed(engine: Engine) -> Self {
        let mut fixture = Self::killed(engine);
        fixture.node.reopen();
        fixture.node.close_store();
        fixture
    }

    /// A store as SIGKILL leaves it, with `CHECKPOINTED` transactions in its engine.
    pub fn killed(engine: Engine) -> Self {
        // The lock file is copied with the others, and by default it is the largest.
        let node = engine.open_with(move |builder| {
            if engine == Engine::Lmdb {
                configure(builder).engine(Lmdb::default().max_readers(64))
            } else {
                configure(builder)
            }
        });
        for (applied, transaction) in build_transactions().iter().enumerate() {
            if applied == CHECKPOINTED {
                node.checkpoint().unwrap();
            }
            node.apply(transaction).unwrap();
        }
        assert!(node.log_files("index").len() >= 3);
        Self { node: node.copy(), digest: node.view().digest().unwrap() }
    }

    pub fn copy(&self) -> Self {
        Self { node: self.node.copy(), digest: self.digest }
    }

    pub fn plan(&self) -> RepairPlan {
        self.node.builder().plan_repair(|_| {}).unwrap().plan().clone()
    }

    /// Opens the store. Returns `None` if it reports a damaged log.
    pub fn open(&self) -> Option<Store> {
        match self.node.builder().open() {
            Ok(store) => Some(store),
            Err(error @ Error::Log(_)) if error.to_string().contains("applyonce repair") => None,
            Err(error) => panic!("another error: {error}"),
        }
    }

    /// Repairs the store, checks it, and delivers everything again. Returns the plan, and the log
    /// keys that had to be applied again.
    pub fn repair_and_redeliver(&self) -> (RepairPlan, Vec<u64>) {
        let plan = repair(&self.node);
        let store = self.open().expect("a repaired store should open");
        assert_verifies(&store);
        index::assert_matches_records(&store);
        let mut lost = build_transactions();
        lost.retain(|transaction| store.apply(transaction).unwrap().is_applied());
        apply_duplicates(&store, &build_transactions());
        assert_eq!(store.view().digest().unwrap(), self.digest);
        index::assert_matches_records(&store);
        (plan, lost.iter().map(|transaction| transaction.header().log_key.0).collect())
    }

    /// The segment that holds the transaction with this log key, and its offset there.
    pub fn locate_transaction(&self, log_key: usize) -> (PathBuf, usize) {
        find_transaction(&self.node, &build_transactions()[log_key - 1])
    }

    /// Damages the last byte of the transaction with this log key, and every copy of it.
    pub fn corrupt_transaction(&self, log_key: usize) -> PathBuf {
        let (segment, offset) = self.locate_transaction(log_key);
        flip_bits(&segment, offset + build_transactions()[log_key - 1].as_bytes().len() - 1, 0xFF);
        erase_sector_copies(&segment);
        segment
    }

    /// The log keys of the transactions in a segment.
    pub fn list_log_keys_in(&self, segment: &Path) -> Vec<u64> {
        (1..=8).filter(|key| self.locate_transaction(*key as usize).0 == segment).collect()
    }
}

pub fn find_transaction(node: &TestStore, transaction: &Transaction) -> (PathBuf, usize) {
    let encoded = transaction.as_bytes();
    let search = |path: PathBuf| {
        let offset =
            fs::read(&path).unwrap().windows(encoded.len()).rposition(|window| window == encoded);
        Some((path, offset?))
    };
    node.log_files("log").into_iter().find_map(search).expect("the transaction should be logged")
}

pub fn repair(node: &TestStore) -> RepairPlan {
    let repair = node.builder().plan_repair(|_| {}).unwrap();
    let plan = repair.plan().clone();
    repair.apply().unwrap();
    plan
}

#[track_caller]
pub fn assert_verifies(store: &Store) {
    assert_eq!(store.verify().unwrap().problems, []);
}

pub fn edit_file(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// Damage to the last sector of the log is otherwise repaired from these.
pub fn erase_sector_copies(segment: &Path) {
    edit_file(segment, |bytes| bytes[SLOTS].fill(0));
}

/// Zeroes the headers of the segment and of its first frame, and the sector copies between them.
pub fn erase_first_headers(segment: &Path) {
    edit_file(segment, |bytes| bytes[..SLOTS.end + HEADER_BYTES].fill(0));
}

pub fn flip_bits(path: &Path, offset: usize, mask: u8) {
    edit_file(path, |bytes| bytes[offset] ^= mask);
}

/// The contents of every file under `directory`, recursively.
pub fn read_files(directory: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let read = |path: PathBuf| {
        if path.is_dir() {
            read_files(&path)
        } else {
            [(path.clone(), fs::read(path).unwrap())].into()
        }
    };
    fs::read_dir(directory).unwrap().flat_map(|entry| read(entry.unwrap().path())).collect()
}
