//! `add` is exact decimal arithmetic, and a repeated request counts once.

use std::time::Duration;

use applyonce::{
    Error, InstallMode, Invalid, JsonError, Patch, Store, Transaction, Value, Version,
    WriteOutcome, fields,
};
use applyonce_tests::{
    Engine, TestStore, apply_new, assert_fails, assert_no_change, on_each_engine, read_transactions,
};

on_each_engine!(
    sums_are_exact_in_either_order,
    a_field_that_is_not_a_number_stays_and_the_outcome_says_so,
    a_local_add_to_a_field_that_is_not_a_number_is_refused,
    an_add_after_a_truncate_ignores_the_truncated_value,
    a_sum_past_the_digit_limit_does_not_depend_on_collection,
    a_request_that_two_replicas_commit_counts_once,
    a_request_counts_once_after_collection_and_a_snapshot,
    a_key_that_is_reused_after_its_lifetime_counts_again,
);

const NOW: u64 = 1_700_000_000_000_000;
const LIFETIME: Duration = Duration::from_secs(60);

fn put_json(log_key: u64, key: &str, json: &str) -> Transaction {
    Transaction::new("a", log_key).put("t", key, fields! { "v": Value::json(json).unwrap() })
}

fn add_json(log_key: u64, key: &str, amount: &str) -> Transaction {
    let patch = Patch::new().add_number("v", amount.parse().unwrap());
    Transaction::new("a", log_key).patch("t", key, patch)
}

fn get_json(store: &Store, key: &str) -> String {
    let mut json = Vec::new();
    store.get("t", key).unwrap().field("v").unwrap().write_json(&mut json);
    String::from_utf8(json).unwrap()
}

fn sums_are_exact_in_either_order(engine: Engine) {
    let huge_sum = format!("1{}1", "0".repeat(307));
    let cases = [
        ("250.0", "5", "255"),
        ("0.1", "0.2", "0.3"),
        ("9223372036854775807", "1", "9223372036854775808"),
        ("-9223372036854775808", "-1", "-9223372036854775809"),
        ("9223372036854775808", "-1", "9223372036854775807"),
        ("1.5e2", "-150", "0"),
        ("1E-3", "2.50e1", "25.001"),
        ("-0", "0", "0"),
        ("0.5", "-0.75", "-0.25"),
        ("null", "2.50", "2.5"),
        ("1e308", "1", &huge_sum),
    ];
    let mut node = engine.open();
    for (log_key, (value, amount, _)) in (1..).step_by(4).zip(cases) {
        let [early, late] = ["in order", "reversed"].map(|order| format!("{value} {order}"));
        apply_new(
            &node,
            &[put_json(log_key, &early, value), add_json(log_key + 1, &early, amount)],
        );
        apply_new(
            &node,
            &[add_json(log_key + 3, &late, amount), put_json(log_key + 2, &late, value)],
        );
    }
    node.crash();
    for (value, amount, expected) in cases {
        for order in ["in order", "reversed"] {
            assert_eq!(
                get_json(&node, &format!("{value} {order}")),
                expected,
                "{value} + {amount}"
            );
        }
    }
    assert_eq!(node.get("t", "250.0 in order").unwrap().field("v"), Some(Value::Int(255)));
    assert!(node.verify().unwrap().is_consistent());
}

