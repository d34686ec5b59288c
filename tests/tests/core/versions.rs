//! The version unit, and the versions that local writes take.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use applyonce::{
    Error, InstallMode, Op, Receipts, State, Store, Version, Versions, Write, WriteOutcome, fields,
};
use applyonce_tests::{
    Engine, TestStore, apply_new, assert_fails, get_integer, on_each_engine, read_transactions,
};

use crate::put;

on_each_engine!(
    a_store_remembers_its_version_unit,
    a_manual_write_does_not_outrank_a_feed_of_small_versions,
    an_earlier_manual_write_does_not_spread_into_a_feed_of_small_versions,
    a_manual_write_does_not_outrank_a_sequence_from_a_store_of_the_same_name,
    a_default_unit_applies_only_to_a_store_without_writes,
    only_an_import_with_receipts_is_a_feed_of_small_versions,
    float_versions_follow_the_clock_or_a_feed_of_small_versions,
    the_clock_and_its_limit_are_in_the_version_unit,
    a_version_from_a_wrong_clock_does_not_spread_to_other_keys,
    local_writes_outrank_a_version_from_a_wrong_clock,
    an_admitted_transaction_may_be_far_ahead,
    a_local_write_keeps_its_own_version,
);

const NOW: u64 = 1_700_000_000_000_000;
const DAY: u64 = 86_400_000_000;
const FUTURE: u64 = NOW + 400 * DAY;

fn write_value(store: &Store, key: &str, value: i64) -> Version {
    store.write(|tx| tx.put("t", key, fields! { "v": value })).unwrap().version
}

fn only_an_import_with_receipts_is_a_feed_of_small_versions(engine: Engine) {
    for (has_receipts, expected) in [(false, NOW), (true, 8)] {
        let [store, replica] = [(); 2].map(|()| engine.open_with(|builder| builder.clock(|| NOW)));
        let imported = put("a", 7, "k", 1);
        let mut receipts = Receipts::default();
        if has_receipts {
            receipts.record(&imported.header());
        }
        let mut import = store.import("test").unwrap();
        import.add(&imported).unwrap();
        import.flush().unwrap();
        import.finish(&receipts).unwrap();
        let mut snapshot = Vec::new();
        store.snapshot("test", &mut snapshot).unwrap();
        replica.install(snapshot.as_slice(), InstallMode::Replace).unwrap();
        assert_eq!([&store, &replica].map(|store| write_value(store, "k", 2).0), [expected; 2]);
    }
}

