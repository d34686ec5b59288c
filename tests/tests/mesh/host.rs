//! A simulated machine: a store, and its node while that runs.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use applyonce::{Builder, Identity, Markers, Receipts, Time};
use applyonce_mesh::{Job, Member, Node};
use applyonce_tests::{Engine, TestStore as Disk, create_temp_directory};
use fastrand::Rng;
use tempfile::TempDir;

/// What the stores' clocks read, in microseconds, when virtual time begins.
pub const EPOCH: u64 = 1_700_000_000_000_000;
/// 400 days.
pub const FAR_SKEW_MS: i64 = 400 * 24 * 3600 * 1000;
const SECRET: &str = "secret-";

/// A payload that tests can search for in files.
pub fn format_secret(number: usize) -> String {
    format!("{SECRET}{number:04}")
}

pub fn find_secrets(bytes: &[u8]) -> impl Iterator<Item = usize> {
    let digits = |at: usize| bytes.get(at + SECRET.len()..)?.get(..4);
    memchr::memmem::find_iter(bytes, SECRET)
        .filter_map(move |at| str::from_utf8(digits(at)?).ok()?.parse().ok())
}

/// Compression would hide payloads from [`find_secrets`].
fn disable_compression(engine: Engine, builder: Builder) -> Builder {
    match engine {
        Engine::Lmdb => builder,
        #[cfg(feature = "rocksdb")]
        Engine::RocksDb => {
            let mut options = applyonce::RocksDb::recommended_options(8 << 20);
            options.set_compression_type(applyonce::engine::rocksdb::DBCompressionType::None);
            builder.engine(applyonce::RocksDb::with_options(options))
        }
    }
}

/// A machine's state just before its node starts. Starting from it again, with the same incarnation
/// and origin, simulates a virtual machine's rollback to a snapshot of its memory and disk.
pub struct MachineSnapshot {
    disk: Disk,
    membership_file: Vec<u8>,
    pub random: u64,
    pub clock: Time,
}

pub struct Host {
    pub disk: Disk,
    pub node: Option<Node>,
    /// Each with the time at which it runs.
    pub jobs: Vec<(Duration, Job)>,
    /// When the node is next to be driven.
    pub due: Duration,
    /// The members in its configuration, which is never updated.
    pub configured_members: Vec<Member>,
    pub is_joining: bool,
    /// Whether the operator has removed it. It may not know, and may still be running.
    pub is_removed: bool,
    pub has_loaded_snapshot: bool,
    /// The directory of the membership file.
    config_directory: TempDir,
    /// The suffix of the store's next origin, in place of a random one.
    next_suffix: Arc<Mutex<Option<u64>>>,
    skew_ms: Arc<AtomicI64>,
    receipts_at_stop: Receipts,
    /// Every identity that has been observed in the log, in order.
    logged: Vec<Identity>,
}

impl Host {
    pub fn new(
        engine: Engine,
        name: &str,
        elapsed_micros: Arc<AtomicU64>,
        configure_store: fn(Builder) -> Builder,
        rng: Rng,
    ) -> Self {
        let name = name.to_owned();
        let skew_ms = Arc::new(AtomicI64::new(0));
        let skew = Arc::clone(&skew_ms);
        let clock = move || {
            let time = EPOCH + elapsed_micros.load(Ordering::Relaxed);
            time.saturating_add_signed(skew.load(Ordering::Relaxed) * 1000)
        };
        // Copies of the disk share it, so that a restored store goes on to new origins.
        let rng = Arc::new(Mutex::new(rng));
        let next_suffix = Arc::new(Mutex::new(None));
        let fixed_suffix = Arc::clone(&next_suffix);
        let create_suffix = move || {
            fixed_suffix.lock().unwrap().take().unwrap_or_else(|| rng.lock().unwrap().u64(..))
        };
        let disk = engine.open_with(move |builder| {
            let builder = builder.clock(clock.clone()).origin_suffixes(create_suffix.clone());
            let builder = disable_compression(engine, builder);
            configure_store(builder.node(&name).manual_maintenance())
        });
        Self {
            disk,
            node: None,
            jobs: Default::default(),
            due: Default::default(),
            configured_members: Vec::new(),
            is_joining: false,
            is_removed: false,
            has_loaded_snapshot: false,
            config_directory: create_temp_directory(),
            next_suffix,
            skew_ms,
            receipts_at_stop: Default::default(),
            logged: Default::default(),
        }
    }

