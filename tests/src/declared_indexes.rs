//! Declared indexes on the tables of a random [`stream`](crate::stream), and a check of a store's
//! indexes that sorts its records without the library's encoding.

use std::cmp::Ordering;

use applyonce::index::Index;
use applyonce::{Builder, Number, Record, Store, Value, View};

/// Adds indexes on one and on several fields, of both tables of the streams with `label`.
pub fn install(builder: Builder, label: &str) -> Builder {
    let second_table = format!("{label}\0");
    builder
        .index(Index::new(&format!("{label}/n"), label, ["n"]).unique())
        .index(Index::new(&format!("{label}/all"), label, ["nn", "", "n"]))
        .index(Index::new(&format!("{label}/second"), &second_table, ["", "nn"]).unique())
}

/// Asserts that the store has an index, and that each has exactly the records of its table, in
/// order, and lists exactly their duplicates. `Store::verify` finds entries that scans skip.
/// No index may be multi-entry.
#[track_caller]
pub fn assert_matches_records(store: &Store) {
    let view = store.view();
    let statuses = view.indexes().unwrap();
    assert!(!statuses.is_empty(), "the store has no index");
    for status in statuses {
        let index = &status.index;
        let expected = sort_records(&view, index);
        let mut expected_keys = list_keys(expected.iter().cloned().map(Ok));
        assert_eq!(list_keys(view.index(&index.name).unwrap()), expected_keys, "{index:?}");
        expected_keys.reverse();
        assert_eq!(list_keys(view.index(&index.name).unwrap().reverse()), expected_keys);
        if index.is_unique {
            assert_violations_match(&view, index, &expected);
        }
    }
}

/// The keys of `records`.
pub fn list_keys(records: impl Iterator<Item = applyonce::Result<Record>>) -> Vec<Vec<u8>> {
    records.map(|record| record.unwrap().key().to_vec()).collect()
}

#[track_caller]
fn assert_violations_match(view: &View, index: &Index, sorted: &[Record]) {
    let is_null_free = |record: &Record| {
        index.fields.iter().all(|field| record.field(field).is_some_and(|value| !value.is_null()))
    };
    let mut expected: Vec<_> = sorted
        .chunk_by(|left, right| compare_records(index, left, right).is_eq())
        .filter(|group| group.len() > 1 && is_null_free(&group[0]))
        .map(|group| list_keys(group.iter().cloned().map(Ok)))
        .collect();
    let violations = view.violations(&index.name).unwrap();
    let mut listed: Vec<_> = violations.map(|violation| violation.unwrap().keys).collect();
    expected.sort();
    listed.sort();
    assert_eq!(listed, expected, "{index:?}");
}

fn sort_records(view: &View, index: &Index) -> Vec<Record> {
    let mut records: Vec<_> = view.scan(&index.table).map(Result::unwrap).collect();
    records.retain(|record| index.fields.iter().any(|field| record.field(field).is_some()));
    // The sort is stable, so equal values stay in key order.
    records.sort_by(|left, right| compare_records(index, left, right));
    records
}

fn compare_records(index: &Index, left: &Record, right: &Record) -> Ordering {
    let compare_field = |field: &String| {
        let null = || Value::Json("null".into());
        compare_values(
            &left.field(field).unwrap_or_else(null),
            &right.field(field).unwrap_or_else(null),
        )
    };
    index.fields.iter().map(compare_field).fold(Ordering::Equal, Ordering::then)
}

/// The order that the manual gives.
pub fn compare_values(left: &Value, right: &Value) -> Ordering {
    if let (Some(left), Some(right)) = (Number::from_value(left), Number::from_value(right)) {
        return match &*(&left - &right).to_string() {
            "0" => Ordering::Equal,
            difference if difference.starts_with('-') => Ordering::Less,
            _ => Ordering::Greater,
        };
    }
    get_type_and_bytes(left).cmp(&get_type_and_bytes(right))
}

fn get_type_and_bytes(value: &Value) -> (u8, Vec<u8>) {
    if let Some(text) = value.as_str() {
        return (3, text.as_bytes().into());
    }
    match value {
        Value::Bytes(bytes) => (4, bytes.to_vec()),
        Value::Json(text) if text == "null" => (0, Vec::new()),
        Value::Json(text) if text == "false" || text == "true" => (1, text.as_bytes().into()),
        Value::Json(text) if text.starts_with(['[', '{']) => (5, text.as_bytes().into()),
        _ => (2, Vec::new()),
    }
}
