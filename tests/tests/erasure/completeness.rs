//! A scan finds every canary; after forgets and a purge, it finds exactly the others.

use std::thread;

use applyonce::{Builder, State, Store};
use applyonce_tests::{Engine, TestStore, apply_new, on_each_engine};

use crate::canary::{self, Canaries, Canary, Search, assert_same};
use crate::workload::{ErasureWorkload, find_readable};
use crate::{count_pending_forgets, make_scannable, put};

on_each_engine!(a_purge_erases_what_was_forgotten_and_nothing_else);

fn a_purge_erases_what_was_forgotten_and_nothing_else(engine: Engine) {
    check_purge_completeness(
        engine,
        move |builder| make_scannable(engine, builder),
        canary::find_in_file,
    );
}

/// Runs as many seeds as `APPLYONCE_ERASURE_SEEDS` says, or a few.
pub fn check_purge_completeness(
    engine: Engine,
    configure: impl Fn(Builder) -> Builder + Copy + Send + Sync + 'static,
    search: Search,
) {
    let seeds = std::env::var("APPLYONCE_ERASURE_SEEDS").map_or(3, |count| count.parse().unwrap());
    let mut fills = 0;
    for seed in 0..seeds {
        let (buffer_bytes, segment_bytes) = [(64 << 20, 32 << 20), (256 << 10, 64 << 10)][seed % 2];
        let node = engine.open_with(move |builder| {
            configure(builder).buffer_bytes(buffer_bytes).segment_bytes(segment_bytes)
        });
        let mut workload = ErasureWorkload::new(seed as u64, 30, 1 << 20);
        workload.random.shuffle(&mut workload.writes);
        workload.apply_writes(&node);
        fills += workload.fill_stubs(&node);
        check_workload(node, &workload, search, seed);
    }
    assert!(fills > 0);
}

fn check_workload(mut node: TestStore, workload: &ErasureWorkload, search: Search, seed: usize) {
    node.checkpoint().unwrap();
    // The gaps of LMDB's pages hold fragments of earlier pages of the same file, and the halves of
    // two live canaries can meet there as one that was never written.
    let find_written =
        |node: &TestStore, written: &Canaries| &canary::find_on_disk_by(node, search) & written;
    assert_same(
        &find_written(&node, &workload.all_canaries()),
        &workload.all_canaries(),
        format!("seed {seed}, planted"),
    );
    let unseen = &find_readable(&node) - &canary::find_in_engine(&node, search);
    assert!(unseen.is_empty(), "seed {seed}: the scan of the engine misses {unseen:?}");

    apply_new(&node, &workload.forgets);
    let readable_before = find_readable(&node);
    assert!(readable_before.is_disjoint(&workload.expected_erased()), "seed {seed}");
    let concurrent_canaries = purge_while_busy(&node);
    assert_eq!(count_pending_forgets(&node), 0);

    for stage in ["purged", "reopened"] {
        let context = format!("seed {seed}, {stage}");
        let found = find_written(&node, &(&workload.all_canaries() | &concurrent_canaries));
        assert_same(&found, &(&workload.expected_retained() | &concurrent_canaries), &context);
        assert_same(&find_readable(&node), &(&readable_before | &concurrent_canaries), &context);
        node.reopen();
    }
}

/// Commits, checkpoints and reads until the purge has ended. Returns the canaries that it wrote.
fn purge_while_busy(store: &Store) -> Canaries {
    thread::scope(|scope| {
        let purge = scope.spawn(|| store.purge().unwrap());
        let mut written = Canaries::new();
        for number in 1..100_000 {
            // On both sides of the workload's keys, so before and behind the copy.
            let key = format!("{}{number}", ["a", "z"][number as usize % 2]);
            let canary = Canary::text(900_000 + number);
            apply_new(store, &[put(number.into(), &key, canary)]);
            written.insert(canary);
            if number % 4 == 0 {
                store.checkpoint().unwrap();
            }
            assert_eq!(store.get("t", &key).unwrap().state(), State::Live);
            if purge.is_finished() {
                break;
            }
        }
        assert_eq!(purge.join().unwrap().len(), 1);
        written
    })
}
