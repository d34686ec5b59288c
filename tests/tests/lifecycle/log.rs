//! History, reading what a peer lacks, and each cause of `NeedsSnapshot`.

use applyonce::{Error, Op, Provenance};
use applyonce_tests::{Engine, apply_new, assert_fails, on_each_engine};

use crate::*;

on_each_engine!(
    history_keeps_provenance_but_no_forgotten_payload,
    read_missing_yields_what_the_receipts_lack_and_then_follows,
    what_is_pruned_needs_a_snapshot_only_for_those_who_lack_it,
    a_feed_that_retention_overtakes_needs_a_snapshot,
    what_came_by_install_needs_a_snapshot,
    what_came_by_import_needs_a_snapshot,
    no_position_taken_during_an_install_hides_it,
);

fn history_keeps_provenance_but_no_forgotten_payload(engine: Engine) {
    let store = engine.open();
    let provenance = Provenance { actor: Some("billing"), client_time: Some(17) };
    let first = put("a", 1, "k", 1).provenance(provenance);
    apply_new(&store, &[first.clone().delete("t", "j"), put("a", 2, "j", 2), add("b", 3, "k", 1)]);
    let history = || -> Vec<_> {
        store.history("t", b"k").unwrap().map(|logged| logged.unwrap().transaction).collect()
    };
    assert_eq!(history(), [first, add("b", 3, "k", 1)]);

    apply_new(&store, &[forget("a", 4, "k")]);
    let history = history();
    assert_eq!((history.len(), history[0].header().provenance), (3, provenance));
    let mut writes = history[..2].iter().flat_map(Transaction::writes);
    assert!(writes.all(|write| write.op == Op::Erased { forgotten_at: Version(4) }));
}

fn read_missing_yields_what_the_receipts_lack_and_then_follows(engine: Engine) {
    let store = engine.open_with(set_tiny_sizes);
    let peer = engine.open();
    let sparse = [put("b", 40, "k", 1).prev(10), put("b", 10, "k", 2).prev(0), put("c", 9, "k", 3)];
    apply_new(&store, &[puts(1..=200), sparse.to_vec()].concat());
    apply_new(&peer, &puts((1..=202).filter(|key| ![70, 150].contains(key))));

    let mut feed = store.read_missing(&get_receipts(&peer)).unwrap();
    apply_new(&store, &puts(201..=203));
    let read: Vec<_> = feed.by_ref().map(|logged| logged.unwrap().transaction).collect();
    assert_eq!(read, [puts([70, 150]), sparse.to_vec(), puts([203])].concat());
    apply_new(&store, &puts([204]));
    assert_eq!(drain_feed(feed).unwrap(), puts([204]));
}

fn what_is_pruned_needs_a_snapshot_only_for_those_who_lack_it(engine: Engine) {
    let store = engine.open_with(set_short_retention);
    // The lowest key comes last, so that it is still logged when higher ones are not.
    apply_new(&store, &puts((2..=300).chain([1])));
    store.maintain().unwrap();
    let read = |has: Receipts| store.read_missing(&has).and_then(drain_feed);
    assert_fails!(read(build_receipts("a", 10)), Error::NeedsSnapshot { .. });
    assert_fails!(read(Receipts::default()), Error::NeedsSnapshot { .. });
    assert_eq!(read(build_receipts("a", 295)).unwrap(), puts(296..=300));
    assert_eq!(read(build_receipts("a", 300)).unwrap(), []);
}

fn a_feed_that_retention_overtakes_needs_a_snapshot(engine: Engine) {
    let store = engine.open_with(set_short_retention);
    let feeds = [store.subscribe(), store.read_missing(&Receipts::default()).unwrap()];
    apply_new(&store, &puts(1..=300));
    store.maintain().unwrap();
    for feed in feeds {
        assert_fails!(drain_feed(feed), Error::NeedsSnapshot { .. });
    }
}

/// `load` gives the store `a`'s first three transactions without logging them.
fn assert_feeds_need_snapshot(engine: Engine, load: impl FnOnce(&Store)) {
    let mut store = engine.open();
    store.save_cursor("audit", store.subscribe().position()).unwrap();
    let feeds = [store.subscribe(), store.read_missing(&Receipts::default()).unwrap()];
    load(&store);
    for mut feed in feeds {
        assert_fails!(feed.recv(), Error::NeedsSnapshot { .. });
    }

    store.crash();
    let after = store.view().position().unwrap().next();
    let subscriber = store.subscribe();
    apply_new(&store, &puts([4]));
    assert_fails!(
        drain_feed(store.resume_cursor("audit").unwrap().unwrap()),
        Error::NeedsSnapshot { .. }
    );
    assert_fails!(store.read_missing(&build_receipts("a", 2)), Error::NeedsSnapshot { .. });
    let caught_up = store.read_missing(&build_receipts("a", 3)).unwrap();
    for feed in [subscriber, store.read_log_from(after), caught_up] {
        assert_eq!(drain_feed(feed).unwrap(), puts([4]));
    }
}

fn what_came_by_install_needs_a_snapshot(engine: Engine) {
    let from = engine.open();
    apply_new(&from, &puts(1..=3));
    assert_feeds_need_snapshot(engine, |store| merge_snapshot(&from, store));
}

fn what_came_by_import_needs_a_snapshot(engine: Engine) {
    assert_feeds_need_snapshot(engine, |store| {
        let mut import = store.import("old").unwrap();
        puts(1..=3).iter().for_each(|put| import.add(put).unwrap());
        import.finish(&build_receipts("a", 3)).unwrap();
    });
}

fn no_position_taken_during_an_install_hides_it(engine: Engine) {
    let from = engine.open();
    let store = engine.open();
    apply_new(&from, &puts(1..=5000));
    let mut last_without = store.view().position().unwrap();
    std::thread::scope(|scope| {
        let installer = scope.spawn(|| merge_snapshot(&from, &store));
        while !installer.is_finished() {
            let view = store.view();
            if let (Ok(record), Ok(position)) = (view.get("t", "000001"), view.position()) {
                last_without = if record.exists() { last_without } else { position };
            }
        }
    });
    assert_fails!(
        drain_feed(store.read_log_from(last_without.next())),
        Error::NeedsSnapshot { .. }
    );
}
