//! Each limit accepts its boundary value. One above it is an error that names the limit.

use applyonce::{
    Error, Fields, HookRows, Invalid, Limits, Op, Patch, Store, Transaction, Value, Version,
    Versions, Write, fields,
};
use applyonce_tests::{
    Engine, apply_duplicates, apply_new, assert_fails, assert_no_change, get_integer,
    on_each_engine, read_transactions,
};

use crate::{add, put};

on_each_engine!(
    names_may_have_255_bytes_and_keys_1024,
    the_longest_names_fit_together,
    origins_tables_and_keys_are_never_empty,
    a_value_may_have_64_mib,
    the_transaction_limit_counts_encoded_bytes,
    log_keys_and_versions_are_below_two_to_the_63,
    log_keys_start_at_one_and_lie_above_prev,
    json_may_nest_100_deep,
    a_version_may_be_24_hours_ahead_of_the_clock,
    malformed_transactions_are_refused_by_name,
    an_invalid_transaction_does_not_fail_the_rest_of_its_batch,
    local_writes_and_reads_have_the_same_limits,
);

#[track_caller]
fn assert_invalid(store: &Store, transaction: impl AsRef<[u8]>, message: &str) {
    let error =
        assert_fails!(assert_no_change(store, || store.apply(transaction)), Error::Invalid(_));
    assert!(error.to_string().contains(message), "{error}");
    assert!(!error.is_retryable());
}

/// A transaction whose first write is valid, so that a partial commit is detected.
fn start_transaction(log_key: u64) -> Transaction {
    add("a", log_key, "counter", 1)
}

fn names_may_have_255_bytes_and_keys_1024(engine: Engine) {
    type Build = fn(&str) -> Transaction;
    let cases: [(&str, usize, Build); 8] = [
        ("origin", 255, |name| put(name, 1, "k", 1)),
        ("table name", 255, |name| start_transaction(1).delete(name, "k")),
        ("key", 1024, |key| start_transaction(2).delete("t", key)),
        ("field name", 255, |name| start_transaction(3).put("t", "k", fields! { name: 1 })),
        ("field name", 255, |name| start_transaction(4).invalidate("t", "k", fields! { name: 1 })),
        ("field name", 255, |name| start_transaction(5).publish("t", "k", fields! { name: 1 })),
        ("field name", 255, |name| start_transaction(6).patch("t", "k", Patch::new().unset(name))),
        ("node name", 255, |name| start_transaction(7).relocate("t", "k", &[name])),
    ];
    let node = engine.open();
    for (what, limit, build) in cases {
        let message = format!("the {what} is {} bytes long; the limit is {limit} bytes", limit + 1);
        // Two-byte characters show that it is bytes that count.
        assert_invalid(&node, build(&format!("é{}", "x".repeat(limit - 1))), &message);
        apply_new(&node, &[build(&"x".repeat(limit))]);
    }
}

fn the_longest_names_fit_together(engine: Engine) {
    let name = &"n".repeat(255);
    let key = &"k".repeat(1024);
    let mut node = engine.open_with(|builder| {
        let name = &"n".repeat(255);
        builder.node(name).hook(name, 1, |_, rows| {
            assert!(rows.put([0; HookRows::KEY_BYTES + 1], "").is_err());
            Ok(rows.put([0; HookRows::KEY_BYTES], "row")?)
        })
    });
    let add = |log_key| Transaction::new(name, log_key).add(name, key, name, 1);
    apply_new(&node, &[add(1), add(3)]);
    node.reopen();
    apply_new(&node, &[Transaction::new(name, 2).forget(name, key, "request-1", "consent")]);
    node.write(|tx| tx.add(name, key, name, 10)).unwrap();
    node.reopen();
    assert_eq!(get_integer(node.get(name, key), name), Some(11));
    assert_eq!(node.view().hook_row(name, [0; HookRows::KEY_BYTES]).unwrap().unwrap(), b"row");
}

