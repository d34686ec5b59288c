//! Nothing that a reader gets depends on where a value is stored.

use std::time::Duration;

use applyonce::index::Index;
use applyonce::{
    Builder, Error, Fields, InstallMode, Markers, MergeFunction, Patch, Receipts, Store,
    TableOptions, Transaction, Value, Version, fields,
};
use applyonce_tests::{
    ChangeCopy, Engine, apply_duplicates, apply_new, assert_fails, create_temp_directory,
    get_seeds, on_each_engine, read_records, read_transactions,
};
use fastrand::Rng;

use crate::{
    NO_RETENTION, THRESHOLD_BYTES, configure, generate_bytes, generate_value, list_stored_seeds,
    list_value_files, open, put, read_body,
};

on_each_engine!(
    random_writes_give_what_a_store_with_inline_values_gives,
    a_redelivery_is_a_duplicate_and_other_bytes_are_a_conflict,
    an_install_keeps_the_values_of_both_sides_whichever_has_the_higher_horizon,
    imports_and_fills_store_their_values_in_files,
    putting_the_same_value_again_calls_no_hook,
);

/// Far ahead of the clock, but within the tolerance, so that only writes find records expired.
fn get_base_version() -> u64 {
    let now = std::time::UNIX_EPOCH.elapsed().unwrap();
    (now + Duration::from_secs(3600)).as_micros() as u64
}

/// An ordered merge function whose result is large if an argument is, and which refuses integers.
fn add_table(builder: Builder) -> Builder {
    let function = MergeFunction::new("mix", |_, value, operand| {
        let operand = operand.as_bytes().ok_or("the operand is not bytes")?;
        let value = value.and_then(Value::as_bytes).unwrap_or_default();
        Ok([&value[value.len() / 2..], &operand[operand.len() / 3..]].concat().into())
    });
    let options = TableOptions::new().merge(function).capture_changes();
    builder.table("t", options).index(Index::new("by a", "t", ["a"])).retention(NO_RETENTION)
}

fn generate_any_value(rng: &mut Rng) -> Value<'static> {
    match rng.u8(..6) {
        0 => rng.i64(..10).into(),
        1 => generate_bytes(rng.u64(..), THRESHOLD_BYTES - 1).into(),
        2 => rng.alphabetic().to_string().repeat(THRESHOLD_BYTES).into(),
        _ => generate_bytes(rng.u64(..4), rng.usize(1..4) * THRESHOLD_BYTES).into(),
    }
}

fn generate_transaction(rng: &mut Rng, log_key: u64, base_version: u64) -> Transaction {
    let version = base_version + log_key;
    let mut transaction = Transaction::new("writer", log_key).version(version);
    for _ in 0..rng.usize(1..3) {
        let key = [rng.u8(b'a'..b'd')];
        let field = ["a", "b"][rng.usize(..2)];
        let fields = fields! { "a": generate_any_value(rng), "b": generate_any_value(rng) };
        let value = generate_any_value(rng);
        transaction = match rng.u8(..24) {
            0..3 => transaction.put("t", key, fields),
            3..6 => transaction.put_expiring("t", key, fields, version + rng.u64(1..8)),
            6 => transaction.set_expiry("t", key, version + 20),
            7..11 => transaction.patch("t", key, Patch::new().set(field, value)),
            11..17 => transaction.patch("t", key, Patch::new().merge(field, value)),
            17..19 => transaction.add("t", key, ["a", "n"][rng.usize(..2)], 1),
            19 => transaction.invalidate("t", key, fields),
            20 => transaction.publish("t", key, fields),
            21 => transaction.delete("t", key),
            22 => transaction.forget("t", key, "request", "basis"),
            _ => transaction.patch("t", key, Patch::new().unset(field)),
        };
    }
    transaction
}

#[track_caller]
fn assert_same_state(store: &Store, expected: &Store, context: &str) {
    let read_fields = |store| -> Vec<_> {
        let records = read_records(store).into_iter();
        records.map(|record| record.try_fields().unwrap().map(Fields::from)).collect()
    };
    let read_index = |store: &Store| -> Vec<_> {
        let records = store.view().index("by a").unwrap();
        records.map(|record| record.unwrap().key().to_vec()).collect()
    };
    assert!(read_fields(store) == read_fields(expected), "{context}");
    assert_eq!(read_index(store), read_index(expected), "{context}");
    assert_eq!(store.view().digest().unwrap(), expected.view().digest().unwrap(), "{context}");
    assert_eq!(store.verify().unwrap().problems, [], "{context}");
}

