//! Views never change, and scans merge the write buffer with the engine.

use std::collections::BTreeSet;
use std::ops::{Bound, RangeBounds};

use applyonce::{Error, Record, Scan, State, Transaction, engine, fields};
use applyonce_tests::{
    Engine, apply_new, assert_fails, get_integer, index, on_each_engine, set_tiny_sizes,
};
use fastrand::Rng;

use crate::{delete, forget, put, puts};

on_each_engine!(
    a_read_says_which_state_it_found,
    a_view_survives_commits_and_checkpoints,
    scans_agree_with_an_ordered_set,
    bounds_longer_than_any_key_are_allowed,
    a_view_expires_when_its_store_closes,
);

fn list_keys(scan: Scan<Record>) -> Vec<Vec<u8>> {
    scan.map(|record| record.unwrap().key().into()).collect()
}

fn a_read_says_which_state_it_found(engine: Engine) {
    let node = engine.open();
    let transaction = put("a", 1, "live", 1)
        .invalidate("t", "stub", fields! { "v": 2 })
        .add("t", "relocated", "v", 3)
        .relocate("t", "relocated", &["far"])
        .relocate("t", "absent", &["far"]);
    apply_new(&node, &[transaction, delete("a", 2, "deleted"), forget("a", 3, "forgotten")]);
    for (state, value) in [
        (State::Live, Some(1)),
        (State::Stub, Some(2)),
        (State::Relocated, None),
        (State::Absent, None),
        (State::Deleted, None),
        (State::Forgotten, None),
    ] {
        assert_eq!(node.get("t", state.name()).unwrap().state(), state);
        assert_eq!(get_integer(node.get("t", state.name()), "v"), value);
    }
    assert_eq!(list_keys(node.view().scan("t")), ["live", "relocated", "stub"].map(str::as_bytes));
}

fn a_view_survives_commits_and_checkpoints(engine: Engine) {
    let node = engine.open_with(|builder| index::install(set_tiny_sizes(builder)));
    apply_new(&node, &puts(1..=50));
    let view = node.view();
    let mut partial_scan = view.scan("t");
    partial_scan.next();
    for log_key in 1..=50 {
        apply_new(&node, &[delete("b", 100 + log_key, &format!("{log_key:06}"))]);
    }
    node.checkpoint().unwrap();
    assert!(list_keys(node.view().scan("t")).is_empty());
    let reader = std::thread::spawn(move || {
        assert_eq!((list_keys(partial_scan).len(), list_keys(view.scan("t")).len()), (49, 50));
        assert_eq!(get_integer(view.get("t", "000050"), "v"), Some(50));
        assert_eq!(view.hook_row(index::NAME, "count").unwrap().unwrap(), 50i64.to_be_bytes());
    });
    reader.join().unwrap();
}

fn scans_agree_with_an_ordered_set(engine: Engine) {
    let node = engine.open_with(set_tiny_sizes);
    let rng = &mut Rng::with_seed(1);
    let key = |rng: &mut Rng, shortest| -> Vec<u8> {
        (0..rng.usize(shortest..4)).map(|_| [0, 1, b'k', 0xff][rng.usize(..4)]).collect()
    };
    let bound = |rng: &mut Rng| match rng.u8(..3) {
        0 => Bound::Included(key(rng, 0)),
        1 => Bound::Excluded(key(rng, 0)),
        _ => Bound::Unbounded,
    };
    let mut live = BTreeSet::new();
    for log_key in 1..300 {
        let written = key(rng, 1);
        let neighbours =
            Transaction::new("a", log_key).add("s", &written, "v", 1).add("t\0", &written, "v", 1);
        let transaction = if rng.u8(..3) > 0 {
            live.insert(written.clone());
            neighbours.add("t", &written, "v", 1)
        } else {
            live.remove(&written);
            neighbours.delete("t", &written)
        };
        apply_new(&node, &[transaction]);

        let mut prefix = key(rng, 0);
        let range = (bound(rng), bound(rng));
        prefix.truncate(rng.usize(..3));
        let scan = || node.view().scan("t").prefix(&prefix).range(range.clone());
        let is_selected = |key: &&Vec<u8>| key.starts_with(&prefix) && range.contains(*key);
        let mut expected: Vec<_> = live.iter().filter(is_selected).cloned().collect();
        assert_eq!(list_keys(scan()), expected, "{prefix:?} {range:?}");
        expected.reverse();
        assert_eq!(list_keys(scan().reverse()), expected, "{prefix:?} {range:?}");
    }
}

fn bounds_longer_than_any_key_are_allowed(engine: Engine) {
    let mut node = engine.open();
    apply_new(&node, &[put("a", 1, "a", 1), put("a", 2, "z", 1)]);
    node.reopen();
    let view = node.view();
    let long = [b'm'; 5000];
    assert_eq!(list_keys(view.scan("t").range(long..)), [b"z"]);
    assert_eq!(list_keys(view.scan("t").range(..long).reverse()), [b"a"]);
    assert!(list_keys(view.scan("t").prefix(long)).is_empty());
}

fn a_view_expires_when_its_store_closes(engine: Engine) {
    let mut node = engine.open();
    let view = node.view();
    node.reopen();
    assert_fails!(view.get("t", "k"), Error::Engine(engine::Error::ViewExpired));
    assert_eq!(Vec::from_iter(view.scan("t").take(3).map(|record| record.is_err())), [true]);
}
