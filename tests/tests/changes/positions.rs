//! A position resumes exactly, or is rejected.

use applyonce::changes::ChangePosition;
use applyonce::{Error, InstallMode, Markers, Store, TableOptions};
use applyonce_tests::transactions::{put, puts};
use applyonce_tests::{
    ChangeCopy, Engine, apply_new, assert_fails, create_temp_directory, on_each_engine,
};

use crate::{describe_batch, drain, open};

on_each_engine!(
    a_feed_resumes_from_a_saved_position_or_cursor,
    a_position_of_another_store_is_rejected,
    a_position_of_a_rolled_back_history_is_rejected,
    an_epoch_is_valid_only_with_its_own_number,
    a_restore_rejects_earlier_positions,
    an_install_rejects_earlier_positions_and_open_feeds,
    a_position_from_before_capture_is_rejected,
);

fn get_end(store: &Store) -> ChangePosition {
    store.changes().subscribe().unwrap().position()
}

#[track_caller]
fn assert_rejected(store: &Store, position: ChangePosition) {
    assert_fails!(store.changes().read_from(position), Error::ChangesUnavailable { .. });
    assert_fails!(store.save_change_cursor("c", position), Error::ChangesUnavailable { .. });
}

fn a_feed_resumes_from_a_saved_position_or_cursor(engine: Engine) {
    let mut store = open(engine);
    let mut position = get_end(&store);
    assert!(store.changes().resume_cursor("c").unwrap().is_none());
    store.save_cursor("c", store.subscribe().position()).unwrap();
    for key in 1..=4 {
        apply_new(&store, &[put("a", key, key.to_string(), 1)]);
        store.save_change_cursor("c", position).unwrap();
        store.crash();
        let parsed = position.to_string().parse().unwrap();
        let decoded = ChangePosition::from_bytes(&position.to_bytes()).unwrap();
        let from_json = serde_json::from_value(position.to_string().into()).unwrap();
        assert_eq!([parsed, decoded, from_json], [position; 3]);
        let expected = [format!("{key}: absent -> 1")];
        assert_eq!(drain(&mut store.changes().resume_cursor("c").unwrap().unwrap()), expected);
        let mut feed = store.changes().read_from(position).unwrap();
        assert_eq!(drain(&mut feed), expected);
        position = feed.position();
    }
    assert!(store.remove_change_cursor("c").unwrap() && !store.remove_change_cursor("c").unwrap());
    assert_eq!(store.resume_cursor("c").unwrap().unwrap().count(), 4);
    for malformed in ["", "7", "7-", "x-0000000000000000", "7-000000000000000"] {
        assert!(malformed.parse::<ChangePosition>().is_err(), "{malformed}");
    }
    assert!(ChangePosition::from_bytes(&[0; 8]).is_err());
}

fn a_position_of_another_store_is_rejected(engine: Engine) {
    let [store, other] = [open(engine), open(engine)];
    apply_new(&store, &puts(1..5));
    for transaction in puts(1..8) {
        assert_rejected(&store, get_end(&other));
        apply_new(&other, &[transaction]);
    }
    for bytes in [[0; 16], [255; 16]] {
        assert_rejected(&store, ChangePosition::from_bytes(&bytes).unwrap());
    }
}

fn a_position_of_a_rolled_back_history_is_rejected(engine: Engine) {
    let store = open(engine);
    apply_new(&store, &puts(1..3));
    let shared = get_end(&store);
    let mut older_copy = store.copy();
    apply_new(&store, &[put("a", 3, "lost", 1)]);
    older_copy.reopen();
    apply_new(&older_copy, &[put("b", 1, "x", 1), put("b", 2, "y", 1)]);
    assert_rejected(&older_copy, get_end(&store));
    assert_eq!(older_copy.changes().read_from(shared).unwrap().count(), 2);

    older_copy.note_restore().unwrap();
    assert_rejected(&older_copy, shared);
    let mut copy = ChangeCopy::new(&older_copy);
    apply_new(&older_copy, &[put("b", 3, "x", 2)]);
    older_copy.maintain().unwrap();
    older_copy.crash();
    copy.assert_matches(&older_copy);
    assert_eq!(older_copy.verify().unwrap().problems, []);
}