fn random_writes_give_what_a_store_with_inline_values_gives(engine: Engine) {
    let other_engine = *Engine::ALL.iter().rfind(|other| **other != engine).unwrap_or(&engine);
    for seed in get_seeds(engine, 12, 2) {
        let rng = &mut Rng::with_seed(seed);
        let base_version = get_base_version();
        let mut transactions: Vec<_> =
            (1..=60).map(|log_key| generate_transaction(rng, log_key, base_version)).collect();
        transactions.chunks_mut(15).for_each(|chunk| rng.shuffle(chunk));
        let inline =
            engine.open_with(|builder| add_table(configure(builder)).large_value_bytes(usize::MAX));
        let mut node = engine.open_with(|builder| add_table(configure(builder)));
        let context = &format!("seed {seed}");

        for (round, chunk) in transactions.chunks(15).enumerate() {
            let position = node.view().position().unwrap().next();
            let inline_position = inline.view().position().unwrap().next();
            let mut copy = ChangeCopy::new(&node);
            apply_new(&inline, chunk);
            apply_new(&node, chunk);
            copy.assert_matches(&node);
            node.crash();
            apply_duplicates(&node, chunk);
            let logged = node.read_log_from(position).map(|logged| logged.unwrap().transaction);
            let expected = inline.read_log_from(inline_position).map(Result::unwrap);
            assert!(logged.eq(expected.map(|logged| logged.transaction)), "{context}");
            assert_same_state(&node, &inline, context);

            let mut backup = Vec::new();
            node.backup("test", &mut backup).unwrap();
            let directory = create_temp_directory();
            let builder = add_table(configure(other_engine.builder(directory.path())));
            let restored = builder.restore(backup.as_slice(), Markers::Waived).unwrap();
            assert!(read_transactions(&restored) == read_transactions(&node), "{context}");
            assert_same_state(&restored, &inline, context);

            if round % 2 == 1 {
                node.advance_horizon(Version(base_version + 15 * (round as u64 + 1))).unwrap();
                inline.advance_horizon(node.view().horizon().unwrap().effective.unwrap()).unwrap();
            }
            node.compact().unwrap();
            assert_same_state(&node, &inline, context);
        }

        let mut snapshot = Vec::new();
        node.snapshot("test", &mut snapshot).unwrap();
        let replica = other_engine.open_with(|builder| add_table(configure(builder)));
        replica.install(snapshot.as_slice(), InstallMode::Merge).unwrap();
        replica.compact().unwrap();
        assert_same_state(&replica, &inline, context);

        assert!(list_value_files(&inline).is_empty());
        node.drop_table("t").unwrap();
        node.compact().unwrap();
        assert_eq!(list_value_files(&node).len(), 0, "{context}");
    }
}

fn a_redelivery_is_a_duplicate_and_other_bytes_are_a_conflict(engine: Engine) {
    let mut node = open(engine);
    apply_new(&node, &[put(1, "k")]);
    for threshold_bytes in [THRESHOLD_BYTES, usize::MAX] {
        node.reopen_with(move |builder| configure(builder).large_value_bytes(threshold_bytes));
        apply_duplicates(&node, &[put(1, "k")]);
        let other = put(2, "k").under(&put(1, "k").header());
        assert_fails!(node.apply(&other), Error::IdentityConflict { .. });
        assert!(node.read_logged(&other.identity()).unwrap() == Some(put(1, "k")));
        assert_eq!(list_stored_seeds(&node), [1]);
    }
}

fn an_install_keeps_the_values_of_both_sides_whichever_has_the_higher_horizon(engine: Engine) {
    for mode in [InstallMode::Merge, InstallMode::Replace] {
        for has_higher_horizon in [false, true] {
            let source = open(engine);
            let mut target = engine.open_with(|builder| configure(builder).retention(NO_RETENTION));
            apply_new(&source, &[put(11, "theirs"), put(13, "both")]);
            apply_new(&target, &[put(12, "both"), put(14, "ours")]);
            if has_higher_horizon {
                target.advance_horizon(Version(1)).unwrap();
            }
            let mut snapshot = Vec::new();
            source.snapshot("test", &mut snapshot).unwrap();

            let truncated = &snapshot[..snapshot.len() - 1];
            assert_fails!(target.install(truncated, mode), Error::BadStream(_));
            target.install(snapshot.as_slice(), mode).unwrap();
            target.crash();
            target.compact().unwrap();
            let expected: &[u64] =
                if mode == InstallMode::Merge { &[11, 13, 14] } else { &[11, 13] };
            assert_eq!(list_stored_seeds(&target), expected);
            assert_eq!(read_body(&target.get("t", "both").unwrap()), generate_value(13));
            assert_eq!(target.verify().unwrap().problems, []);
        }
    }
}

fn imports_and_fills_store_their_values_in_files(engine: Engine) {
    let mut node = engine.open_with(|builder| configure(builder).retention(NO_RETENTION));
    let mut import = node.import("test").unwrap();
    import.add(&put(1, "imported")).unwrap();
    import.finish(&Receipts::default()).unwrap();
    apply_new(&node, &[Transaction::new("writer", 2).invalidate("t", "stub", fields! {})]);
    let body = fields! { "body": generate_value(3) };
    let stub = node.get("t", "stub").unwrap();
    assert!(node.fill(&stub, &body).unwrap());

    node.crash();
    node.compact().unwrap();
    assert_eq!(list_stored_seeds(&node), [1, 3]);
    assert_eq!(read_body(&node.get("t", "imported").unwrap()), generate_value(1));
    assert!(node.get("t", "stub").unwrap().filled() == Some(body.as_ref()));
    assert_eq!(node.get("t", "stub").unwrap().revision(), stub.revision());

    apply_new(&node, &[Transaction::new("writer", 4).add("t", "stub", "n", 1)]);
    node.compact().unwrap();
    assert_eq!(list_stored_seeds(&node), [1]);
}

fn putting_the_same_value_again_calls_no_hook(engine: Engine) {
    let node = engine.open_with(|builder| {
        configure(builder).hook("versions", 1, |change, rows| {
            Ok(rows.put(change.new.stamp().unwrap().version.to_string(), [])?)
        })
    });
    let repeated = put(1, "k").under(&put(2, "k").header());
    apply_new(&node, &[put(1, "k"), repeated, put(3, "k")]);
    let rows = node.view().hook_rows("versions").unwrap();
    assert_eq!(rows.map(|row| row.unwrap().0).collect::<Vec<_>>(), [b"1", b"3"]);
}
