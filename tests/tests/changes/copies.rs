//! A copy that is kept from the feed equals the store.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;

use applyonce::{Receipts, TableOptions, Transaction, fields};
use applyonce_tests::transactions::{add, put, puts};
use applyonce_tests::{
    ChangeCopy, Engine, apply_new, get_seeds, on_each_engine, set_tiny_sizes, stream, tables,
};
use fastrand::Rng;

use crate::gate::{Call, Gate};
use crate::{configure, drain, open};

on_each_engine!(
    a_copy_survives_random_streams_purges_and_crashes,
    a_copy_follows_an_import_and_an_oversized_truncate,
    a_copy_starts_without_a_gap_during_commits,
    a_copy_follows_expiry_and_a_late_renewal,
    a_copy_never_sees_a_commit_whose_sync_failed,
);

fn a_copy_survives_random_streams_purges_and_crashes(engine: Engine) {
    for seed in get_seeds(engine, 12, 3) {
        println!("seed {seed}");
        let rng = &mut Rng::with_seed(seed);
        let is_tiny = rng.bool();
        let clock = Arc::new(AtomicU64::new(0));
        let store_clock = Arc::clone(&clock);
        let mut store = engine.open_with(move |builder| {
            let clock = Arc::clone(&store_clock);
            let mut builder = configure(builder).clock(move || clock.load(Ordering::SeqCst));
            let plain = ("t\0".to_owned(), TableOptions::new());
            for (table, options) in tables::get_options("t").into_iter().chain([plain]) {
                builder = builder.table(&table, options.capture_changes());
            }
            if is_tiny { set_tiny_sizes(builder) } else { builder }
        });
        // The lagging copy reads images that forgets have erased in the meantime.
        let mut copy = ChangeCopy::new(&store);
        let mut lagging_copy = ChangeCopy::new(&store);
        let transactions = stream::generate(rng, "t", 100);
        for batch in stream::deliveries(rng, &transactions).chunks(6) {
            for result in store.apply_batch(batch) {
                result.unwrap();
            }
            match rng.u8(..12) {
                0 => store.crash(),
                1 => store.reopen(),
                2 => drop(store.purge().unwrap()),
                3 => lagging_copy.assert_matches(&store),
                4..8 => store.maintain().unwrap(),
                _ => clock.store(rng.u64(..100), Ordering::SeqCst),
            }
            copy.assert_matches(&store);
        }
        lagging_copy.assert_matches(&store);
        assert_eq!(store.verify().unwrap().problems, []);
    }
}

fn a_copy_follows_an_import_and_an_oversized_truncate(engine: Engine) {
    let mut store = engine.open_with(|builder| configure(builder).buffer_bytes(1 << 20));
    apply_new(&store, &puts(1..10));
    let mut copy = ChangeCopy::new(&store);
    let mut import = store.import("load").unwrap();
    for key in 5..3000 {
        let stamped = Transaction::new("old", 1).version(100);
        let fields = fields! { "body": "x".repeat(1000) };
        import.add(&stamped.put("t", format!("{key:06}"), fields)).unwrap();
    }
    import.finish(&Receipts::default()).unwrap();
    store.crash();
    copy.assert_matches(&store);

    let truncate = Transaction::new("b", 200).truncate("t").put("t", "kept", fields! { "v": 1 });
    apply_new(&store, std::slice::from_ref(&truncate));
    assert!(store.status().unwrap().buffered_bytes < 1 << 20);
    store.crash();
    let feed = store.changes().read_from(copy.position()).unwrap();
    let batches: Vec<_> = feed.map(Result::unwrap).collect();
    assert_eq!(batches.iter().map(|batch| batch.changes.len()).sum::<usize>(), 3000);
    let (last, earlier) = batches.split_last().unwrap();
    assert!(last.ends_transaction && earlier.len() >= 2);
    assert!(earlier.iter().all(|batch| !batch.ends_transaction));
    assert!(batches.iter().all(|batch| batch.identity == Some(truncate.identity())));

    apply_new(&store, &[put("b", 201, "after", 1)]);
    copy.assert_matches(&store);
}

fn a_copy_starts_without_a_gap_during_commits(engine: Engine) {
    let store = open(engine);
    let is_done = AtomicBool::new(false);
    let copies = thread::scope(|scope| {
        scope.spawn(|| {
            for log_key in (1..2000).take_while(|_| !is_done.load(Ordering::SeqCst)) {
                store.apply(add("a", log_key, "k", 1)).unwrap();
            }
        });
        let copies = Vec::from_iter((0..30).map(|_| ChangeCopy::new(&store)));
        is_done.store(true, Ordering::SeqCst);
        copies
    });
    for mut copy in copies {
        copy.assert_matches(&store);
    }
}

fn a_copy_follows_expiry_and_a_late_renewal(engine: Engine) {
    let clock = Arc::new(AtomicU64::new(0));
    let store_clock = Arc::clone(&clock);
    let store = engine.open_with(move |builder| {
        let clock = Arc::clone(&store_clock);
        configure(builder).clock(move || clock.load(Ordering::SeqCst))
    });
    apply_new(&store, &[Transaction::new("a", 10).put_expiring("t", "k", fields! { "v": 1 }, 100)]);
    clock.store(100, Ordering::SeqCst);
    assert!(!store.get("t", "k").unwrap().exists());
    let (view, mut feed) = store.changes().subscribe_with_view().unwrap();
    assert!(view.get("t", "k").unwrap().exists(), "the feed has yet to report the expiry");

    store.maintain().unwrap();
    let batch = feed.recv().unwrap();
    assert_eq!((crate::describe_batch(&batch).as_str(), batch.identity), ("k: 1 -> expired", None));
    assert_eq!(store.changes().subscribe_with_view().unwrap().0.scan("t").count(), 0);
    apply_new(&store, &[Transaction::new("b", 50).set_expiry("t", "k", 200)]);
    assert_eq!(drain(&mut feed), ["k: expired -> 1"]);
}

fn a_copy_never_sees_a_commit_whose_sync_failed(engine: Engine) {
    let gate = Gate::default();
    let mut store = gate.open_store(engine);
    let mut copy = ChangeCopy::new(&store);
    let mut feed = store.changes().subscribe().unwrap();
    apply_new(&store, &[add("a", 1, "k", 1)]);
    gate.set_failing_call(Some(Call::LogSync));
    assert!(store.apply(add("a", 2, "k", 10)).is_err());
    assert_eq!(drain(&mut feed), ["k: absent -> 1"]);

    gate.set_failing_call(None);
    apply_new(&store, &[add("a", 3, "k", 100)]);
    assert_eq!(drain(&mut feed), ["k: 1 -> 101"]);
    store.crash();
    copy.assert_matches(&store);
}
