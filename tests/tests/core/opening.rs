//! Opening a store: locking, stored settings and invalid directories.

use std::fs;

use applyonce::{Error, Invalid, Store};
use applyonce_tests::{
    Engine, assert_fails, create_temp_directory, index, on_each_engine, read_records,
};

use crate::put;

on_each_engine!(
    a_store_is_in_use_until_its_last_handle_drops,
    engine_and_node_name_are_remembered,
    a_directory_that_holds_something_else_is_not_modified,
    a_later_format_is_refused,
    bad_names_create_nothing,
);

fn a_store_is_in_use_until_its_last_handle_drops(engine: Engine) {
    let directory = create_temp_directory();
    let open = || engine.builder(directory.path()).open();
    let store = open().unwrap();
    let clone = store.clone();
    let _feed = store.subscribe();
    let _view = store.view();
    drop(store);
    assert!(assert_fails!(open(), Error::InUse(_)).is_retryable());
    clone.apply(put("a", 1, "k", 1)).unwrap();
    drop(clone);
    assert_eq!(read_records(&open().unwrap()).len(), 1);
}

fn engine_and_node_name_are_remembered(engine: Engine) {
    let mut node = engine.open_with(|builder| builder.node("north"));
    let engine_name = node.status().unwrap().engine;
    node.close_store();
    assert_fails!(node.builder().node("south").open(), Error::Mismatch { what: "node", .. });
    let status = Store::builder(node.path()).open_existing().unwrap().status().unwrap();
    assert_eq!((status.node, status.engine), ("north".into(), engine_name));
}

#[cfg(feature = "rocksdb")]
#[test]
fn another_engine_is_refused() {
    for (created, other) in [(Engine::Lmdb, Engine::RocksDb), (Engine::RocksDb, Engine::Lmdb)] {
        let mut node = created.open();
        node.close_store();
        assert_fails!(other.builder(node.path()).open(), Error::Mismatch { what: "engine", .. });
    }
}

fn a_directory_that_holds_something_else_is_not_modified(engine: Engine) {
    let directory = create_temp_directory();
    let file = directory.path().join("notes.txt");
    let missing = directory.path().join("missing");
    assert_fails!(engine.builder(directory.path()).open_existing(), Error::NotAStore { .. });
    assert_fails!(engine.builder(&missing).open_existing(), Error::NotAStore { .. });
    fs::write(&file, "notes").unwrap();
    assert_fails!(engine.builder(directory.path()).open(), Error::NotAStore { .. });
    assert_fails!(engine.builder(&file).open(), Error::NotAStore { .. });
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
}

fn a_later_format_is_refused(engine: Engine) {
    let mut node = engine.open();
    node.close_store();
    fs::write(node.path().join("store.json"), r#"{"format": 999}"#).unwrap();
    assert_fails!(node.builder().open(), Error::Format(999));
}

fn bad_names_create_nothing(engine: Engine) {
    let directory = create_temp_directory();
    let builder = || engine.builder(&directory.path().join("store"));
    assert_fails!(builder().node("").open(), Error::Invalid(Invalid::Empty("node name")));
    let twice = index::install(index::install(builder()));
    assert_fails!(twice.open(), Error::Invalid(Invalid::Repeated(_)));
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}
