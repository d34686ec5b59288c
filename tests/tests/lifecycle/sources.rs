//! Ordered sources.

use applyonce::{Error, Source};
use applyonce_tests::{Engine, apply_new, assert_fails, on_each_engine, read_transactions};

use crate::*;

on_each_engine!(
    prev_is_filled_in_and_the_watermark_survives_a_crash,
    the_first_failure_stops_a_source,
    a_closure_runs_only_for_a_new_identity_and_may_write_nothing,
    a_source_does_not_skip_what_a_replace_removed,
    the_horizon_follows_versions_that_are_log_keys_or_said_to_rise,
    an_origin_that_is_no_source_stops_the_automatic_horizon,
);

fn prev_is_filled_in_and_the_watermark_survives_a_crash(engine: Engine) {
    let mut store = engine.open();
    let mut source = store.source("a").unwrap();
    assert_eq!(source.watermark().unwrap(), LogKey(0));
    source.submit_batch(&puts([10, 25, 70])).unwrap();
    wait_until("the batch is durable", || source.watermark().unwrap() == LogKey(70));

    store.crash();
    let mut source = store.source("a").unwrap();
    assert_eq!(source.watermark().unwrap(), LogKey(70));
    let outcomes = source.submit_batch(&puts([25, 70, 90])).unwrap();
    assert_eq!(
        Vec::from_iter(outcomes.iter().map(|outcome| outcome.is_applied())),
        [false, false, true]
    );
    assert_eq!(
        (source.flush().unwrap(), get_receipts(&store)),
        (LogKey(90), build_receipts("a", 90))
    );
    let prevs: Vec<_> = read_transactions(&store)
        .iter()
        .map(|transaction| transaction.header().prev.unwrap().0)
        .collect();
    assert_eq!(prevs, [0, 10, 25, 70]);
    assert_fails!(source.submit(&puts([80])[0]), Error::IdentityConflict { .. });
}

fn the_first_failure_stops_a_source(engine: Engine) {
    let store = engine.open();
    let mut source = store.source("a").unwrap();
    let batch = [put("a", 1, "k", 1), put("a", 2, "", 2), put("a", 3, "k", 3)];
    assert_fails!(source.submit_batch(&batch), Error::Invalid(_));
    assert_fails!(source.submit(&batch[2]), Error::Invalid(_));
    assert_eq!((source.flush().unwrap(), get_value(&store, "k")), (LogKey(1), Some(1)));

    let mut source = store.source("a").unwrap();
    assert!(source.submit(&put("a", 2, "k", 2)).unwrap().is_applied());
    assert_fails!(source.submit(&put("b", 3, "k", 3)), Error::Mismatch { .. });
}

fn a_closure_runs_only_for_a_new_identity_and_may_write_nothing(engine: Engine) {
    let mut store = engine.open();
    apply_new(&store, &[put("b", 1, "k", 1)]);
    let run = |store: &Store| {
        let mut source = store.source("raft").unwrap();
        let mut calls = 0;
        for index in [2, 3, 2, 3] {
            let double = |tx: &mut applyonce::Draft| {
                calls += 1;
                let old = applyonce_tests::get_integer(tx.get("t", "k"), "v").unwrap();
                tx.set_metadata("last", Some(&[index]))?;
                tx.put("t", "k", fields! { "v": 2 * old })
            };
            source.submit_with(u64::from(index), double).unwrap();
        }
        source.submit_with(4, |_| Ok(())).unwrap();
        assert_eq!(source.flush().unwrap(), LogKey(4));
        calls
    };
    assert_eq!(run(&store), 2);
    store.crash();
    let installed = get_other_engine(engine).open();
    merge_snapshot(&store, &installed);
    for store in [&store, &installed] {
        assert_eq!((run(store), get_value(store, "k")), (0, Some(4)));
        assert_eq!(store.view().metadata("last").unwrap(), Some(vec![3]));
    }
}

fn a_source_does_not_skip_what_a_replace_removed(engine: Engine) {
    let store = engine.open_with(Builder::manual_maintenance);
    let mut source = store.source("a").unwrap();
    source.submit_batch(&puts([1])).unwrap();
    source.flush().unwrap();
    let old = take_snapshot(&store);
    source.submit_batch(&puts([2])).unwrap();
    store.install(old.as_slice(), InstallMode::Replace).unwrap();
    assert_fails!(source.submit_batch(&puts([3])), Error::SourceAhead(_));
    assert_eq!(source.watermark().unwrap(), LogKey(1));
}

fn the_horizon_follows_versions_that_are_log_keys_or_said_to_rise(engine: Engine) {
    let horizon_after = |configure: fn(Source) -> Source, transaction| {
        let store = engine.open();
        let mut source = configure(store.source("a").unwrap());
        source.submit(&transaction).unwrap();
        store.write(|tx| tx.delete("t", "local")).unwrap();
        store.maintain().unwrap();
        get_horizon(&store)
    };
    let plain = || delete("a", 5, "k");
    assert_eq!(horizon_after(|source| source, plain()), Some(5));
    assert_eq!(horizon_after(|source| source, plain().version(50)), None);
    assert_eq!(horizon_after(|source| source, Transaction::new("a", 5).version(2)), None);
    assert_eq!(horizon_after(Source::with_rising_versions, plain().version(50)), Some(49));
    assert_eq!(horizon_after(Source::without_horizon, plain()), None);
}

fn an_origin_that_is_no_source_stops_the_automatic_horizon(engine: Engine) {
    let store = engine.open();
    apply_new(&store, &[put("peer", 1, "j", 1)]);
    store.source("a").unwrap().submit(&delete("a", 5, "k")).unwrap();
    store.maintain().unwrap();
    assert_eq!(get_horizon(&store), None);
}
