//! Known failure modes of long-running replicated stores.

use applyonce::{Error, Hold, Lmdb, Position, engine};
use applyonce_tests::{Engine, apply_duplicates, apply_new, assert_fails, on_each_engine};

use crate::*;

on_each_engine!(
    a_replica_that_missed_a_collected_delete_does_not_bring_the_row_back,
    a_write_still_queued_at_a_member_holds_back_collection,
    a_write_still_queued_at_a_source_holds_back_collection,
    a_directory_that_is_rolled_back_loses_no_new_write_at_a_peer,
    writes_still_win_after_a_restart_with_the_clock_set_back,
    a_cursor_that_is_never_released_is_named_and_bounded,
    a_view_that_is_never_released_is_named_and_bounded,
);

fn a_replica_that_missed_a_collected_delete_does_not_bring_the_row_back(engine: Engine) {
    let store = engine.open_with(set_short_retention);
    let offline = engine.open();
    apply_new(&offline, &[put("a", 1, "row", 1), put("away", 900, "own", 1)]);
    apply_new(&store, &[put("a", 1, "row", 1), delete("a", 2, "row")]);
    apply_new(&store, &puts(3..=300));
    collect_up_to(&store, 300);
    assert_eq!(get_state(&store, "row"), State::Absent);

    apply_duplicates(&store, &[put("a", 1, "row", 1)]);
    merge_snapshot(&offline, &store);
    assert_fails!(read_missing(&store, &offline), Error::NeedsSnapshot { .. });
    merge_snapshot(&store, &offline);
    for store in [&store, &offline] {
        assert_eq!((get_state(store, "row"), get_value(store, "own")), (State::Absent, Some(1)));
    }
}

fn a_write_still_queued_at_a_member_holds_back_collection(engine: Engine) {
    let store = engine.open();
    let member = engine.open();
    let queued = member.submit_write(|tx| tx.put("t", "row", fields! { "v": 1 }));
    let deleted_at = Version(member.write(|_| Ok(())).unwrap().version.0 + 1);
    apply_new(&store, &[delete("a", 1, "row").version(deleted_at)]);

    store.promise_horizon(deleted_at).unwrap();
    let outstanding = member.promise_horizon(deleted_at).unwrap().without(&get_receipts(&store));
    let queued = queued.wait().unwrap().identity.unwrap();
    assert!(outstanding.contains(&queued.origin, queued.log_key));
    store.maintain().unwrap();
    apply_new(&store, &read_missing(&member, &store).unwrap());
    assert_eq!(get_state(&store, "row"), State::Deleted);

    assert!(outstanding.without(&get_receipts(&store)).is_empty());
    collect_up_to(&store, deleted_at.0);
    assert_eq!(get_state(&store, "row"), State::Absent);
}

fn a_write_still_queued_at_a_source_holds_back_collection(engine: Engine) {
    let store = engine.open();
    let [mut fast, mut slow] = ["fast", "slow"].map(|origin| store.source(origin).unwrap());
    fast.submit(&delete("fast", 20, "row")).unwrap();
    for log_key in [5, 10] {
        store.maintain().unwrap();
        slow.submit(&put("slow", log_key, "row", 1)).unwrap();
        slow.flush().unwrap();
        assert_eq!(get_state(&store, "row"), State::Deleted);
    }
    slow.submit(&Transaction::new("slow", 30)).unwrap();
    store.maintain().unwrap();
    assert_eq!((get_horizon(&store), get_state(&store, "row")), (Some(20), State::Absent));
}

fn a_directory_that_is_rolled_back_loses_no_new_write_at_a_peer(engine: Engine) {
    let store = engine.open_with(|builder| builder.node("north"));
    let peer = engine.open();
    let add_and_send = |store: &Store, amount| {
        store.write(|tx| tx.add("t", "k", "v", amount)).unwrap();
        apply_new(&peer, &read_missing(store, &peer).unwrap());
    };
    add_and_send(&store, 1);
    let mut restored_copy = store.copy();
    add_and_send(&store, 10);
    restored_copy.reopen();
    add_and_send(&restored_copy, 100);

    apply_new(&restored_copy, &read_missing(&peer, &restored_copy).unwrap());
    assert_eq!((get_value(&peer, "k"), get_value(&restored_copy, "k")), (Some(111), Some(111)));
}