/// A process that resumes from a memory snapshot is never reopened. If entries shared an epoch
/// until the next open, both of its histories would accept each other's positions.
fn an_epoch_is_valid_only_with_its_own_number(engine: Engine) {
    let store = open(engine);
    let [first, second] = [1, 2].map(|log_key| {
        apply_new(&store, &[put("a", log_key, "k", log_key as i64)]);
        get_end(&store).to_bytes()
    });
    let mixed = [&second[..8], &first[8..]].concat();
    assert_rejected(&store, ChangePosition::from_bytes(&mixed).unwrap());
}

fn a_restore_rejects_earlier_positions(engine: Engine) {
    let store = open(engine);
    let mut positions = vec![get_end(&store)];
    apply_new(&store, &puts(1..3));
    store.save_change_cursor("reader", get_end(&store)).unwrap();
    let mut backup = Vec::new();
    store.backup("nightly", &mut backup).unwrap();
    for transaction in puts(3..8) {
        positions.push(get_end(&store));
        apply_new(&store, &[transaction]);
    }

    let directory = create_temp_directory();
    let restored = Store::builder(&directory).restore(backup.as_slice(), Markers::Waived).unwrap();
    let mut copy = ChangeCopy::new(&restored);
    apply_new(&restored, &puts(10..30));
    for position in positions {
        assert_rejected(&restored, position);
    }
    assert_fails!(restored.changes().resume_cursor("reader"), Error::ChangesUnavailable { .. });
    copy.assert_matches(&restored);
    assert_eq!(restored.verify().unwrap().problems, []);
}

fn an_install_rejects_earlier_positions_and_open_feeds(engine: Engine) {
    let source = engine.open_with(crate::configure);
    apply_new(&source, &[put("b", 1, "installed", 1)]);
    let mut snapshot = Vec::new();
    source.snapshot("seed", &mut snapshot).unwrap();
    for mode in [InstallMode::Merge, InstallMode::Replace] {
        // With a hook, the install passes its changes to the recorder too.
        let mut store =
            engine.open_with(|builder| applyonce_tests::index::install(crate::configure(builder)));
        apply_new(&store, &puts(1..3));
        let mut feed = store.changes().subscribe().unwrap();
        assert!(feed.next().is_none());
        store.install(snapshot.as_slice(), mode).unwrap();
        assert_eq!(store.changes().read_retained().unwrap().count(), 0);
        let mut copy = ChangeCopy::new(&store);
        apply_new(&store, &puts(3..9));
        assert_fails!(feed.recv(), Error::ChangesUnavailable { .. });
        store.crash();
        assert_rejected(&store, feed.position());
        copy.assert_matches(&store);
        assert_eq!(store.verify().unwrap().problems, []);
    }
}

fn a_position_from_before_capture_is_rejected(engine: Engine) {
    let store = engine.open();
    let set_capture = |table, is_enabled| {
        let options = TableOptions::new();
        let options = if is_enabled { options.capture_changes() } else { options };
        store.set_table_options(table, options).unwrap();
    };
    assert_fails!(store.changes().subscribe(), Error::NotCaptured(None));
    assert!(store.status().unwrap().changes.is_none());
    set_capture("u", true);
    let error = assert_fails!(store.changes().table("t").subscribe(), Error::NotCaptured(Some(_)));
    assert!(error.to_string().starts_with("table \"t\" has no change capture"), "{error}");

    let before = get_end(&store);
    apply_new(&store, &[put("a", 1, "k", 1)]);
    set_capture("t", true);
    for query in [store.changes(), store.changes().table("u").table("t")] {
        assert_fails!(query.read_from(before), Error::ChangesUnavailable { .. });
    }
    assert_eq!(store.changes().table("u").read_from(before).unwrap().count(), 0);

    let mut feed = store.changes().table("t").read_retained().unwrap();
    apply_new(&store, &[put("a", 2, "k", 2)]);
    set_capture("t", true);
    assert_eq!(describe_batch(&feed.recv().unwrap()), "k: 1 -> 2");
    set_capture("t", false);
    apply_new(&store, &[put("a", 3, "k", 3)]);
    assert_fails!(feed.recv(), Error::NotCaptured(_));
    set_capture("t", true);
    assert_fails!(feed.recv(), Error::ChangesUnavailable { .. });
}
