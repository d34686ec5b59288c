//! The horizon, and what is collected below it.

use applyonce::{Error, Patch, State, Transaction, Version, Versions};
use applyonce_tests::{
    Engine, apply_duplicates, apply_new, assert_fails, assert_no_change, on_each_engine,
};

use crate::*;

on_each_engine!(
    only_tombstones_at_or_below_the_horizon_are_collected,
    an_unseen_write_below_the_horizon_is_refused_but_a_forget_is_not,
    the_horizon_survives_a_crash_and_never_goes_back,
    local_writes_stay_above_a_promise,
    folded_adds_take_no_space_and_later_ones_can_still_be_cut,
    a_second_forget_of_one_version_leaves_a_folded_counter,
    a_counter_on_a_once_forgotten_key_survives_collection_and_installs,
);

fn only_tombstones_at_or_below_the_horizon_are_collected(engine: Engine) {
    let mut store = engine.open();
    apply_new(&store, &[forget("a", 1, "gone"), delete("a", 2, "old"), delete("a", 3, "new")]);
    store.maintain().unwrap();
    assert_eq!(get_state(&store, "old"), State::Deleted);

    collect_up_to(&store, 2);
    store.crash();
    let states = ["gone", "old", "new"].map(|key| get_state(&store, key));
    assert_eq!(states, [State::Forgotten, State::Absent, State::Deleted]);
    assert_eq!(store.status().unwrap().horizon.collected, Some(Version(2)));
}

fn an_unseen_write_below_the_horizon_is_refused_but_a_forget_is_not(engine: Engine) {
    let store = engine.open();
    let seen = [put("a", 1, "k", 1), put("a", 9, "later", 9)];
    apply_new(&store, &seen);
    collect_up_to(&store, 10);

    apply_duplicates(&store, &seen);
    let error = assert_no_change(&store, || store.apply(put("b", 10, "k", 2)));
    assert!(!assert_fails!(error, Error::BelowHorizon { .. }).is_retryable());
    apply_new(&store, &[forget("b", 5, "k"), forget("b", 6, "later"), put("b", 11, "new", 3)]);
    assert_eq!((get_state(&store, "k"), get_value(&store, "later")), (State::Forgotten, Some(9)));
}

fn the_horizon_survives_a_crash_and_never_goes_back(engine: Engine) {
    let mut store = engine.open();
    store.advance_horizon(Version(10)).unwrap();
    store.advance_horizon(Version(5)).unwrap();
    assert_fails!(store.advance_horizon(Version(1 << 62)), Error::VersionAhead { .. });
    store.crash();
    assert_eq!(get_horizon(&store), Some(10));
}

fn local_writes_stay_above_a_promise(engine: Engine) {
    let mut store = engine.open_with(|builder| builder.versions(Versions::Sequence));
    store.promise_horizon(Version(100)).unwrap();
    store.crash();
    assert_eq!(store.write(|tx| tx.delete("t", "k")).unwrap().version, Version(101));
    // Others may not have promised yet.
    apply_new(&store, &[put("b", 50, "other", 1)]);
}

fn folded_adds_take_no_space_and_later_ones_can_still_be_cut(engine: Engine) {
    let store = engine.open();
    apply_new(&store, &Vec::from_iter((1..=3000).map(|key| add("a", key, "k", 1))));
    assert!(take_snapshot(&store).len() > 50_000);
    collect_up_to(&store, 2990);
    assert!(take_snapshot(&store).len() < 1000);
    assert_eq!(get_value(&store, "k"), Some(3000));

    let set = Transaction::new("b", 2995).patch("t", "k", Patch::new().set("v", 100));
    apply_new(&store, &[set]);
    assert_eq!(get_value(&store, "k"), Some(105));
}

fn a_second_forget_of_one_version_leaves_a_folded_counter(engine: Engine) {
    let store = engine.open();
    apply_new(&store, &[forget("a", 3, "k"), add("a", 4, "k", 7)]);
    collect_up_to(&store, 10);
    apply_new(&store, &[forget("b", 3, "k")]);
    assert_eq!(get_value(&store, "k"), Some(7));
}

fn a_counter_on_a_once_forgotten_key_survives_collection_and_installs(engine: Engine) {
    let store = engine.open();
    let peer = engine.open();
    apply_new(&store, &[forget("a", 1, "k"), delete("a", 2, "k")]);
    collect_up_to(&store, 2);
    apply_new(&store, &[add("a", 3, "k", 7)]);
    collect_up_to(&store, 3);
    merge_snapshot(&store, &peer);
    assert_eq!(get_value(&peer, "k"), Some(7));
}