fn origins_tables_and_keys_are_never_empty(engine: Engine) {
    let node = engine.open();
    assert_invalid(&node, put("", 1, "k", 1), "the origin is empty");
    assert_invalid(&node, start_transaction(1).delete("", "k"), "write 2: the table name is empty");
    assert_invalid(&node, start_transaction(1).delete("t", ""), "write 2: the key is empty");
    assert_invalid(&node, start_transaction(1).relocate("t", "k", &[""]), "the node name is empty");
}

fn a_value_may_have_64_mib(engine: Engine) {
    let mut node = engine.open();
    let bytes = vec![7; (64 << 20) + 1];
    let message = "the value is 67108865 bytes long; the limit is 67108864 bytes";
    assert_invalid(&node, start_transaction(1).put("t", "k", Fields::opaque(&bytes)), message);
    apply_new(&node, &[start_transaction(1).put("t", "k", Fields::opaque(&bytes[1..]))]);
    node.reopen();
    assert!(node.get("t", "k").unwrap().fields().unwrap().as_opaque() == Some(&bytes[1..]));
}

fn the_transaction_limit_counts_encoded_bytes(engine: Engine) {
    let sized =
        |log_key, bytes| start_transaction(log_key).put("t", "k", Fields::opaque(&vec![0; bytes]));
    let transaction_bytes = sized(1, 500).as_bytes().len();
    let limits = Limits { transaction_bytes, ..Limits::default() };
    let mut node = engine.open_with(move |builder| builder.limits(limits));
    assert_invalid(&node, sized(1, 501), &format!("the limit is {transaction_bytes} bytes"));
    apply_new(&node, &[sized(1, 500)]);

    node.reopen_with(|builder| builder);
    let message = "the transaction is 268435457 bytes long; the limit is 268435456 bytes";
    let zeros = vec![0; (256 << 20) + 1];
    assert_invalid(&node, &zeros, message);
    assert_invalid(&node, &zeros[1..], "wire format 0");
}

fn log_keys_and_versions_are_below_two_to_the_63(engine: Engine) {
    type Build = fn(u64) -> Transaction;
    fn build_with_op(log_key: u64, op: Op, version: u64) -> Transaction {
        start_transaction(log_key).write(Write::new("t", b"k", op).at(version))
    }
    let cases: [(&str, Build); 4] = [
        ("log key", |number| start_transaction(number).prev(9)),
        ("version", |number| start_transaction(1).version(number)),
        ("version", |number| build_with_op(2, Op::Delete, number)),
        ("forgotten_at version", |number| {
            build_with_op(3, Op::Erased { forgotten_at: number.into() }, 1)
        }),
    ];
    let mut node = engine.open_with(|builder| builder.versions(Versions::Sequence));
    for (what, build) in cases {
        assert_invalid(&node, build(1 << 63), &format!("the {what} is past the limit"));
        apply_new(&node, &[build((1 << 63) - 1)]);
    }
    node.reopen();
    apply_duplicates(&node, &cases.map(|(_, build)| build((1 << 63) - 1)));
    let local = assert_no_change(&node, || node.write(|tx| tx.delete("t", "counter")));
    assert_fails!(local, Error::Invalid(Invalid::TooHigh("version")));
}

fn log_keys_start_at_one_and_lie_above_prev(engine: Engine) {
    let node = engine.open();
    assert_invalid(&node, start_transaction(0), "the log key is 0");
    assert_invalid(
        &node,
        start_transaction(5).prev(5),
        "prev is 5; it must be below the log key, 5",
    );
    apply_new(&node, &[start_transaction(1).prev(0), start_transaction(5).prev(4)]);
}

fn json_may_nest_100_deep(engine: Engine) {
    let nested = |depth: usize| {
        let text = format!("{}{{}}{}", "[".repeat(depth - 1), "]".repeat(depth - 1));
        start_transaction(1).put("t", "k", fields! { "v": Value::Json(text.into()) })
    };
    let node = engine.open();
    assert_invalid(&node, nested(101), "the limit of 100 levels");
    assert_invalid(&node, nested(100_000), "the limit of 100 levels");
    apply_new(&node, &[nested(100)]);
}

