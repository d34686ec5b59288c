//! Indexes around the moment at which a record expires.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use applyonce::{Error, Store, Transaction, Version, fields};
use applyonce_tests::{Engine, TestStore, apply_new, assert_fails, on_each_engine};

use crate::{BY_V, assert_consistent, count_rows, define_index, list_keys};

on_each_engine!(
    an_expired_record_leaves_the_index_and_a_late_renewal_returns,
    an_expired_record_frees_its_unique_value_and_cannot_take_it_back,
);

const START: u64 = 1_800_000_000_000_000;
const EXPIRY: u64 = START + 1000;

/// A store whose record `old` has the value 1 and has just expired. Maintenance has not run since.
fn open_with_expired_record(engine: Engine) -> TestStore {
    let now = Arc::new(AtomicU64::new(START));
    let clock = Arc::clone(&now);
    let node = engine.open_with(move |builder| {
        let clock = Arc::clone(&clock);
        let builder = builder.clock(move || clock.load(Ordering::Relaxed)).manual_maintenance();
        builder.index(define_index().unique())
    });
    node.write(|tx| tx.put_expiring("t", "old", fields! { "v": 1 }, Version(EXPIRY))).unwrap();
    assert_eq!(look_up(&node), ["old"]);
    now.store(EXPIRY, Ordering::Relaxed);
    node
}

fn look_up(store: &Store) -> Vec<String> {
    list_keys(store.view().index(BY_V).unwrap().equal(1))
}

fn an_expired_record_leaves_the_index_and_a_late_renewal_returns(engine: Engine) {
    let mut node = open_with_expired_record(engine);
    assert!(look_up(&node).is_empty());
    assert_consistent(&node);
    node.maintain().unwrap();
    node.crash();
    assert_consistent(&node);
    let row_count = count_rows(&node);
    node.drop_index(BY_V).unwrap();
    node.create_index(define_index().unique()).unwrap();
    assert_eq!(count_rows(&node), row_count);

    node.write(|tx| tx.put("t", "new", fields! { "v": 1 })).unwrap();
    let renewal = Transaction::new("b", 1).version(EXPIRY - 1);
    apply_new(&node, &[renewal.set_expiry("t", "old", Version(EXPIRY + 1000))]);
    assert_eq!(look_up(&node), ["new", "old"]);
    assert_eq!(node.view().violations(BY_V).unwrap().count(), 1);
    assert_consistent(&node);
}

fn an_expired_record_frees_its_unique_value_and_cannot_take_it_back(engine: Engine) {
    let node = open_with_expired_record(engine);
    node.write(|tx| tx.put("t", "new", fields! { "v": 1 })).unwrap();
    assert_eq!(node.view().violations(BY_V).unwrap().count(), 0);
    let revived = node.write(|tx| tx.put("t", "old", fields! { "v": 1 }));
    assert_fails!(revived, Error::UniqueViolation { .. });
    assert_consistent(&node);
}
