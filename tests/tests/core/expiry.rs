//! Expiry: reads, late renewals, hooks, the horizon and the digest.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use applyonce::{
    Builder, Error, Invalid, Op, Patch, State, Transaction, Version, Versions, Write, fields,
};
use applyonce_tests::{
    Engine, TestStore, apply_new, assert_fails, get_integer, index, on_each_engine,
    read_transactions, wait_until,
};

on_each_engine!(
    a_late_renewal_restores_the_whole_record,
    a_write_at_the_expiry_finds_the_record_deleted,
    hooks_are_told_without_a_write_or_a_read,
    a_clock_that_is_set_back_returns_the_record_to_hooks,
    the_horizon_expires_a_record_and_collection_removes_its_bytes,
    a_local_patch_does_not_revive_expired_fields,
    a_conditional_write_notices_the_expiry,
    an_expiry_is_refused_where_it_has_no_meaning,
    another_expiry_under_one_identity_is_a_conflict,
);

#[derive(Clone, Default)]
struct TestClock(Arc<AtomicU64>);

impl TestClock {
    fn set(&self, micros: u64) {
        self.0.store(micros, Ordering::Relaxed);
    }

    fn open(
        &self,
        engine: Engine,
        configure: impl Fn(Builder) -> Builder + Send + Sync + 'static,
    ) -> TestStore {
        let clock = self.clone();
        engine.open_with(move |builder| {
            let clock = clock.clone();
            configure(builder.clock(move || clock.0.load(Ordering::Relaxed)))
        })
    }
}

fn put_session(expires_at: u64) -> Transaction {
    Transaction::new("a", 10).put_expiring("s", "k", fields! { "user": "ada" }, expires_at)
}

fn get_state(store: &TestStore) -> State {
    store.get("s", "k").unwrap().state()
}

fn a_late_renewal_restores_the_whole_record(engine: Engine) {
    let clock = TestClock::default();
    let store = clock.open(engine, |builder| builder);
    apply_new(&store, &[put_session(100)]);
    clock.set(99);
    let earlier_view = store.view();
    assert_eq!(get_state(&store), State::Live);
    clock.set(100);
    assert_eq!(get_state(&store), State::Expired);
    assert_eq!(store.get("s", "k").unwrap().fields(), None);
    assert_eq!(store.view().scan("s").count(), 0);
    assert!(earlier_view.get("s", "k").unwrap().exists());

    apply_new(&store, &[Transaction::new("b", 120).add("s", "k", "hits", 1)]);
    assert_eq!(store.get("s", "k").unwrap().fields(), Some(fields! { "hits": 1 }.as_ref()));
    apply_new(&store, &[Transaction::new("c", 90).set_expiry("s", "k", 200)]);
    let record = store.get("s", "k").unwrap();
    assert_eq!(record.fields(), Some(fields! { "hits": 1, "user": "ada" }.as_ref()));
    assert_eq!(record.expires_at(), Some(Version(200)));
    assert_eq!(read_transactions(&store).len(), 3);
}

fn a_write_at_the_expiry_finds_the_record_deleted(engine: Engine) {
    let store = TestClock::default().open(engine, |builder| builder);
    apply_new(&store, &[put_session(100), Transaction::new("b", 100).set_expiry("s", "k", 200)]);
    assert_eq!(store.get("s", "k").unwrap().fields(), Some(fields! {}.as_ref()));
}

fn hooks_are_told_without_a_write_or_a_read(engine: Engine) {
    let clock = TestClock::default();
    let changes = Arc::new(Mutex::new(Vec::new()));
    let seen = Arc::clone(&changes);
    let store = clock.open(engine, move |builder| {
        let seen = Arc::clone(&seen);
        builder.hook("states", 1, move |change, _| {
            seen.lock().unwrap().push((change.old.state(), change.new.state(), change.is_expiry()));
            Ok(())
        })
    });
    apply_new(&store, &[put_session(100)]);
    clock.set(100);
    wait_until("the hook sees the expiry", || changes.lock().unwrap().len() == 2);
    apply_new(&store, &[Transaction::new("b", 90).set_expiry("s", "k", 200)]);
    let expected = [
        (State::Absent, State::Live, false),
        (State::Live, State::Expired, true),
        (State::Expired, State::Live, false),
    ];
    assert_eq!(*changes.lock().unwrap(), expected);
}

