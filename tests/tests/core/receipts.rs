//! Receipts stay exact however sparse the log keys are.

use applyonce::{LogKey, Store, Transaction};
use applyonce_tests::{Engine, apply_duplicates, apply_new, on_each_engine};

on_each_engine!(
    prev_joins_sparse_keys_into_one_interval,
    receipts_beyond_the_cache_are_found_and_joined,
    more_origins_than_the_cache_holds_keep_their_receipts,
);

fn build_empty_transactions(log_keys: impl IntoIterator<Item = u64>) -> Vec<Transaction> {
    log_keys.into_iter().map(|log_key| Transaction::new("a", log_key)).collect()
}

fn list_intervals(store: &Store) -> Vec<(u64, u64)> {
    let receipts = store.view().receipts().unwrap();
    receipts.iter().map(|(_, keys)| (keys.start().0, keys.end().0)).collect()
}

fn prev_joins_sparse_keys_into_one_interval(engine: Engine) {
    let node = engine.open();
    let link = |prev, log_key| Transaction::new("a", log_key).prev(prev);
    apply_new(&node, &[link(200, 3000), link(0, 10)]);
    assert_eq!(list_intervals(&node), [(1, 10), (201, 3000)]);
    apply_new(&node, &[link(10, 200)]);
    assert_eq!(list_intervals(&node), [(1, 3000)]);
}

fn receipts_beyond_the_cache_are_found_and_joined(engine: Engine) {
    // A reopened store caches only an origin's newest intervals.
    const LAST: u64 = 10_001;
    let mut node = engine.open();
    let odd = build_empty_transactions((1..=LAST).step_by(2));
    apply_new(&node, &odd);
    node.reopen();
    // Another encoding does not match the logged bytes, so the receipts must detect the duplicate.
    apply_duplicates(
        &node,
        &Vec::from_iter(odd.iter().map(|original| original.clone().version(1))),
    );
    assert_eq!(list_intervals(&node).len(), odd.len());

    let mut even = build_empty_transactions((2..LAST).step_by(2));
    fastrand::Rng::with_seed(1).shuffle(&mut even);
    for part in even.chunks(2000) {
        apply_new(&node, part);
        apply_duplicates(&node, part);
        node.crash();
    }
    assert_eq!(list_intervals(&node), [(1, LAST)]);
    apply_duplicates(&node, &build_empty_transactions(1..=LAST));
    apply_new(&node, &build_empty_transactions([LAST + 1]));
}

fn more_origins_than_the_cache_holds_keep_their_receipts(engine: Engine) {
    const ORIGINS: usize = 17_000;
    let node = engine.open();
    let from_each = |log_key: u64| {
        Vec::from_iter((0..ORIGINS).map(|origin| Transaction::new(&origin.to_string(), log_key)))
    };
    apply_new(&node, &from_each(1));
    apply_new(&node, &from_each(2)[..100]);
    apply_duplicates(&node, &from_each(1)[..100]);
    let receipts = node.view().receipts().unwrap();
    assert_eq!(receipts.iter().count(), ORIGINS);
    assert!(
        receipts.covers("99", &(LogKey(1)..=LogKey(2))) && !receipts.contains("100", LogKey(2))
    );
}
