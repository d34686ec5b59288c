//! The peak memory of a process that applies a long stream and then rejects all of it again.
//!
//! It counts anonymous resident memory, as Linux reports it. That excludes LMDB's map and the
//! page cache. RocksDB's block cache is made too small to matter, so nothing is subtracted.

use std::env;
use std::process::{self, Command};

use applyonce_benches::{
    BATCH_SIZE, Engine, Puts, Result, check_memory_limit, create_temp_directory, measure_peak_mib,
};

const RECORDS: usize = 1_000_000;
const TRANSACTIONS: usize = 20_000_000;
const CACHE_BYTES: usize = 1 << 20;

fn main() -> Result<()> {
    if !applyonce_benches::is_benchmark_run() {
        return Ok(());
    }
    match Engine::ALL.iter().find(|engine| env::args().any(|argument| argument == engine.name())) {
        Some(&engine) => measure_memory(engine),
        // One process per engine, because the allocator retains freed memory.
        None => Engine::ALL.iter().try_for_each(|engine| {
            let status =
                Command::new(env::current_exe()?).args(["--bench", engine.name()]).status()?;
            if status.success() {
                Ok(())
            } else {
                Err(format!("{}: {status}", engine.name()).into())
            }
        }),
    }
}

fn measure_memory(engine: Engine) -> Result<()> {
    let puts = Puts { seed: applyonce_benches::announce_seed()?, records: RECORDS };
    let directory = create_temp_directory()?;
    let store = applyonce_benches::configure_store(engine, directory.path(), CACHE_BYTES).open()?;
    let half = TRANSACTIONS / 2;
    for (step, numbers, is_new) in [
        ("applying the first half", 0..half, true),
        ("applying the second half", half..TRANSACTIONS, true),
        ("rejecting both", 0..TRANSACTIONS, false),
        ("applying more after that", TRANSACTIONS..TRANSACTIONS + 2 * RECORDS, true),
    ] {
        let ((), peak_mib) = measure_peak_mib(process::id(), || {
            for first in numbers.step_by(BATCH_SIZE) {
                for outcome in
                    store.apply_batch(&puts.build_stream(first..first + BATCH_SIZE).transactions())
                {
                    if outcome?.is_applied() != is_new {
                        return Err(format!("unexpected outcome while {step}").into());
                    }
                }
            }
            Ok(store.checkpoint()?)
        })?;
        println!("{:<8} {step:<26} peak {peak_mib} MiB", engine.name());
        check_memory_limit(peak_mib)?;
    }
    Ok(store.close()?)
}