fn writes_still_win_after_a_restart_with_the_clock_set_back(engine: Engine) {
    const NOW: u64 = 1_700_000_000_000_000;
    const YEAR: u64 = 365 * 24 * 3600 * 1_000_000;
    let mut store = engine.open_with(|builder| builder.clock(|| NOW));
    let peer = engine.open();
    store.write(|tx| tx.put("t", "k", fields! { "v": 1 })).unwrap();
    store.write(|tx| tx.delete("t", "dead")).unwrap();
    collect_up_to(&store, NOW + 1000);

    store.reopen_with(|builder| builder.clock(|| NOW - YEAR));
    let again = store.write(|tx| {
        ["k", "dead"].into_iter().try_for_each(|key| tx.put("t", key, fields! { "v": 2 }))
    });
    apply_new(&peer, &read_missing(&store, &peer).unwrap());
    for store in [&store, &peer] {
        assert_eq!((get_value(store, "k"), get_value(store, "dead")), (Some(2), Some(2)));
    }
    store.advance_horizon(again.unwrap().version).unwrap();
}

fn a_cursor_that_is_never_released_is_named_and_bounded(engine: Engine) {
    let store = engine.open_with(set_short_retention);
    store.save_cursor("stuck", Position(1)).unwrap();
    let mut holds = Vec::new();
    for first in (1..2000).step_by(200) {
        apply_new(&store, &puts(first..first + 200));
        store.maintain().unwrap();
        let retention = store.status().unwrap().retention;
        assert!(retention.log_bytes <= retention.setting.cap_bytes);
        holds.push(retention.held_by);
    }
    holds.dedup();
    assert_eq!(holds, [Some(Hold::Cursor("stuck".into())), None]);
    assert_fails!(
        drain_feed(store.resume_cursor("stuck").unwrap().unwrap()),
        Error::NeedsSnapshot { .. }
    );
}

fn a_view_that_is_never_released_is_named_and_bounded(engine: Engine) {
    let store =
        engine.open_with(|builder| builder.manual_maintenance().view_lifetime(Duration::ZERO));
    let (view, line) = (store.view(), line!());
    store.maintain().unwrap();
    apply_new(&store, &puts([1]));
    store.checkpoint().unwrap();
    let outdated = store.status().unwrap().outdated_views;
    assert!(outdated[0].0.starts_with(&format!("{}:{line}:", file!())), "{outdated:?}");
    assert!(!view.get("t", "000001").unwrap().exists());

    store.maintain().unwrap();
    assert_fails!(view.get("t", "000001"), Error::Engine(engine::Error::ViewExpired));
    assert_eq!(store.status().unwrap().outdated_views, []);
}

#[test]
fn lmdb_grows_while_readers_are_open() {
    let store =
        Engine::Lmdb.open_with(|builder| builder.engine(Lmdb::default().initial_map_bytes(1)));
    apply_new(&store, &puts(1..=2000));
    store.checkpoint().unwrap();
    let view = store.view();
    let before = compute_digest(&store);
    let mut half_read = view.scan("t");
    half_read.nth(9).unwrap().unwrap();

    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for log_key in 3000..3016 {
                let large = fields! { "v": vec![7_u8; 1 << 20] };
                apply_new(
                    &store,
                    &[Transaction::new("a", log_key).put("t", log_key.to_string(), large)],
                );
                store.checkpoint().unwrap();
            }
        });
        while !writer.is_finished() {
            assert_eq!(view.digest().unwrap(), before);
        }
    });
    assert_eq!(half_read.map(Result::unwrap).count(), 1990);
    assert_eq!(store.view().scan("t").count(), 2016);
}
