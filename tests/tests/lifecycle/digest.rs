//! What a digest covers, and what `diff` names.

use std::collections::HashSet;

use applyonce::fields;
use applyonce_tests::stream::{self, NODES};
use applyonce_tests::{Engine, apply_new, on_each_engine};
use fastrand::Rng;

use crate::*;

on_each_engine!(
    engine_name_order_and_collection_do_not_change_the_digest,
    each_thing_that_the_digest_covers_changes_it,
    diff_names_the_keys_that_differ,
);

fn engine_name_order_and_collection_do_not_change_the_digest(engine: Engine) {
    let rng = &mut Rng::with_seed(1);
    let streams = (0..40).flat_map(|table| stream::generate(rng, &table.to_string(), 20));
    let mut stream: Vec<_> = streams.collect();
    let one = engine.open_with(|builder| builder.node(NODES[0]));
    let two = get_other_engine(engine).open_with(|builder| builder.node(NODES[1]));
    apply_new(&one, &stream);
    rng.shuffle(&mut stream);
    apply_new(&two, &stream);
    collect_up_to(&two, 1000);
    assert_eq!(compute_digest(&one), compute_digest(&two));
    assert_eq!(one.view().diff(&two.view()).count(), 0);
}

fn each_thing_that_the_digest_covers_changes_it(engine: Engine) {
    let store = engine.open();
    let mut seen = HashSet::new();
    let next = |log_key| Transaction::new("a", log_key);
    for transaction in [
        next(1),
        put("a", 2, "k", 1),
        put("a", 3, "k", 2),
        next(4).put("t", "k", fields! { "w": 2 }),
        next(5).invalidate("t", "k", fields! { "w": 2 }),
        next(6).relocate("t", "k", &["elsewhere"]),
        delete("a", 7, "k").put("t", "j", fields! { "v": 1 }),
        delete("a", 8, "j").put("u", "k", fields! { "v": 1 }),
        forget("a", 9, "k"),
        forget("a", 10, "k"),
    ] {
        store.apply(&transaction).unwrap();
        assert!(seen.insert(compute_digest(&store)), "{transaction:?}");
    }
}

fn diff_names_the_keys_that_differ(engine: Engine) {
    let one = engine.open();
    let two = engine.open();
    apply_new(&one, &[put("a", 1, "same", 1), put("a", 2, "changed", 1), put("a", 3, "left", 1)]);
    apply_new(&two, &[put("b", 7, "same", 1), put("b", 8, "changed", 2), forget("b", 9, "right")]);
    apply_new(&two, &[delete("b", 10, "only a tombstone")]);
    let differences = one.view().diff(&two.view()).map(Result::unwrap);
    let found: Vec<_> = differences
        .map(|difference| (difference.key, difference.in_left, difference.in_right))
        .collect();
    let expected = [("changed", true, true), ("left", true, false), ("right", false, true)];
    assert_eq!(found, expected.map(|(key, left, right)| (key.into(), left, right)));
}