fn a_store_remembers_its_version_unit(engine: Engine) {
    let mut node = engine.open_with(|builder| builder.versions(Versions::Sequence));
    assert_eq!(write_value(&node, "k", 0), Version(1));
    apply_new(&node, &[put("a", 100, "k", 100)]);
    node = node.copy();
    node.reopen_with(|builder| builder);
    assert_eq!(node.versions(), Versions::Sequence);
    assert_eq!(write_value(&node, "k", 1), Version(101));
    apply_new(&node, &[put("a", 200, "k", 200)]);
    assert_eq!(get_integer(node.get("t", "k"), "v"), Some(200));

    node.close_store();
    let error =
        assert_fails!(node.builder().versions(Versions::Clock).open(), Error::Mismatch { .. });
    assert_eq!(error.to_string(), r#"the store's version unit is "sequence", not "microseconds""#);
}

fn a_manual_write_does_not_outrank_a_feed_of_small_versions(engine: Engine) {
    for first_version in [7, NOW / 1000] {
        let mut node = engine.open_with(|builder| builder.node("a").clock(|| NOW));
        apply_new(&node, &[put("b", first_version, "k", 1)]);
        node.crash();
        assert_eq!(write_value(&node, "k", 2), Version(first_version + 1));
        apply_new(&node, &[put("b", first_version + 1, "k", 3)]);
        assert_eq!(get_integer(node.get("t", "k"), "v"), Some(3));

        // One version in microseconds shows that they are times after all.
        apply_new(&node, &[put("c", NOW - 5, "other", 1)]);
        assert_eq!(write_value(&node, "k", 4), Version(NOW));
    }
}

fn an_earlier_manual_write_does_not_spread_into_a_feed_of_small_versions(engine: Engine) {
    let node = engine.open_with(|builder| builder.clock(|| NOW));
    assert_eq!(write_value(&node, "early", 1), Version(NOW));
    let outcome = node.apply(put("b", 7, "early", 2).put("t", "k", fields! {})).unwrap();
    assert_eq!(outcome.writes(), [WriteOutcome::Superseded, WriteOutcome::Applied]);
    assert_eq!(write_value(&node, "k", 1), Version(8));

    // An install rebuilds what the store knows of its versions.
    let mut snapshot = Vec::new();
    node.snapshot("copy", &mut snapshot).unwrap();
    node.install(snapshot.as_slice(), InstallMode::Merge).unwrap();
    assert!(write_value(&node, "k", 2) < Version(100));
    assert_eq!(get_integer(node.get("t", "k"), "v"), Some(2));
    assert_eq!(write_value(&node, "early", 3), Version(NOW + 1));
}

fn a_default_unit_applies_only_to_a_store_without_writes(engine: Engine) {
    let mut unused = engine.open();
    let mut written = engine.open();
    write_value(&written, "k", 1);
    for node in [&mut unused, &mut written] {
        node.reopen_with(|builder| builder.default_versions(Versions::Nanoseconds));
        node.reopen_with(|builder| builder.default_versions(Versions::Sequence));
    }
    assert_eq!(unused.versions(), Versions::Nanoseconds);
    assert_eq!(written.versions(), Versions::Clock);
}

fn float_versions_follow_the_clock_or_a_feed_of_small_versions(engine: Engine) {
    // In 2049, a float has half the precision that `count_in` assumes.
    const NOW_MILLISECONDS: u64 = 2_500_000_000_000;
    let node = engine.open_with(|builder| {
        builder.versions(Versions::FloatMilliseconds).clock(|| NOW_MILLISECONDS * 1000)
    });
    let now = NOW_MILLISECONDS as f64;
    assert_eq!(Versions::decode_float(write_value(&node, "k", 1).0), Some(now));
    assert_eq!(Versions::decode_float(write_value(&node, "k", 2).0), Some(now.next_up()));
    let expiry = node.write(|tx| tx.version_after(std::time::Duration::from_secs(1))).unwrap();
    assert_eq!(Versions::decode_float(expiry.value.0), Some(now + 1000.0));

    apply_new(&node, &[put("a", 7, "fed", 1)]);
    assert_eq!(write_value(&node, "fed", 2), Version(8));
}

fn the_clock_and_its_limit_are_in_the_version_unit(engine: Engine) {
    for (unit, now, day) in [
        (Versions::Milliseconds, NOW / 1000, DAY / 1000),
        (Versions::Clock, NOW, DAY),
        (Versions::Nanoseconds, NOW * 1000, DAY * 1000),
        (Versions::FloatMilliseconds, ((NOW / 1000) as f64).to_bits(), DAY / 1000 * 4096),
    ] {
        let node = engine.open_with(move |builder| builder.versions(unit).clock(|| NOW));
        apply_new(&node, &[put("a", 1, "k", 1), put("a", now + day, "ahead", 1)]);
        assert_eq!(write_value(&node, "k", 2), Version(now));
        let refused = node.apply(put("a", now + day + 1, "ahead", 1));
        let message = assert_fails!(refused, Error::VersionAhead { .. }).to_string();
        assert!(message.contains(unit.name()) && message.contains("version unit"), "{message}");
    }
}

/// A store in which `write` ran under a clock that was 400 days ahead, and has been corrected.
fn open_after_wrong_clock(engine: Engine, write: impl FnOnce(&Store)) -> TestStore {
    let clock = Arc::new(AtomicU64::new(FUTURE));
    let reading = Arc::clone(&clock);
    let node = engine.open_with(move |builder| {
        let reading = Arc::clone(&reading);
        builder.clock(move || reading.load(Ordering::SeqCst))
    });
    write(&node);
    clock.store(NOW, Ordering::SeqCst);
    node
}

fn a_version_from_a_wrong_clock_does_not_spread_to_other_keys(engine: Engine) {
    let node = open_after_wrong_clock(engine, |store| _ = write_value(store, "future", 1));
    assert_eq!(write_value(&node, "k", 1), Version(NOW));
    assert_eq!(write_value(&node, "k", 2), Version(NOW + 1));
    let both = node.write(|tx| {
        tx.add("t", "future", "v", 1)?;
        tx.add("t", "k", "v", 1)
    });
    assert_eq!(both.unwrap().version, Version(NOW + 2));
    assert_eq!(node.get("t", "future").unwrap().stamp().unwrap().version, Version(FUTURE + 1));
    assert_eq!(node.write(|tx| tx.truncate("other")).unwrap().version, Version(NOW + 3));

    let peer = engine.open_with(|builder| builder.clock(|| NOW));
    apply_new(&peer, &read_transactions(&node)[1..3]);
}

fn local_writes_outrank_a_version_from_a_wrong_clock(engine: Engine) {
    let node = open_after_wrong_clock(engine, |store| {
        let written = store.write(|tx| {
            tx.put("t", "put", fields! { "v": 1 })?;
            tx.put("t", "forgotten", fields! { "v": 1 })?;
            tx.put("emptied", "k", fields! {})?;
            tx.truncate("refilled")?;
            tx.publish("t", "topic", fields! { "text": "a payload" })
        });
        written.unwrap();
    });
    let written = node.write(|tx| {
        tx.put("t", "put", fields! { "v": 2 })?;
        tx.forget("t", "forgotten", "request-1", "consent")?;
        tx.add("t", "forgotten", "v", 5)?;
        tx.truncate("emptied")?;
        tx.put("emptied", "new", fields! {})?;
        tx.put("refilled", "k", fields! {})?;
        tx.forget("t", "topic", "request-2", "consent")
    });
    assert_eq!(written.unwrap().commit.unwrap().writes(), vec![WriteOutcome::Applied; 7]);
    assert_eq!(get_integer(node.get("t", "put"), "v"), Some(2));
    assert_eq!(get_integer(node.get("t", "forgotten"), "v"), Some(5));
    assert_eq!(node.get("emptied", "k").unwrap().state(), State::Deleted);
    assert!(node.get("emptied", "new").unwrap().exists());
    assert!(matches!(read_transactions(&node)[0].writes().last().unwrap().op, Op::Erased { .. }));
}

fn an_admitted_transaction_may_be_far_ahead(engine: Engine) {
    let node = engine.open_with(|builder| builder.clock(|| NOW));
    let ahead = [put("a", FUTURE, "future", 1)];
    assert_fails!(node.apply(&ahead[0]), Error::VersionAhead { .. });
    assert!(node.submit_admitted_batch(&ahead).wait().remove(0).unwrap().is_applied());
    assert_eq!(write_value(&node, "k", 1), Version(NOW));
}

fn a_local_write_keeps_its_own_version(engine: Engine) {
    let node = engine.open_with(|builder| builder.clock(|| NOW));
    let values = fields! { "v": 1 };
    let put_at = |version| Write::new("t", b"k", Op::put(&values)).at(version);
    assert_eq!(node.write(|tx| tx.write(put_at(NOW - 10))).unwrap().version, Version(NOW - 10));
    assert_eq!(node.get("t", "k").unwrap().stamp().unwrap().version, Version(NOW - 10));
    let older = node.write(|tx| tx.write(put_at(NOW - 20))).unwrap();
    assert_eq!(older.commit.unwrap().writes(), [WriteOutcome::Superseded]);

    // A further write to the key still follows it.
    node.write(|tx| {
        tx.write(put_at(NOW + 500))?;
        tx.add("t", "k", "v", 1)
    })
    .unwrap();
    assert_eq!(get_integer(node.get("t", "k"), "v"), Some(2));

    node.promise_horizon(Version(NOW)).unwrap();
    assert_fails!(node.write(|tx| tx.write(put_at(NOW))), Error::BelowHorizon { .. });
    assert_fails!(node.write(|tx| tx.write(put_at(FUTURE))), Error::VersionAhead { .. });
}

/// Both stores have the default node name, so the feed's origin looks like the replica's own.
fn a_manual_write_does_not_outrank_a_sequence_from_a_store_of_the_same_name(engine: Engine) {
    let source = engine.open_with(|builder| builder.versions(Versions::Sequence));
    let replica = engine.open();
    write_value(&source, "k", 1);
    apply_new(&replica, &read_transactions(&source));
    assert_eq!(write_value(&replica, "k", 100), Version(2));

    write_value(&source, "k", 2);
    write_value(&source, "k", 3);
    apply_new(&replica, &read_transactions(&source)[1..]);
    assert_eq!(get_integer(replica.get("t", "k"), "v"), Some(3));
}
