//! `max`, `min` and `merge`: their values, their refusals, and what a late one costs.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use applyonce::{
    Error, MergeFunction, Patch, TableOptions, Transaction, Value, Version, WriteOutcome, fields,
};
use applyonce_tests::{
    Engine, TestStore, apply_new, assert_fails, assert_no_change, on_each_engine,
};

on_each_engine!(
    max_and_min_keep_the_spelling_and_the_field_on_a_tie,
    a_refused_operand_leaves_the_field_and_fails_a_local_write,
    a_merge_needs_a_function,
    a_late_operand_resumes_near_its_stamp,
    a_commutative_function_is_called_once_per_operand,
    collection_keeps_the_value_and_removes_the_operands,
    json_lines_round_trip,
);

fn patch_at(version: u64, patch: Patch) -> Transaction {
    Transaction::new("a", version).patch("t", "k", patch)
}

fn get_field(store: &TestStore) -> Option<Value<'static>> {
    store.get("t", "k").unwrap().field("f").map(Value::into_owned)
}

fn parse(text: &str) -> Value<'_> {
    Value::json(text).unwrap()
}

/// A store whose function computes `value * factor + operand`, and the count of its calls.
fn open_with_function(engine: Engine, factor: i64) -> (TestStore, Arc<AtomicUsize>) {
    let call_count = Arc::new(AtomicUsize::new(0));
    let calls = Arc::clone(&call_count);
    let function = MergeFunction::new("polynomial", move |_, value, operand| {
        calls.fetch_add(1, Ordering::Relaxed);
        let operand = operand.as_int().ok_or("the operand is not an integer")?;
        assert!(operand >= 0, "a negative operand");
        let value = value.and_then(Value::as_int).unwrap_or(0);
        Ok(value.wrapping_mul(factor).wrapping_add(operand).into())
    });
    let function = if factor == 1 { function.commutative() } else { function };
    let options = TableOptions::new().merge(function);
    (engine.open_with(move |builder| builder.table("t", options.clone())), call_count)
}

fn max_and_min_keep_the_spelling_and_the_field_on_a_tie(engine: Engine) {
    let store = engine.open();
    for (version, patch, expected) in [
        (20, Patch::new().max("f", parse("2.50")), "2.50"),
        (30, Patch::new().max("f", parse("2.5")), "2.50"),
        (10, Patch::new().max("f", parse("25e-1")), "25e-1"),
        (40, Patch::new().add("f", 1), "3.5"),
        (35, Patch::new().min("f", -7), "-6"),
        (50, Patch::new().max("f", parse("9223372036854775808")), "9223372036854775808"),
    ] {
        apply_new(&store, &[patch_at(version, patch)]);
        assert_eq!(get_field(&store), Some(parse(expected)), "after version {version}");
    }
    let text = patch_at(60, Patch::new().set("f", "text"));
    apply_new(&store, &[text]);
    let outcome = store.apply(patch_at(70, Patch::new().min("f", 1))).unwrap();
    assert_eq!(outcome.writes(), [WriteOutcome::NotANumber]);
    assert_fails!(
        store.write(|tx| tx.patch("t", "k", Patch::new().max("f", 1))),
        Error::NotANumber { .. }
    );
    assert_fails!(store.apply(patch_at(80, Patch::new().max("f", "text"))), Error::Invalid(_));
}

fn a_refused_operand_leaves_the_field_and_fails_a_local_write(engine: Engine) {
    let (store, _) = open_with_function(engine, 10);
    apply_new(&store, &[patch_at(1, Patch::new().merge("f", 4))]);
    // The second makes the function panic.
    for (version, operand) in [(2, parse("true")), (3, parse("-1"))] {
        let patch = Patch::new().merge("f", operand).set("other", version as i64);
        let outcome = store.apply(patch_at(version, patch.clone())).unwrap();
        assert_eq!(outcome.writes(), [WriteOutcome::MergeRefused]);
        let expected = fields! { "f": 4, "other": version as i64 };
        assert_eq!(store.get("t", "k").unwrap().fields(), Some(expected.as_ref()));
        let result = assert_no_change(&store, || store.write(|tx| tx.patch("t", "k", &patch)));
        assert_fails!(result, Error::MergeRefused { field, .. } if &**field == "f");
    }
}

fn a_merge_needs_a_function(engine: Engine) {
    let store = engine.open();
    let result = assert_no_change(&store, || store.apply(patch_at(1, Patch::new().merge("f", 4))));
    assert_fails!(result, Error::NoMergeFunction(table) if &**table == "t");
}

fn a_late_operand_resumes_near_its_stamp(engine: Engine) {
    let (store, call_count) = open_with_function(engine, 3);
    let merge_at = |version: u64| patch_at(version, Patch::new().merge("f", version as i64));
    let late_version = 1990;
    apply_new(&store, &Vec::from_iter((1..=2000).filter(|v| *v != late_version).map(merge_at)));
    assert_eq!(call_count.swap(0, Ordering::Relaxed), 1999);
    apply_new(&store, &[merge_at(late_version)]);
    assert!(call_count.load(Ordering::Relaxed) < 100);
    let expected =
        (1..=2000).fold(0_i64, |value, operand| value.wrapping_mul(3).wrapping_add(operand));
    assert_eq!(get_field(&store), Some(expected.into()));
}

fn a_commutative_function_is_called_once_per_operand(engine: Engine) {
    let (store, call_count) = open_with_function(engine, 1);
    let merge_at = |version: u64| patch_at(version, Patch::new().merge("f", version as i64));
    apply_new(&store, &Vec::from_iter((1..=1000).rev().map(merge_at)));
    assert_eq!(call_count.load(Ordering::Relaxed), 1000);
    assert_eq!(get_field(&store), Some(500_500.into()));
}

fn collection_keeps_the_value_and_removes_the_operands(engine: Engine) {
    let (mut store, _) = open_with_function(engine, 3);
    let merge_at = |version: u64| patch_at(version, Patch::new().merge("f", 1));
    apply_new(&store, &Vec::from_iter((1..=3000).chain([3002]).map(merge_at)));
    let row_count = store.verify().unwrap().rows;
    store.advance_horizon(Version(3000)).unwrap();
    store.maintain().unwrap();
    store.crash();
    apply_new(&store, &[merge_at(3001)]);
    let expected = (1..=3002).fold(0_i64, |value, _| value.wrapping_mul(3).wrapping_add(1));
    assert_eq!(get_field(&store), Some(expected.into()));
    let report = store.verify().unwrap();
    assert_eq!(report.problems, []);
    assert!(row_count > 3000 && report.rows < 20, "{row_count} rows, and then {}", report.rows);
}

fn json_lines_round_trip(engine: Engine) {
    let line = concat!(
        r#"{"origin":"a","log_key":7,"writes":["#,
        r#"{"op":"put","table":"t","key":"k","fields":{"n":1},"expires_at":1800000000000000},"#,
        r#"{"op":"patch","table":"t","key":"k","max":{"high":9.0},"min":{"low":1},"#,
        r#""merge":{"f":2},"expires_at":0}]}"#
    );
    let transaction = Transaction::from_json(line).unwrap();
    let mut printed = Vec::new();
    transaction.write_json(&mut printed);
    assert_eq!(String::from_utf8(printed).unwrap(), line);

    let (store, _) = open_with_function(engine, 3);
    apply_new(&store, &[transaction]);
    let record = store.get("t", "k").unwrap();
    let expected = fields! { "f": 2, "high": parse("9.0"), "low": 1, "n": 1 };
    assert_eq!((record.fields(), record.expires_at()), (Some(expected.as_ref()), None));
}
