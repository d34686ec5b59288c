//! Declared indexes, and hooks on an open store, through the public API and on each engine.

mod building;
mod expiry;
mod lifecycle;
mod multi_entry;
mod online_hooks;
mod read_counts;
mod scans;
mod unique;

use applyonce::index::Index;
use applyonce::{Record, Store, Value};
use applyonce_tests::{Engine, TestStore, declared_indexes};

/// The name of the index on field `v` of table `t`.
const BY_V: &str = "by_v";

fn define_index() -> Index {
    Index::new(BY_V, "t", ["v"])
}

/// Opens a store with `index`. It is opened again without, as by a program that does not know it.
fn open_with_index(engine: Engine, index: Index) -> TestStore {
    let node = engine.open_with(|builder| builder.manual_maintenance());
    node.create_index(index).unwrap();
    node
}

fn parse_json(text: &str) -> Value<'_> {
    Value::json(text).unwrap()
}

fn list_keys(records: impl Iterator<Item = applyonce::Result<Record>>) -> Vec<String> {
    let keys = declared_indexes::list_keys(records);
    keys.into_iter().map(|key| String::from_utf8(key).unwrap()).collect()
}

#[track_caller]
fn assert_consistent(store: &Store) {
    declared_indexes::assert_matches_records(store);
    assert_eq!(store.verify().unwrap().problems, []);
}

fn count_rows(store: &Store) -> u64 {
    store.verify().unwrap().rows
}
