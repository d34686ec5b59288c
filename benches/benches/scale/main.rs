//! Costs that must not grow with a store's size or age. docs/performance.md has the method.
//!
//! The arguments pick measurements and engines by name; without any, all run.

mod resources;
mod sizes;
mod timings;

use std::env;
use std::ops::Range;
use std::path::Path;
use std::process::Command;

use applyonce::{Fields, Store, Transaction};
use applyonce_benches::{
    BATCH_SIZE, Engine, Result, create_temp_directory, require, select_by_arguments,
};
use fastrand::Rng;

type Measure = fn(Engine, &Path) -> Result<()>;

const MEASUREMENTS: [(&str, Measure); 5] = [
    ("churn", sizes::measure_churn),
    ("sparse", sizes::measure_rising_sparse_keys),
    ("shuffled", sizes::measure_shuffled_sparse_keys),
    ("counter", timings::measure_counter),
    ("reopen", timings::measure_reopen),
];
const TRANSACTION_COUNT: u64 = 10_000_000;

fn main() -> Result<()> {
    if !applyonce_benches::is_benchmark_run() {
        return Ok(());
    }
    let engines = applyonce_benches::select_engines();
    if let Some(directory) = env::var_os(timings::WRITER_DIRECTORY) {
        return timings::write_until_killed(engines[0], directory.as_ref());
    }
    let measurements = select_by_arguments(&MEASUREMENTS, |(name, _)| name);
    if let ([engine], [(name, measure)]) = (&engines[..], &measurements[..]) {
        println!("{name} on {}", engine.name());
        return measure(*engine, create_temp_directory()?.path());
    }
    // One process per measurement, because the allocator retains freed memory.
    for (name, _) in measurements {
        for &engine in &engines {
            if !create_child_command(engine)?.arg(name).status()?.success() {
                return Err(format!("{name} failed on {}", engine.name()).into());
            }
        }
    }
    Ok(())
}

fn create_child_command(engine: Engine) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.args(["--bench", engine.name()]);
    Ok(command)
}

/// Opens a store with default settings and a 1 MiB block cache.
fn open_store(engine: Engine, directory: &Path) -> Result<Store> {
    Ok(applyonce_benches::configure_store(engine, directory, 1 << 20).open()?)
}

/// Adds a put of 100 random bytes under a 16-byte key.
fn with_put(transaction: Transaction, key: u128) -> Transaction {
    let mut value = [0; 100];
    Rng::with_seed(transaction.header().log_key.0).fill(&mut value);
    transaction.put("rows", key.to_be_bytes(), Fields::opaque(&value))
}

/// Maps `number` to a pseudorandom key.
fn hash_to_key(number: u64) -> u128 {
    xxhash_rust::xxh3::xxh3_128(&number.to_le_bytes())
}

fn build_batches(
    numbers: Range<u64>,
    build_transaction: impl Fn(u64) -> Transaction,
) -> impl Iterator<Item = Vec<Transaction>> {
    let end = numbers.end;
    numbers
        .step_by(BATCH_SIZE)
        .map(move |first| (first..end).take(BATCH_SIZE).map(&build_transaction).collect())
}

fn apply_new(
    store: &Store,
    numbers: Range<u64>,
    build_transaction: impl Fn(u64) -> Transaction,
) -> Result<()> {
    for outcome in
        build_batches(numbers, build_transaction).flat_map(|batch| store.apply_batch(&batch))
    {
        require(outcome?.is_applied(), "a new transaction was reported as a duplicate")?;
    }
    Ok(())
}