fn a_version_may_be_24_hours_ahead_of_the_clock(engine: Engine) {
    const NOW: u64 = 1_700_000_000_000_000;
    const LAST: u64 = NOW + 24 * 3600 * 1_000_000;
    let mut node = engine.open_with(|builder| builder.clock(|| NOW));
    let ahead = start_transaction(1).write(Write::new("t", b"k", Op::Delete).at(LAST + 1));
    let refused = assert_no_change(&node, || node.apply(&ahead));
    let error = assert_fails!(refused, Error::VersionAhead { now: Version(NOW), .. });
    assert!(error.is_retryable());

    let warnings = |log_key, version| {
        apply_new(&node, &[start_transaction(log_key).version(version)]);
        node.status().unwrap().counts.ahead_of_clock
    };
    assert_eq!(warnings(2, NOW + 30_000_000), 0);
    assert_eq!(warnings(3, NOW + 30_000_001), 1);
    assert_eq!(warnings(4, LAST), 2);

    node.reopen_with(|builder| builder.clock(|| NOW + 1));
    apply_new(&node, &[ahead]);
}

fn malformed_transactions_are_refused_by_name(engine: Engine) {
    let node = engine.open();
    let json =
        |text: &str| start_transaction(1).put("t", "k", fields! { "v": Value::Json(text.into()) });
    assert_invalid(&node, json("{"), "not valid JSON");
    assert_invalid(&node, json("[1, 2]"), "canonical");
    assert_invalid(&node, json("1"), "canonical");
    assert_invalid(
        &node,
        start_transaction(1).put("t", "k", fields! { "v": 1, "v": 2 }),
        "\"v\" is repeated",
    );
    let patch = Patch::new().set("v", 1).add("v", 1);
    assert_invalid(&node, start_transaction(1).patch("t", "k", patch), "\"v\" is repeated");

    let whole = start_transaction(1);
    for length in 0..whole.as_bytes().len() {
        assert_invalid(&node, &whole.as_bytes()[..length], "not a whole encoded transaction");
    }
    assert_invalid(&node, [whole.as_bytes(), &[0]].concat(), "not a whole encoded transaction");
}

fn an_invalid_transaction_does_not_fail_the_rest_of_its_batch(engine: Engine) {
    let mut node = engine.open();
    let results = node.apply_batch(&[
        start_transaction(1),
        start_transaction(2).delete("t", ""),
        start_transaction(3),
    ]);
    assert_eq!(Vec::from_iter(results.iter().map(Result::is_ok)), [true, false, true]);

    let (pending, has_failed) = node.submit_until_error(&[
        start_transaction(4),
        start_transaction(0),
        start_transaction(5),
    ]);
    assert!(has_failed);
    assert_eq!(Vec::from_iter(pending.wait().iter().map(Result::is_ok)), [true, false]);
    node.crash();
    assert_eq!(
        read_transactions(&node),
        [start_transaction(1), start_transaction(3), start_transaction(4)]
    );
}

fn local_writes_and_reads_have_the_same_limits(engine: Engine) {
    let limits = Limits { value_bytes: 10, transaction_bytes: 1000 };
    let node = engine.open_with(move |builder| builder.limits(limits));
    assert_no_change(&node, || {
        let long_value = node.write(|tx| tx.put("t", "k", Fields::opaque(&[0; 11])));
        assert_fails!(long_value, Error::Invalid(Invalid::TooLong { what: "value", .. }));
        let endless =
            node.write(|tx| (0u64..).try_for_each(|key| tx.delete("t", key.to_be_bytes())));
        assert_fails!(endless, Error::Invalid(Invalid::TooLong { what: "transaction", .. }));
    });
    assert_fails!(node.get("t", [0; 1025]), Error::Invalid(Invalid::TooLong { what: "key", .. }));
    assert_fails!(node.get("", "k"), Error::Invalid(Invalid::Empty(_)));
}
