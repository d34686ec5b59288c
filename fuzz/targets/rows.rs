//! Transactions applied to a real store, after rows that are injected into its engine.
#![no_main]

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use applyonce::engine::{Direction, Driver, KeyRange};
use applyonce::{Lmdb, Store, Versions};
use applyonce_fuzz::{
    exercise_store, generate_transactions, join_chunks, open_sample_store, set_small_sizes,
    split_chunks, write_seeds,
};
use applyonce_tests::{create_temp_directory, index};

libfuzzer_sys::fuzz_target!(init: write_corpus(), |input: &[u8]| run_store(input));

fn run_store(chunks: &[u8]) {
    let directory = create_temp_directory();
    let builder =
        index::install(set_small_sizes(Store::builder(&directory))).versions(Versions::Sequence);
    let mut chunks = split_chunks(chunks);
    let mut injected = split_chunks(chunks.next().unwrap_or_default());
    let row = || Some((injected.next()?.to_vec(), Some(injected.next()?.to_vec())));
    let rows: BTreeMap<_, _> = std::iter::from_fn(row).collect();
    if !rows.is_empty() {
        drop(builder.clone().open().unwrap());
        _ = Lmdb::default().open(&directory.path().join("engine-1")).unwrap().write(&rows);
    }
    let Ok(store) = builder.open() else { return assert!(!rows.is_empty()) };
    let encoded: Vec<_> = chunks.collect();
    let outcomes = store.apply_batch(&encoded);
    if rows.is_empty() {
        for (encoded, _) in encoded.iter().zip(outcomes).filter(|(_, outcome)| outcome.is_ok()) {
            assert!(!store.apply(encoded).is_ok_and(|again| again.is_applied()));
        }
        index::assert_matches_records(&store);
    }
    exercise_store(&store);
    let report = store.verify();
    assert!(!rows.is_empty() || report.as_ref().unwrap().is_consistent(), "{report:?}");
}

fn write_corpus() {
    let inputs = (0..12).map(|seed| {
        let rows = if seed % 2 == 0 { Vec::new() } else { read_stored_rows(seed) };
        [join_chunks([rows]), join_chunks(generate_transactions(seed + 1))].concat()
    });
    write_seeds("rows", inputs);
}

/// Without the progress row, which would be ahead of the target's empty log.
fn read_stored_rows(seed: u64) -> Vec<u8> {
    let mut node = open_sample_store(seed);
    let mut rows = Vec::new();
    node.write(|draft| draft.forget("t", "gone", "request", "basis")).unwrap();
    node.close_store();
    let engine = Lmdb::default().open(&node.path().join("engine-1")).unwrap();
    let mut keep = |key: &[u8], value: &[u8]| {
        if key[0] != b'h' && !key.starts_with(b"oq") {
            rows.extend([key.to_vec(), value.to_vec()]);
        }
        ControlFlow::Continue(())
    };
    engine.snapshot().unwrap().scan(&KeyRange::default(), Direction::Forward, &mut keep).unwrap();
    join_chunks(rows)
}
