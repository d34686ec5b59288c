//! Peak resident memory, measured by the kernel.

use std::fs;

use applyonce::engine::{Batch, Result, VisitChange, WriteBuffer};
use applyonce::{Transaction, fields};
use applyonce_tests::{Engine, on_each_engine};

use crate::child::{read_memory_bytes, run_in_child};
use crate::{MIB, create_driver, generate_bytes};

const TRANSACTION_BYTES: usize = 252 * MIB;

on_each_engine!(
    the_buffer_and_the_engine_hold_one_copy_of_a_large_commit,
    a_transaction_of_many_values_needs_less_than_three_times_its_size,
    a_transaction_of_the_largest_values_needs_less_than_three_times_its_size,
);

/// The peak increase of resident memory while `work` runs.
fn measure_peak_growth_bytes(work: impl FnOnce()) -> usize {
    fs::write("/proc/self/clear_refs", "5").unwrap();
    let initial_bytes = read_memory_bytes("VmRSS");
    work();
    let growth_bytes = read_memory_bytes("VmHWM") - initial_bytes;
    eprintln!("peak growth: {} MiB", growth_bytes / MIB);
    growth_bytes
}

fn the_buffer_and_the_engine_hold_one_copy_of_a_large_commit(engine: Engine) {
    run_in_child("true", |directory| {
        let engine = create_driver(engine).open(directory).unwrap();
        let (buffer, mut writer) = WriteBuffer::open(engine, 128 * MIB).unwrap();
        let value = generate_bytes(1, MIB);
        let initial_bytes = read_memory_bytes("RssAnon");
        let growth_bytes = measure_peak_growth_bytes(|| {
            for index in 0..TRANSACTION_BYTES / MIB {
                writer.set(&index.to_be_bytes(), Some(&value)).unwrap();
            }
            writer.freeze().unwrap();
            buffer.wait_for_checkpoint().unwrap();
        });
        assert!(growth_bytes < TRANSACTION_BYTES + 32 * MIB);
        let retained_bytes = read_memory_bytes("RssAnon").saturating_sub(initial_bytes);
        assert!(retained_bytes < 32 * MIB, "{retained_bytes} bytes outlast the checkpoint");
    });
}

/// Measures a commit and its checkpoint. The figure includes the caller's copy of the transaction.
fn check_transaction_peak(engine: Engine, value_bytes: usize) {
    run_in_child("true", |directory| {
        let store = engine.builder(directory).open().unwrap();
        let growth_bytes = measure_peak_growth_bytes(|| {
            let mut transaction = Transaction::new("a", 1);
            for index in 0..TRANSACTION_BYTES / value_bytes {
                let value = generate_bytes(index as u64, value_bytes);
                transaction = transaction.put("t", index.to_string(), fields! { "v": &value[..] });
            }
            assert!(store.apply(&transaction).unwrap().is_applied());
            store.checkpoint().unwrap();
        });
        assert!(growth_bytes < 3 * TRANSACTION_BYTES);
        let record = store.get("t", "3").unwrap();
        assert!(record.field("v").unwrap().as_bytes().unwrap() == generate_bytes(3, value_bytes));
    });
}

fn a_transaction_of_many_values_needs_less_than_three_times_its_size(engine: Engine) {
    check_transaction_peak(engine, MIB);
}

fn a_transaction_of_the_largest_values_needs_less_than_three_times_its_size(engine: Engine) {
    check_transaction_peak(engine, 63 * MIB);
}

/// Rows that fill a page for every three, generated as they are written.
struct GeneratedRows {
    row_count: u32,
}

impl Batch for GeneratedRows {
    fn for_each(&self, visit: &mut VisitChange) -> Result<()> {
        (0..self.row_count).try_for_each(|index| visit(&index.to_be_bytes(), Some(&[7; 1200])))
    }
}

/// Left to itself, LMDB holds 512 MiB of dirty pages.
#[test]
fn lmdb_writes_a_batch_of_small_rows_in_bounded_memory() {
    run_in_child("true", |directory| {
        let mut engine = create_driver(Engine::Lmdb).open(directory).unwrap();
        let initial_bytes = read_memory_bytes("RssAnon");
        engine.write(&GeneratedRows { row_count: 120_000 }).unwrap();
        // LMDB keeps its page buffers for reuse, so what it retains is its peak.
        let growth_bytes = read_memory_bytes("RssAnon") - initial_bytes;
        assert!(growth_bytes < 48 * MIB, "160 MiB of pages took {growth_bytes} bytes");
        let last_key = 119_999_u32.to_be_bytes();
        assert_eq!(engine.snapshot().unwrap().get(&last_key).unwrap().unwrap(), [7; 1200]);
    });
}
