//! Commits from many threads, pipelined and awaited.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use applyonce::{Error, Store};
use applyonce_tests::model::Model;
use applyonce_tests::{
    Engine, block_on, get_integer, index, on_each_engine, read_transactions, set_tiny_sizes, stream,
};
use fastrand::Rng;

use crate::{put, puts};

on_each_engine!(
    racing_deliveries_apply_each_transaction_once,
    readers_never_see_half_a_transaction,
    pipelined_commits_keep_their_order,
    closing_during_commits_keeps_every_acknowledged_one,
);

fn racing_deliveries_apply_each_transaction_once(engine: Engine) {
    let mut node = engine.open_with(|builder| index::install(set_tiny_sizes(builder)));
    let stream = stream::generate(&mut Rng::with_seed(1), "t", 300);
    let deliver = |seed: u64| {
        let deliveries = stream::deliveries(&mut Rng::with_seed(seed), &stream);
        let commit = |batch: &[_]| match seed % 3 {
            0 => node.apply_batch(batch),
            1 => node.submit_batch(batch).wait(),
            _ => block_on(node.submit_batch(batch)),
        };
        let outcomes = deliveries.chunks(3).flat_map(commit).map(Result::unwrap);
        outcomes.filter(|outcome| outcome.is_applied()).count()
    };
    let applied: usize = thread::scope(|scope| {
        let threads = Vec::from_iter((0..6).map(|seed| scope.spawn(move || deliver(seed))));
        threads.into_iter().map(|thread| thread.join().unwrap()).sum()
    });
    assert_eq!(applied, stream.len());
    node.crash();
    Model::of(&stream).assert_matches(&node);
    index::assert_matches_records(&node);
}

fn readers_never_see_half_a_transaction(engine: Engine) {
    let node = engine.open_with(set_tiny_sizes);
    let is_done = AtomicBool::new(false);
    let transfer = || {
        node.write(|tx| {
            let moved = get_integer(tx.get("t", "to"), "v").unwrap_or(0) + 1;
            tx.put("t", "to", applyonce::fields! { "v": moved })?;
            tx.add("t", "from", "v", -1)
        })
    };
    let read = || {
        let mut latest = 0;
        while !is_done.load(Ordering::Relaxed) {
            let view = node.view();
            assert_eq!(
                view.scan("t").map(|record| get_integer(record, "v").unwrap()).sum::<i64>(),
                0
            );
            let moved = get_integer(view.get("t", "to"), "v").unwrap_or(0);
            assert!(moved >= std::mem::replace(&mut latest, moved));
            thread::yield_now();
        }
    };
    thread::scope(|scope| {
        scope.spawn(read);
        let writers = [(); 4].map(|()| scope.spawn(|| (0..100).all(|_| transfer().is_ok())));
        let results = writers.map(|writer| writer.join());
        is_done.store(true, Ordering::Relaxed);
        assert!(results.into_iter().all(Result::unwrap));
    });
    assert_eq!(get_integer(node.get("t", "to"), "v"), Some(400));
}

fn pipelined_commits_keep_their_order(engine: Engine) {
    let mut node = engine.open();
    let pending = Vec::from_iter(puts(1..100).iter().map(|transaction| node.submit(transaction)));
    let local = node.submit_write(|tx| tx.delete("t", "k").map(|()| "result"));
    assert_eq!(block_on(local).unwrap().value, "result");
    assert!(pending.iter().all(|commit| commit.is_ready()));
    assert!(pending.into_iter().all(|commit| block_on(commit).unwrap().is_applied()));
    node.crash();
    assert_eq!(read_transactions(&node)[..99], puts(1..100));
}

fn closing_during_commits_keeps_every_acknowledged_one(engine: Engine) {
    let mut node = engine.open_with(set_tiny_sizes);
    let feed = &mut node.subscribe();
    let writers = ["a", "b", "c"].map(|origin| {
        let store = Store::clone(&node);
        thread::spawn(move || {
            let is_acknowledged = |log_key: &u64| match store.apply(put(origin, *log_key, "k", 1)) {
                Err(Error::Closed) => false,
                result => result.unwrap().is_applied(),
            };
            (1..).take_while(is_acknowledged).count()
        })
    });
    for _ in 0..100 {
        feed.recv().unwrap();
    }
    node.reopen();
    let acknowledged: usize = writers.into_iter().map(|writer| writer.join().unwrap()).sum();
    assert_eq!(read_transactions(&node).len(), acknowledged);
}