fn a_field_that_is_not_a_number_stays_and_the_outcome_says_so(engine: Engine) {
    let node = engine.open();
    let values =
        ["\"7\"", "true", "[1]", r#"{"$base64":"AA=="}"#, "1e400", "1e-401", "1e99999999999"];
    for (log_key, value) in (1..).step_by(3).zip(values) {
        apply_new(&node, &[put_json(log_key, value, value)]);
        let patch = Patch::new().add("v", 5).set("other", 1);
        let outcome = node.apply(Transaction::new("a", log_key + 2).patch("t", value, patch));
        assert_eq!(outcome.unwrap().writes(), [WriteOutcome::NotANumber]);
        assert_eq!(get_json(&node, value), value);
        assert_eq!(node.get("t", value).unwrap().field("other"), Some(1.into()));

        // The add takes effect after all if a late put gives it a number to add to.
        apply_new(&node, &[put_json(log_key + 1, value, "0.5")]);
        assert_eq!(get_json(&node, value), "5.5");
    }
}

fn a_local_add_to_a_field_that_is_not_a_number_is_refused(engine: Engine) {
    let node = engine.open();
    node.write(|tx| tx.put("t", "k", fields! { "v": "a payload" })).unwrap();
    let refused = assert_no_change(&node, || node.write(|tx| tx.add("t", "k", "v", 1)));
    let error = assert_fails!(refused, Error::NotANumber { field, .. } if &**field == "v");
    assert!(!error.is_retryable() && !error.to_string().contains("payload"));
}

#[test]
fn an_operand_has_at_most_38_digits_on_either_side_of_the_point() {
    let parse = |amount: &str| Patch::from_json(&format!(r#"{{"add":{{"v":{amount}}}}}"#));
    let digits = "9".repeat(38);
    let longest = format!("-{digits}.{digits}");
    let mut printed = Vec::new();
    parse(&longest).unwrap().write_json(&mut printed);
    assert_eq!(printed, format!(r#"{{"add":{{"v":{longest}}}}}"#).as_bytes());
    for amount in ["1e38", "1e-39", "1e9223372036854775807", "\"1\"", "null"] {
        assert_eq!(parse(amount), Err(JsonError::Invalid(Invalid::Operand)), "{amount}");
    }
}

fn a_sum_past_the_digit_limit_does_not_depend_on_collection(engine: Engine) {
    let limit = "9".repeat(400);
    for collects in [false, true] {
        let node = engine.open();
        apply_new(&node, &[put_json(1, "k", &limit), add_json(2, "k", "1")]);
        if collects {
            node.advance_horizon(Version(2)).unwrap();
            node.maintain().unwrap();
        }
        apply_new(&node, &[add_json(3, "k", "-1")]);
        // With 401 digits it is no longer a number.
        assert_eq!(get_json(&node, "k"), format!("1{}", "0".repeat(400)));
    }
}

fn open_at(engine: Engine, name: &'static str, micros: u64) -> TestStore {
    engine.open_with(move |builder| builder.node(name).clock(move || micros).manual_maintenance())
}

/// Commits a request that adds 1 and then 10, and returns its transaction as a relay prints it.
fn commit_request(store: &Store, key: &str) -> Transaction {
    let committed = store.write(|tx| {
        tx.deduplicate(key.as_bytes(), LIFETIME);
        tx.add("t", "k", "v", 1)?;
        tx.add("t", "k", "v", 10)
    });
    committed.unwrap();
    let mut json = Vec::new();
    read_transactions(store).pop().unwrap().write_json(&mut json);
    Transaction::from_json(str::from_utf8(&json).unwrap()).unwrap()
}

fn a_request_that_two_replicas_commit_counts_once(engine: Engine) {
    let first = open_at(engine, "a", NOW);
    let second = open_at(engine, "b", NOW + 1000);
    let original = commit_request(&first, "request-1");
    let repeat = commit_request(&second, "request-1");
    let other = commit_request(&second, "request-2");
    apply_new(&first, &[repeat, other]);
    apply_new(&second, &[original]);
    for mut node in [first, second] {
        node.crash();
        assert_eq!(get_json(&node, "k"), "22");
        assert!(node.verify().unwrap().is_consistent());
    }
}

fn a_request_counts_once_after_collection_and_a_snapshot(engine: Engine) {
    let first = open_at(engine, "a", NOW);
    let second = open_at(engine, "b", NOW + 1000);
    commit_request(&first, "request-1");
    first.advance_horizon(Version(NOW)).unwrap();
    first.maintain().unwrap();
    let copy = open_at(engine, "c", NOW);
    let mut snapshot = Vec::new();
    first.snapshot("for c", &mut snapshot).unwrap();
    copy.install(snapshot.as_slice(), InstallMode::Replace).unwrap();

    let repeat = [commit_request(&second, "request-1")];
    for node in [&first, &copy] {
        apply_new(node, &repeat);
        assert_eq!(get_json(node, "k"), "11");

        // Four add rows and two token rows are collected once the tokens expire.
        let row_count = node.verify().unwrap().rows;
        node.advance_horizon(Version(NOW + 2 * LIFETIME.as_micros() as u64)).unwrap();
        node.maintain().unwrap();
        assert_eq!(node.verify().unwrap().rows, row_count - 6);
        assert_eq!(get_json(node, "k"), "11");
    }
}

fn a_key_that_is_reused_after_its_lifetime_counts_again(engine: Engine) {
    let first = open_at(engine, "a", NOW);
    let second = open_at(engine, "b", NOW + LIFETIME.as_micros() as u64);
    let [original, reuse] = [&first, &second].map(|node| commit_request(node, "request-1"));
    apply_new(&first, &[reuse]);
    apply_new(&second, &[original]);
    assert_eq!([get_json(&first, "k"), get_json(&second, "k")], ["22", "22"]);
}

fn an_add_after_a_truncate_ignores_the_truncated_value(engine: Engine) {
    let node = engine.open();
    apply_new(&node, &[put_json(1, "k", r#""text""#)]);
    let outcome = node.apply(Transaction::new("a", 2).truncate("t").add("t", "k", "v", 1));
    assert_eq!(outcome.unwrap().writes(), [WriteOutcome::Applied, WriteOutcome::Applied]);

    apply_new(&node, &[put_json(3, "k", r#""text""#)]);
    let committed = node.write(|tx| {
        tx.truncate("t")?;
        tx.add("t", "k", "v", 5)
    });
    committed.unwrap();
    assert_eq!(get_json(&node, "k"), "5");
}
