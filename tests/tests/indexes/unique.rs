//! Unique indexes refuse local duplicates, and list replicated ones.

use applyonce::index::{Index, Violation};
use applyonce::{Error, Store, Transaction, Value, fields};
use applyonce_tests::transactions::{delete, put};
use applyonce_tests::{Engine, apply_new, assert_fails, assert_no_change, on_each_engine};

use crate::{BY_V, assert_consistent, define_index, open_with_index, parse_json};

on_each_engine!(
    a_local_duplicate_is_refused_without_its_payload,
    only_the_end_of_a_transaction_counts,
    nulls_are_never_duplicates,
    replicas_keep_and_list_the_same_duplicates,
    an_existing_duplicate_blocks_only_new_ones,
    a_violation_counts_more_records_than_it_lists,
);

fn write_value(store: &Store, key: &str, value: Value) -> applyonce::Result<()> {
    store.write(|tx| tx.put("t", key, fields! { "v": value })).map(drop)
}

fn list_violations(store: &Store) -> Vec<Violation> {
    store.view().violations(BY_V).unwrap().map(Result::unwrap).collect()
}

fn a_local_duplicate_is_refused_without_its_payload(engine: Engine) {
    let mut node = open_with_index(engine, define_index().unique());
    let long = |suffix| Value::from("secret".repeat(1000) + suffix);
    write_value(&node, "text", "secret".into()).unwrap();
    write_value(&node, "number", 1.into()).unwrap();
    write_value(&node, "long", long("a")).unwrap();
    write_value(&node, "longer", long("b")).unwrap();
    node.crash();
    for duplicate in ["secret".into(), parse_json("1.0"), long("a")] {
        let refused = assert_no_change(&node, || write_value(&node, "secret-key", duplicate));
        let error =
            assert_fails!(refused, Error::UniqueViolation { index, .. } if &**index == BY_V);
        assert!(!error.is_retryable() && !format!("{error} {error:?}").contains("secret"));
    }
    assert_fails!(node.write(|tx| tx.add("t", "new", "v", 1)), Error::UniqueViolation { .. });
    assert_consistent(&node);
}

fn only_the_end_of_a_transaction_counts(engine: Engine) {
    let node = open_with_index(engine, define_index().unique());
    let write_values = |values: &[(&str, i64)]| {
        node.write(|tx| {
            values.iter().try_for_each(|(key, value)| tx.put("t", key, fields! { "v": *value }))
        })
    };
    write_values(&[("a", 1), ("b", 2)]).unwrap();
    write_values(&[("a", 2), ("b", 1)]).unwrap();
    write_values(&[("c", 1), ("c", 3), ("a", 2)]).unwrap();
    assert_fails!(write_values(&[("d", 4), ("e", 4)]), Error::UniqueViolation { .. });
    node.write(|tx| tx.put("t", "d", fields! { "v": 3 }).and(tx.delete("t", "c"))).unwrap();
    node.write(|tx| tx.truncate("t").and(tx.put("t", "e", fields! { "v": 1 }))).unwrap();
    assert_consistent(&node);
}

fn nulls_are_never_duplicates(engine: Engine) {
    let node = open_with_index(engine, Index::new(BY_V, "t", ["v", "w"]).unique());
    let null = fields! { "v": 1, "w": parse_json("null") };
    for (key, fields) in [("a", &null), ("b", &null), ("c", &fields! { "v": 1 })] {
        node.write(|tx| tx.put("t", key, fields)).unwrap();
    }
    assert_eq!(list_violations(&node), []);
    node.write(|tx| tx.add("t", "a", "w", 1)).unwrap();
    assert_fails!(node.write(|tx| tx.add("t", "b", "w", 1)), Error::UniqueViolation { .. });
}

fn replicas_keep_and_list_the_same_duplicates(engine: Engine) {
    let mut stream = [
        put("a", 1, "x", 7),
        Transaction::new("b", 1).put("t", "y", fields! { "v": parse_json("7.0") }),
        put("a", 2, "alone", 8),
        put("a", 3, "p", 9),
        put("b", 2, "q", 9),
        put("c", 1, "r", 9),
        put("c", 2, "gone", 8),
        delete("a", 4, "gone"),
    ];
    let first = open_with_index(engine, define_index().unique());
    apply_new(&first, &stream);
    stream.reverse();
    let second = engine.open();
    apply_new(&second, &stream);
    second.create_index(define_index().unique()).unwrap();

    let violations = list_violations(&first);
    assert_eq!(violations, list_violations(&second));
    let summaries: Vec<_> = violations
        .iter()
        .map(|found| (found.values.clone(), found.keys.concat(), found.record_count))
        .collect();
    assert_eq!(summaries, [(vec![7.into()], b"xy".into(), 2), (vec![9.into()], b"pqr".into(), 3)]);

    let mut page = first.view().violations(BY_V).unwrap();
    page.next();
    let resumed = second.view().violations(BY_V).unwrap().after(&page.get_position().unwrap());
    assert_eq!(Vec::from_iter(resumed.unwrap().map(Result::unwrap)), violations[1..]);
}

fn an_existing_duplicate_blocks_only_new_ones(engine: Engine) {
    let node = open_with_index(engine, define_index().unique());
    apply_new(&node, &[put("a", 1, "x", 1), put("b", 1, "y", 1)]);
    node.write(|tx| tx.put("t", "x", fields! { "v": 1, "other": 1 })).unwrap();
    assert_fails!(write_value(&node, "z", 1.into()), Error::UniqueViolation { .. });
    assert_eq!(list_violations(&node).len(), 1);
    write_value(&node, "y", 2.into()).unwrap();
    assert_eq!(list_violations(&node), []);
}

fn a_violation_counts_more_records_than_it_lists(engine: Engine) {
    let node = open_with_index(engine, define_index().unique());
    apply_new(&node, &Vec::from_iter((1..=1200).map(|key| put("a", key, key.to_string(), 1))));
    let [violation] = &list_violations(&node)[..] else { panic!("expected one violation") };
    assert_eq!((violation.keys.len(), violation.record_count), (Violation::MAX_KEYS, 1200));
}
