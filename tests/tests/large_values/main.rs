//! Values that are stored outside the log and the rows.

mod collection;
mod cost;
mod damage;
mod equivalence;
mod residency;
mod streams;

use std::fs;
use std::io::Read;
use std::path::PathBuf;

use applyonce::{Builder, Record, Retention, Store, Transaction, fields};
use applyonce_tests::{Engine, TestStore};

/// The threshold of the stores that [`open`] creates.
const THRESHOLD_BYTES: usize = 4 << 10;
const NO_RETENTION: Retention = Retention { bytes: 0, cap_bytes: 0 };

fn configure(builder: Builder) -> Builder {
    builder.large_value_bytes(THRESHOLD_BYTES).manual_maintenance()
}

fn open(engine: Engine) -> TestStore {
    engine.open_with(configure)
}

fn generate_bytes(seed: u64, size_bytes: usize) -> Vec<u8> {
    let mut bytes = vec![0; size_bytes];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn generate_value(seed: u64) -> Vec<u8> {
    generate_bytes(seed, 2 * THRESHOLD_BYTES)
}

/// A put whose field `body` is `generate_value(log_key)`.
fn put(log_key: u64, key: &str) -> Transaction {
    Transaction::new("writer", log_key).put("t", key, fields! { "body": generate_value(log_key) })
}

fn list_value_files(store: &Store) -> Vec<PathBuf> {
    let entries = fs::read_dir(store.path().join("values")).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path()).collect()
}

/// The seeds, up to 100, of the values in the store's value files, in order.
fn list_stored_seeds(store: &Store) -> Vec<u64> {
    let find_seed = |path| {
        let content = fs::read(path).unwrap();
        (0..=100).find(|seed| generate_value(*seed) == content).expect("a generated value")
    };
    let mut seeds: Vec<_> = list_value_files(store).into_iter().map(find_seed).collect();
    seeds.sort_unstable();
    seeds
}

fn read_body(record: &Record) -> Vec<u8> {
    let mut body = Vec::new();
    record.open_field("body").unwrap().read_to_end(&mut body).unwrap();
    assert!(record.field("body").unwrap().as_bytes() == Some(&body));
    body
}
