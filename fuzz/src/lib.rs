//! Shared by the fuzz targets: corpus seeds, and a sequence of calls on a store.

use std::alloc::System;
use std::path::Path;
use std::{fs, io};

use applyonce::{Builder, Lmdb, Receipts, Store, Transaction, Version};
use applyonce_tests::{Engine, TestStore, index, stream};
use cap::Cap;
use fastrand::Rng;

/// An allocation that takes the heap past this aborts, which counts as a finding. libFuzzer's own
/// limit works only under a sanitizer.
#[global_allocator]
static HEAP: Cap<System> = Cap::new(System, 64 << 20);

/// Adds inputs to a target's corpus. libFuzzer reads that only after a target's `init`.
pub fn write_seeds(target: &str, inputs: impl IntoIterator<Item = Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus).unwrap();
    for (number, input) in inputs.into_iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), input).unwrap();
    }
}

/// A few transactions that collide with those of any other seed.
pub fn generate_transactions(seed: u64) -> Vec<Transaction> {
    stream::generate(&mut Rng::with_seed(seed), "t", 6)
}

/// Settings under which a store opens quickly, and runs no background maintenance.
pub fn set_small_sizes(builder: Builder) -> Builder {
    let engine = Lmdb::default().initial_map_bytes(1 << 20).max_readers(64);
    builder.engine(engine).buffer_bytes(1 << 20).segment_bytes(200).manual_maintenance()
}

/// A store with a hook that has applied [`generate_transactions`].
pub fn open_sample_store(seed: u64) -> TestStore {
    let node = Engine::Lmdb.open_with(|builder| index::install(set_small_sizes(builder)));
    generate_transactions(seed).iter().for_each(|transaction| _ = node.apply(transaction).unwrap());
    node.save_cursor("reader", 2.into()).unwrap();
    node
}

/// Concatenates `chunks`, each prefixed with its 16-bit length.
pub fn join_chunks(chunks: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    let framed = |chunk: &[u8]| [&(chunk.len() as u16).to_le_bytes(), chunk].concat();
    chunks.into_iter().flat_map(|chunk| framed(chunk.as_ref())).collect()
}

/// Undoes [`join_chunks`], and takes any input.
pub fn split_chunks(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = input.split_first_chunk()?;
        let chunk;
        (chunk, input) = rest.split_at(rest.len().min(u16::from_le_bytes(*length).into()));
        Some(chunk)
    })
}

/// Reads, writes and maintains a store that may hold anything. Any call may fail; none may panic.
pub fn exercise_store(store: &Store) {
    let view = store.view();
    view.records().flatten().for_each(|record| _ = format!("{record:?} {:?}", record.fields()));
    for forget in view.forgets().map_while(Result::ok) {
        _ = view
            .certificate(&forget.table, &forget.key)
            .map(|found| found.map(|certificate| certificate.to_string()));
    }
    _ = (view.digest(), store.status(), store.backup("backup", io::sink()));
    _ = store.read_missing(&Receipts::default()).map(Iterator::count);
    _ = store.apply_batch(&generate_transactions(0));
    _ = store.write(|draft| draft.add("t", "k", "n", 1));
    _ = store.advance_horizon(Version(8));
    _ = (store.maintain(), store.purge());
}
