//! Retention, collection, snapshots, backups and imports, through the public API and on each engine.

mod backup;
mod collection;
mod compaction;
mod digest;
mod exchange;
mod failure_modes;
mod import;
mod log;
mod maintenance;
#[cfg(target_os = "linux")]
mod permissions;
mod positions;
mod retention;
mod snapshots;
mod sources;

use std::time::Duration;

use applyonce::{
    Builder, Digest, Feed, InstallMode, LogKey, Receipts, Retention, State, Store, Transaction,
    Version, fields,
};
use applyonce_tests::transactions::{add, delete, forget, put, puts};
use applyonce_tests::{Engine, set_tiny_sizes, wait_until};

fn get_value(store: &Store, key: &str) -> Option<i64> {
    applyonce_tests::get_integer(store.get("t", key), "v")
}

fn get_state(store: &Store, key: &str) -> State {
    store.get("t", key).unwrap().state()
}

fn compute_digest(store: &Store) -> Digest {
    store.view().digest().unwrap()
}

fn get_receipts(store: &Store) -> Receipts {
    store.view().receipts().unwrap()
}

/// The receipts for `origin`'s log keys from 1 to `last`.
fn build_receipts(origin: &str, last: u64) -> Receipts {
    let mut receipts = Receipts::default();
    receipts.insert(origin, LogKey(1)..=LogKey(last));
    receipts
}

fn get_horizon(store: &Store) -> Option<u64> {
    store.status().unwrap().horizon.effective.map(|version| version.0)
}

fn collect_up_to(store: &Store, version: u64) {
    store.advance_horizon(Version(version)).unwrap();
    store.maintain().unwrap();
}

fn take_snapshot(store: &Store) -> Vec<u8> {
    let mut bytes = Vec::new();
    store.snapshot("test", &mut bytes).unwrap();
    bytes
}

fn take_backup(store: &Store) -> Vec<u8> {
    let mut bytes = Vec::new();
    store.backup("test", &mut bytes).unwrap();
    bytes
}

/// The innermost I/O error among the sources of `error`.
fn find_io_cause(error: &applyonce::Error) -> &std::io::Error {
    let sources = std::iter::successors(std::error::Error::source(error), |cause| cause.source());
    sources.filter_map(|cause| cause.downcast_ref()).last().expect("an I/O error as a source")
}

fn merge_snapshot(from: &Store, into: &Store) {
    into.install(take_snapshot(from).as_slice(), InstallMode::Merge).unwrap();
}

fn drain_feed(feed: Feed) -> applyonce::Result<Vec<Transaction>> {
    feed.map(|logged| Ok(logged?.transaction)).collect()
}

/// The transactions in `from`'s log that `to` lacks.
fn read_missing(from: &Store, to: &Store) -> applyonce::Result<Vec<Transaction>> {
    drain_feed(from.read_missing(&get_receipts(to))?)
}

/// Sets manual maintenance, and a retention of about four small log segments.
fn set_short_retention(builder: Builder) -> Builder {
    set_tiny_sizes(builder)
        .manual_maintenance()
        .retention(Retention { bytes: 2000, cap_bytes: 20_000 })
}

/// Another engine, if the build has one.
fn get_other_engine(engine: Engine) -> Engine {
    match engine {
        #[cfg(feature = "rocksdb")]
        Engine::Lmdb => Engine::RocksDb,
        _ => Engine::Lmdb,
    }
}