    pub fn get_membership_file(&self) -> PathBuf {
        self.config_directory.path().join("members")
    }

    pub fn is_ready(&self) -> bool {
        self.node.as_ref().is_some_and(Node::is_ready)
    }

    /// Stops the node, and leaves it an empty store.
    pub fn wipe_store(&mut self) {
        self.stop();
        self.disk.close_store();
        fs::remove_dir_all(self.disk.path()).unwrap();
        self.reopen_older();
    }

    pub fn take_snapshot(&mut self, random: u64) -> MachineSnapshot {
        self.crash();
        let membership_file = fs::read(self.get_membership_file()).unwrap_or_default();
        MachineSnapshot { disk: self.disk.copy(), membership_file, random, clock: self.disk.now() }
    }

    pub fn load_snapshot(&mut self, snapshot: MachineSnapshot) {
        self.roll_back_to(snapshot.disk);
        self.has_loaded_snapshot = true;
        fs::write(self.get_membership_file(), snapshot.membership_file).unwrap();
    }

    /// Starts the origin of the local writes, which is then part of the machine's memory.
    pub fn fix_origin(&self, suffix: u64) {
        *self.next_suffix.lock().unwrap() = Some(suffix);
        self.disk.write(|_| Ok(())).unwrap();
    }

    pub fn set_clock_skew(&self, ms: i64) {
        self.skew_ms.store(ms, Ordering::Relaxed);
    }

    /// Sets the clock to within a millisecond of `time`.
    pub fn set_clock(&self, time: Time) {
        let change_ms = (time.0.cast_signed() - self.disk.now().0.cast_signed()) / 1000;
        self.skew_ms.fetch_add(change_ms, Ordering::Relaxed);
    }

    pub fn receipts(&self) -> Receipts {
        match self.node {
            Some(_) => self.disk.view().receipts().unwrap(),
            None => self.receipts_at_stop.clone(),
        }
    }

    /// Simulates a crash. The store is reopened at once, but no node runs on it.
    pub fn crash(&mut self) {
        self.stop();
        self.disk.crash();
    }

    fn stop(&mut self) {
        self.disk.sync().unwrap();
        self.receipts_at_stop = self.receipts();
        self.node = None;
        self.jobs.clear();
    }

    pub fn backup(&self) -> Vec<u8> {
        let mut backup = Vec::new();
        self.disk.backup("nightly", &mut backup).unwrap();
        backup
    }

    pub fn restore(&mut self, backup: &[u8], markers: Markers) {
        self.stop();
        self.disk.close_store();
        fs::remove_dir_all(self.disk.path()).unwrap();
        self.disk.builder().restore(backup, markers).unwrap().close().unwrap();
        self.reopen_older();
    }

    pub fn roll_back_to(&mut self, directory: Disk) {
        self.stop();
        self.disk = directory;
        self.reopen_older();
    }

    fn reopen_older(&mut self) {
        self.disk.reopen();
        self.receipts_at_stop = self.disk.view().receipts().unwrap();
        self.begin_new_log();
    }

    pub fn begin_new_log(&mut self) {
        self.logged.clear();
    }

    /// Asserts that no transaction has been logged twice, including in pruned segments.
    pub fn assert_logged_once(&mut self) {
        let log = self.disk.read_log().map(|logged| logged.unwrap().transaction.identity());
        let log: Vec<_> = log.collect();
        // An install renumbers positions, so the order is compared: the log continues the old one.
        let start = self.logged.iter().position(|identity| Some(identity) == log.first());
        let mut all = self.logged[..start.unwrap_or(self.logged.len())].to_vec();
        all.extend(log);
        assert!(all.starts_with(&self.logged), "{} logged a transaction again", self.disk.node());
        let distinct: BTreeSet<_> = all.iter().collect();
        assert_eq!(distinct.len(), all.len(), "{} logged a transaction twice", self.disk.node());
        self.logged = all;
    }

    pub fn maintain(&mut self) {
        self.assert_logged_once();
        self.disk.maintain().unwrap();
    }

    pub fn find_secrets_in_files(&self) -> BTreeSet<usize> {
        self.disk.files().values().flat_map(|bytes| find_secrets(bytes)).collect()
    }
}