fn a_clock_that_is_set_back_returns_the_record_to_hooks(engine: Engine) {
    let clock = TestClock::default();
    let mut store = clock.open(engine, |builder| index::install(builder).manual_maintenance());
    // More records share one expiry than one step reports.
    let put = |number: u64| {
        Transaction::new("a", number).put_expiring("s", number.to_string(), fields! {}, 5000)
    };
    apply_new(&store, &Vec::from_iter((1..=1200).map(put)));
    for (now, expected_count) in [(1 << 50, 0), (4999, 1200), (5000, 0)] {
        clock.set(now);
        store.maintain().unwrap();
        store.crash();
        assert_eq!(store.view().scan("s").count(), expected_count);
        index::assert_matches_records(&store);
    }
}

fn the_horizon_expires_a_record_and_collection_removes_its_bytes(engine: Engine) {
    let clock = TestClock::default();
    let store = clock.open(engine, |builder| index::install(builder).manual_maintenance());
    let empty_digest = store.view().digest().unwrap();
    let empty_row_count = {
        apply_new(&store, &[Transaction::new("a", 1).put("s", "k", fields! {}).delete("s", "k")]);
        store.advance_horizon(Version(1)).unwrap();
        store.maintain().unwrap();
        store.verify().unwrap().rows
    };
    apply_new(
        &store,
        &[put_session(50).prev(1), Transaction::new("a", 11).set_expiry("s", "k", 100)],
    );
    assert_ne!(store.view().digest().unwrap(), empty_digest);

    store.advance_horizon(Version(100)).unwrap();
    assert_eq!(get_state(&store), State::Expired);
    assert_eq!(store.view().digest().unwrap(), empty_digest);
    store.maintain().unwrap();
    assert_eq!(get_state(&store), State::Absent);
    index::assert_matches_records(&store);
    // Only the expirer's watermark is new.
    assert_eq!(store.verify().unwrap().rows, empty_row_count + 1);
}

fn a_local_patch_does_not_revive_expired_fields(engine: Engine) {
    for follows_small_versions in [false, true] {
        let clock = TestClock::default();
        clock.set(1 << 50);
        let store = clock.open(engine, |builder| builder);
        if follows_small_versions {
            apply_new(&store, &[Transaction::new("feed", 1).delete("t", "k")]);
        }
        let minute = Duration::from_secs(60);
        let fields = fields! { "hits": "many", "user": "ada" };
        store.write(|tx| tx.put_expiring("s", "k", &fields, tx.version_after(minute)?)).unwrap();
        clock.set((1 << 50) + 59_999_999);
        assert_eq!(get_state(&store), State::Live);
        clock.set((1 << 50) + 60_000_000);
        store.write(|tx| tx.add("s", "k", "hits", 1)).unwrap();
        assert_eq!(get_integer(store.get("s", "k"), "hits"), Some(1));
        assert_eq!(store.get("s", "k").unwrap().field("user"), None);
    }
}

fn a_conditional_write_notices_the_expiry(engine: Engine) {
    let clock = TestClock::default();
    let store = clock.open(engine, |builder| builder);
    apply_new(&store, &[put_session(100)]);
    let revision = store.get("s", "k").unwrap().revision();
    clock.set(100);
    assert_fails!(store.write(|tx| tx.require_unchanged("s", "k", revision)), Error::Changed);
}

fn an_expiry_is_refused_where_it_has_no_meaning(engine: Engine) {
    let store = engine.open_with(|builder| builder.versions(Versions::Sequence));
    assert_fails!(store.apply(put_session(100)), Error::ExpiryWithoutClock);
    let delete = Transaction::new("a", 1).write(Write::new("s", b"k", Op::Delete).expiring_at(5));
    assert_fails!(
        engine.open().apply(delete),
        Error::Invalid(Invalid::Write { cause, .. }) if **cause == Invalid::Expiry("delete")
    );
}

fn another_expiry_under_one_identity_is_a_conflict(engine: Engine) {
    let store = engine.open();
    apply_new(&store, &[Transaction::new("a", 1).set_expiry("s", "k", 5)]);
    let without_expiry = Transaction::new("a", 1).patch("s", "k", Patch::new());
    assert_fails!(store.apply(without_expiry), Error::IdentityConflict { .. });
}
