//! Creating and dropping indexes on an open store.

use std::thread;

use applyonce::index::Index;
use applyonce::{Error, Store, fields};
use applyonce_tests::transactions::{delete, put, puts};
use applyonce_tests::{
    Engine, TestStore, apply_new, assert_fails, index, on_each_engine, wait_until,
};
use fastrand::Rng;

use crate::{BY_V, assert_consistent, count_rows, define_index, list_keys, open_with_index};

on_each_engine!(
    an_unfinished_index_is_an_error_and_resumes_after_a_crash,
    the_maintenance_thread_finishes_a_build,
    commits_continue_during_a_build,
    a_dropped_index_leaves_no_rows,
    a_definition_is_validated_and_cannot_change,
    a_program_that_lacks_a_hook_can_create_an_index,
);

const RECORD_COUNT: u64 = 3000;

fn open_with_unfinished_index(engine: Engine) -> TestStore {
    let node = engine.open_with(|builder| builder.manual_maintenance());
    apply_new(&node, &puts(1..=RECORD_COUNT));
    node.create_index_in_background(define_index().unique()).unwrap();
    node
}

fn is_ready(store: &Store) -> bool {
    store.view().indexes().unwrap().first().is_some_and(|status| status.is_ready)
}

fn an_unfinished_index_is_an_error_and_resumes_after_a_crash(engine: Engine) {
    let mut node = open_with_unfinished_index(engine);
    // On both sides of the build's position.
    let changes = [
        put("b", 5001, "000001", -1),
        put("b", 5002, "002999", -2),
        delete("b", 5003, "000002"),
        delete("b", 5004, "002998"),
    ];
    apply_new(&node, &changes);
    node.crash();
    let early_view = node.view();
    assert!(!node.status().unwrap().indexes[0].is_ready);
    assert!(assert_fails!(early_view.index(BY_V), Error::IndexNotReady(_)).is_retryable());
    assert_fails!(early_view.violations(BY_V), Error::IndexNotReady(_));
    assert_fails!(node.write(|tx| tx.index(BY_V).map(drop)), Error::IndexNotReady(_));
    assert_eq!(node.verify().unwrap().problems, []);

    node.maintain().unwrap();
    assert_consistent(&node);
    assert_eq!(list_keys(node.view().index(BY_V).unwrap().take(3)), ["002999", "000001", "000003"]);
    assert_fails!(early_view.index(BY_V), Error::IndexNotReady(_));
}

fn the_maintenance_thread_finishes_a_build(engine: Engine) {
    let mut node = open_with_unfinished_index(engine);
    node.reopen_with(|builder| builder);
    wait_until("the index is ready", || is_ready(&node));
    assert_consistent(&node);
}

fn commits_continue_during_a_build(engine: Engine) {
    const KEY_COUNT: u64 = 20_000;
    let node = engine.open_with(|builder| builder.buffer_bytes(1 << 20));
    apply_new(&node, &puts(1..=KEY_COUNT));
    let store: &Store = &node;
    let mut rng = Rng::with_seed(1);
    let mut commits_during_build = 0;
    thread::scope(|scope| {
        let builder = scope.spawn(|| store.create_index(define_index()).unwrap());
        while !builder.is_finished() {
            let key = format!("{:06}", rng.u64(1..=KEY_COUNT));
            let committed = store.write(|tx| {
                if rng.bool() { tx.delete("t", &key) } else { tx.add("t", &key, "v", 1) }?;
                Ok(matches!(tx.index(BY_V), Err(Error::IndexNotReady(_))))
            });
            commits_during_build += u32::from(committed.unwrap().value);
        }
    });
    assert!(commits_during_build > 0);
    assert_consistent(&node);
}

fn a_dropped_index_leaves_no_rows(engine: Engine) {
    let mut node = open_with_index(engine, Index::new("kept", "t", ["v", "w"]));
    apply_new(&node, &puts(1..=RECORD_COUNT));
    let row_count = count_rows(&node);
    node.create_index(define_index().unique()).unwrap();
    assert_eq!(count_rows(&node), row_count + RECORD_COUNT);

    let earlier_view = node.view();
    assert!(node.drop_index(BY_V).unwrap());
    assert!(!node.drop_index(BY_V).unwrap());
    assert_eq!(count_rows(&node), row_count);
    assert_eq!(earlier_view.index(BY_V).unwrap().count() as u64, RECORD_COUNT);
    node.write(|tx| tx.put("t", "duplicate", fields! { "v": 1 })).unwrap();
    node.crash();
    assert_fails!(node.view().index(BY_V), Error::UnknownIndex(_));
    node.create_index(Index::new(BY_V, "t", ["w", "v"])).unwrap();
    assert_consistent(&node);
}

fn a_definition_is_validated_and_cannot_change(engine: Engine) {
    let mut node = open_with_index(engine, define_index());
    node.create_index(define_index()).unwrap();
    let no_fields: [&str; 0] = [];
    for index in [define_index().unique(), Index::new("empty", "t", no_fields)] {
        assert_fails!(node.create_index(index), Error::InvalidIndex { .. });
    }
    let long = "x".repeat(256);
    for (name, table, field) in [("", "t", "w"), ("i", "", "w"), ("i", "t", "v"), ("i", "t", &long)]
    {
        assert_fails!(node.create_index(Index::new(name, table, ["v", field])), Error::Invalid(_));
    }
    assert_eq!(node.view().indexes().unwrap().len(), 1);
    node.close_store();
    assert_fails!(node.builder().index(define_index().unique()).open(), Error::InvalidIndex { .. });
}

fn a_program_that_lacks_a_hook_can_create_an_index(engine: Engine) {
    let mut node = engine.open_with(index::install);
    apply_new(&node, &puts(1..=10));
    node.reopen_with(|builder| builder.index(define_index()));
    assert_consistent(&node);
    index::assert_matches_records(&node);
}
