//! The disk space of a cache table that takes ten times its budget in writes.

use std::fs;
use std::path::Path;

use applyonce::{Retention, TableOptions, Transaction, fields};
use applyonce_tests::{Engine, TestStore, apply_new, on_each_engine, wait_until};
use fastrand::Rng;

on_each_engine!(
    small_rows_in_key_order_stay_within_twice_the_budget,
    small_rows_in_random_order_stay_within_twice_the_budget,
    rows_just_over_a_page_stay_within_twice_the_budget,
    rows_of_mixed_sizes_stay_within_twice_the_budget,
    large_values_count_and_their_files_are_deleted,
    change_images_stay_within_their_retention,
);

const BUDGET_BYTES: usize = 1 << 20;
/// The key and row of a stub.
const STUB_BYTES: usize = 50;
const BATCH_BYTES: usize = 128 << 10;

/// The size of the files of the store, without its log.
fn measure_disk(directory: &Path) -> usize {
    let mut bytes = 0;
    // RocksDB deletes files at any time.
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let Ok(metadata) = entry.metadata() else { continue };
        let name = entry.file_name();
        bytes += match name.to_str().unwrap() {
            // RocksDB's `LOG` is text about its compactions.
            "log" | "LOG" => 0,
            _ if metadata.is_dir() => measure_disk(&entry.path()),
            _ => metadata.len() as usize,
        };
    }
    bytes
}

fn open_cache(engine: Engine, options: TableOptions) -> TestStore {
    let options = options.cache().budget_bytes(BUDGET_BYTES as u64);
    let retention = Retention { bytes: 1 << 20, cap_bytes: 1 << 20 };
    engine.open_with(move |builder| {
        builder
            .buffer_bytes(4 * BUDGET_BYTES)
            .retention(retention)
            .segment_bytes(64 << 10)
            .table("t", options.clone())
    })
}

/// Writes ten budgets of incompressible values, and calls `after_batch` with the number of records.
fn write_records(
    store: &TestStore,
    mut draw_record: impl FnMut(&mut Rng, u64) -> (u64, usize),
    mut after_batch: impl FnMut(usize),
) {
    let mut rng = Rng::with_seed(1);
    let (mut record_count, mut written_bytes) = (0, 0);
    while written_bytes < 10 * BUDGET_BYTES {
        let mut batch = Vec::new();
        let batch_end = written_bytes + BATCH_BYTES;
        while written_bytes < batch_end {
            record_count += 1;
            let (key, value_bytes) = draw_record(&mut rng, record_count);
            let mut value = vec![0; value_bytes];
            rng.fill(&mut value);
            let fields = fields! { "body": value };
            batch.push(Transaction::new("x", record_count).put("t", key.to_be_bytes(), fields));
            written_bytes += value_bytes;
        }
        apply_new(store, &batch);
        after_batch(record_count as usize);
    }
}

fn assert_disk_is_bounded(engine: Engine, draw_record: impl FnMut(&mut Rng, u64) -> (u64, usize)) {
    let store = open_cache(engine, TableOptions::new());
    let empty_bytes = measure_disk(store.path());
    // LMDB merges a page only once it is under a quarter full, and a compaction holds two copies.
    let stub_bytes = STUB_BYTES * if engine == Engine::Lmdb { 5 } else { 2 };
    let mut peak_bytes = 0;
    write_records(&store, draw_record, |record_count| {
        let other_bytes = empty_bytes + record_count * stub_bytes;
        let measure_cache = || measure_disk(store.path()).saturating_sub(other_bytes);
        peak_bytes = peak_bytes.max(measure_cache());
        // LMDB's file never shrinks. RocksDB deletes a compaction's input on a thread of its own.
        wait_until("the disk is within twice the budget", || match measure_cache() {
            bytes if bytes <= 2 * BUDGET_BYTES => Ok(()),
            bytes => Err(bytes),
        });
        let used_bytes = store.status().unwrap().caches[0].used_bytes as usize;
        assert!(used_bytes <= BUDGET_BYTES, "{used_bytes} bytes are cached");
    });
    let ratio = peak_bytes as f64 / BUDGET_BYTES as f64;
    println!("{engine:?}: the peak is {ratio:.2} times the budget");

    let records = store.view().scan("t").map(Result::unwrap);
    let cached_bytes: usize =
        records.filter_map(|record| Some(record.field("body")?.as_bytes()?.len())).sum();
    assert!((BUDGET_BYTES * 2 / 5..=BUDGET_BYTES).contains(&cached_bytes), "{cached_bytes}");
}

fn small_rows_in_key_order_stay_within_twice_the_budget(engine: Engine) {
    assert_disk_is_bounded(engine, |_, number| (number, 1500));
}

fn small_rows_in_random_order_stay_within_twice_the_budget(engine: Engine) {
    assert_disk_is_bounded(engine, |rng, _| (rng.u64(..), 1000));
}

fn rows_just_over_a_page_stay_within_twice_the_budget(engine: Engine) {
    assert_disk_is_bounded(engine, |rng, _| (rng.u64(..), 4096));
}

fn rows_of_mixed_sizes_stay_within_twice_the_budget(engine: Engine) {
    assert_disk_is_bounded(engine, |rng, _| (rng.u64(..500), rng.usize(100..20_000)));
}

fn change_images_stay_within_their_retention(engine: Engine) {
    let store = open_cache(engine, TableOptions::new().capture_changes());
    write_records(&store, |_, number| (number, 16_000), |_| store.maintain().unwrap());
    let max_bytes = 2 * (BUDGET_BYTES + (1 << 20)) + 4 * BATCH_BYTES;
    wait_until("the disk is within its bound", || measure_disk(store.path()) <= max_bytes);
}

fn large_values_count_and_their_files_are_deleted(engine: Engine) {
    let store = open_cache(engine, TableOptions::new());
    write_records(&store, |_, number| (number, 300_000), |_| {});
    assert_eq!(store.status().unwrap().caches[0].record_count, 3);
    // The log retains the newest values, which are also the cached ones.
    wait_until("the files are deleted", || measure_disk(store.path()) <= 2 * BUDGET_BYTES);
}
