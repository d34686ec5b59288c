//! Indexes with an entry for each element of an array.

use applyonce::index::Index;
use applyonce::{Error, Store, fields};
use applyonce_tests::{Engine, assert_fails, on_each_engine};

use crate::{BY_V, count_rows, define_index, list_keys, open_with_index, parse_json};

on_each_engine!(
    each_distinct_element_has_an_entry,
    long_elements_are_in_order,
    a_multi_entry_index_has_one_field_and_is_not_unique,
);

fn put_json(store: &Store, key: &str, text: &str) {
    store.write(|tx| tx.put("t", key, fields! { "v": parse_json(text) })).unwrap();
}

fn each_distinct_element_has_an_entry(engine: Engine) {
    let mut node = engine.open();
    put_json(&node, "a", r#"[3, 1, 1.0, "x", {"$base64":"AA=="}, {"$base64":"?"}, [1]]"#);
    put_json(&node, "empty", "[]");
    node.create_index(define_index().multi_entry()).unwrap();
    put_json(&node, "b", "[2, 3]");
    put_json(&node, "scalar", "2");
    let scan = |store: &Store| store.view().index(BY_V).unwrap();
    assert_eq!(list_keys(scan(&node).range(0..)), ["a", "b", "scalar", "a", "b"]);
    assert_eq!(list_keys(scan(&node).equal(vec![0_u8])), ["a"]);
    assert_eq!(list_keys(scan(&node).equal(parse_json("[1]"))), ["a"]);
    assert_eq!(scan(&node).count(), 9);

    let row_count = count_rows(&node);
    let edit = |tx: &mut applyonce::Draft| {
        tx.put("t", "a", fields! { "v": parse_json("[3, 4]") })?;
        Ok(list_keys(tx.index(BY_V)?.reverse()))
    };
    assert_eq!(node.write(edit).unwrap().value, ["a", "b", "a", "scalar", "b"]);
    node.crash();
    assert_eq!(list_keys(scan(&node)), ["b", "scalar", "a", "b", "a"]);
    assert_eq!(count_rows(&node), row_count - 4);
    node.write(|tx| tx.forget("t", "a", "request-1", "consent")).unwrap();
    assert_eq!(list_keys(scan(&node)), ["b", "scalar", "b"]);
    assert_eq!(node.verify().unwrap().problems, []);
}

fn long_elements_are_in_order(engine: Engine) {
    let node = open_with_index(engine, define_index().multi_entry());
    let long = "x".repeat(1000);
    put_json(&node, "a", &format!(r#"["{long}4", "{long}1"]"#));
    put_json(&node, "b", &format!(r#"["{long}2", "{long}3"]"#));
    let scan = || node.view().index(BY_V).unwrap();
    assert_eq!(list_keys(scan()), ["a", "b", "b", "a"]);
    assert_eq!(list_keys(scan().equal(long + "3")), ["b"]);
}

fn a_multi_entry_index_has_one_field_and_is_not_unique(engine: Engine) {
    let node = engine.open();
    for index in [define_index().unique(), Index::new(BY_V, "t", ["v", "w"])] {
        assert_fails!(node.create_index(index.multi_entry()), Error::InvalidIndex { .. });
    }
}
