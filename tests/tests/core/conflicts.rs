//! A reused log key gets `IdentityConflict`, whichever log segment holds the original.

use std::fs;

use applyonce::{Conflict, Error, LogKey, Op, Provenance, Store, Transaction, Version, Write};
use applyonce_tests::{
    Engine, TestStore, apply_duplicates, apply_new, assert_fails, assert_no_change, on_each_engine,
    set_tiny_sizes,
};

use crate::{put, puts};

on_each_engine!(
    conflicts_are_found_in_the_open_segment,
    conflicts_are_found_in_full_segments,
    a_lost_or_damaged_index_is_rebuilt,
    a_conflict_is_found_within_one_batch,
    another_encoding_of_the_same_writes_is_a_duplicate,
    erased_matches_any_write_on_its_key,
);

#[track_caller]
fn assert_conflict(store: &Store, transaction: Transaction, expected: Conflict) {
    let error = assert_fails!(
        assert_no_change(store, || store.apply(&transaction)),
        Error::IdentityConflict { identity, conflict }
            if *conflict == expected && *identity == transaction.identity()
    );
    assert!(!error.is_retryable());
}

/// Log keys 10 and 20 of origin `b`, with the gap between them ruled out.
fn build_originals() -> [Transaction; 2] {
    [put("b", 20, "k", 1).prev(10), put("b", 10, "k", 1)]
}

fn assert_each_conflict(store: &Store) {
    for other in [
        put("b", 10, "k", 2),
        put("b", 10, "other", 1),
        put("b", 10, "k", 1).version(11),
        put("b", 10, "k", 1).delete("t", "k"),
        Transaction::new("b", 10),
    ] {
        assert_conflict(store, other, Conflict::OtherWrites);
    }
    for log_key in [11, 19] {
        assert_conflict(store, put("b", log_key, "k", 1), Conflict::RuledOutBy(LogKey(20)));
    }
    assert_conflict(store, put("b", 30, "k", 1).prev(19), Conflict::RulesOut(LogKey(20)));
    assert_conflict(store, put("b", 20, "k", 1).prev(9), Conflict::RulesOut(LogKey(10)));
    apply_duplicates(store, &build_originals());
}

fn assert_each_conflict_across_restarts(mut node: TestStore) {
    assert_each_conflict(&node);
    node.crash();
    assert_each_conflict(&node);
    node.reopen();
    assert_each_conflict(&node);
    apply_new(&node, &[put("b", 9, "k", 1).prev(0), put("b", 30, "k", 1).prev(20)]);
}

fn open_with_originals_in_full_segments(engine: Engine) -> TestStore {
    let node = engine.open_with(set_tiny_sizes);
    for (transaction, filler) in build_originals().into_iter().zip([1..40, 40..80]) {
        apply_new(&node, &[transaction]);
        apply_new(&node, &puts(filler));
    }
    assert!(node.log_files("index").len() > 2);
    node
}

fn conflicts_are_found_in_the_open_segment(engine: Engine) {
    let node = engine.open();
    apply_new(&node, &build_originals());
    assert_each_conflict_across_restarts(node);
}

fn conflicts_are_found_in_full_segments(engine: Engine) {
    assert_each_conflict_across_restarts(open_with_originals_in_full_segments(engine));
}

fn a_lost_or_damaged_index_is_rebuilt(engine: Engine) {
    let mut node = open_with_originals_in_full_segments(engine);
    type Damage = fn(Vec<u8>) -> Option<Vec<u8>>;
    let damages: [Damage; 5] = [
        |_| None,
        |_| Some(Vec::new()),
        |bytes| Some(vec![0xff; bytes.len()]),
        |bytes| Some(bytes[..bytes.len() - 1].into()),
        |bytes| Some([&bytes[..bytes.len() / 2], &vec![0; bytes.len().div_ceil(2)]].concat()),
    ];
    for damage in damages {
        node.close_store();
        for path in node.log_files("index") {
            match damage(fs::read(&path).unwrap()) {
                Some(bytes) => fs::write(path, bytes).unwrap(),
                None => fs::remove_file(path).unwrap(),
            }
        }
        node.reopen();
        assert_each_conflict(&node);
        apply_duplicates(&node, &puts(1..80));
    }
}

fn a_conflict_is_found_within_one_batch(engine: Engine) {
    let node = engine.open();
    let mut results = node.apply_batch(&[1, 1, 2].map(|value| put("a", 1, "k", value)));
    assert_fails!(results.pop().unwrap(), Error::IdentityConflict { .. });
    assert!(results.pop().unwrap().unwrap().is_duplicate());
    assert!(results.pop().unwrap().unwrap().is_applied());
}

fn another_encoding_of_the_same_writes_is_a_duplicate(engine: Engine) {
    let node = engine.open();
    let original = || put("a", 5, "k", 1);
    apply_new(&node, &[original()]);
    let relayed_by = Provenance { actor: Some("relay"), client_time: None };
    let encodings = [original().version(5), original().prev(2), original().provenance(relayed_by)];
    assert_no_change(&node, || apply_duplicates(&node, &encodings));
}

fn erased_matches_any_write_on_its_key(engine: Engine) {
    let node = engine.open();
    let erased = |log_key, key| {
        let op = Op::Erased { forgotten_at: Version(9) };
        Transaction::new("a", log_key).write(Write::new("t", key, op))
    };
    apply_new(&node, &[put("a", 1, "x", 1), erased(2, b"y")]);
    apply_duplicates(&node, &[erased(1, b"x"), put("a", 2, "y", 1)]);
    assert_conflict(&node, erased(1, b"y"), Conflict::OtherWrites);
}
