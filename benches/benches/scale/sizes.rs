//! Memory and disk over ten million transactions.

use std::path::Path;

use applyonce::Transaction;
use applyonce_benches::{Engine, Result};

use crate::resources::measure_step;
use crate::{
    TRANSACTION_COUNT, apply_new, build_batches, hash_to_key, open_store, require, with_put,
};

const LIVE_RECORDS: u64 = 100_000;

/// Each transaction of an ordered source creates a key and deletes an earlier one.
pub fn measure_churn(engine: Engine, directory: &Path) -> Result<()> {
    let store = open_store(engine, directory)?;
    let mut source = store.source("wal")?;
    let transaction = |number: u64| {
        let deleted_key = hash_to_key(number.wrapping_sub(LIVE_RECORDS)).to_be_bytes();
        with_put(Transaction::new("wal", number + 1), hash_to_key(number))
            .delete("rows", deleted_key)
    };
    for tenth in 0..10 {
        let numbers = tenth * TRANSACTION_COUNT / 10..(tenth + 1) * TRANSACTION_COUNT / 10;
        measure_step(&format!("to {} keys", numbers.end), directory, || {
            for batch in build_batches(numbers, transaction) {
                source.submit_batch(&batch)?;
            }
            Ok(source.flush().map(drop)?)
        })?;
    }
    require(
        store.view().records().count() as u64 == LIVE_RECORDS,
        "unexpected count of live records",
    )
}

pub fn measure_rising_sparse_keys(engine: Engine, directory: &Path) -> Result<()> {
    measure_sparse_keys(engine, directory, |number| number)
}

pub fn measure_shuffled_sparse_keys(engine: Engine, directory: &Path) -> Result<()> {
    // A stride that shares no factor with the count visits every number once.
    measure_sparse_keys(engine, directory, |number| number * 6_180_339 % TRANSACTION_COUNT)
}

/// No two log keys are adjacent and none has a `prev`, so each is a receipt of its own.
fn measure_sparse_keys(engine: Engine, directory: &Path, order: fn(u64) -> u64) -> Result<()> {
    let store = open_store(engine, directory)?;
    let transaction = |number| {
        let identity = Transaction::new("a", 7 * order(number) + 1).version(number);
        with_put(identity, hash_to_key(number % LIVE_RECORDS))
    };
    for fifth in 0..5 {
        let numbers = fifth * TRANSACTION_COUNT / 5..(fifth + 1) * TRANSACTION_COUNT / 5;
        measure_step(&format!("to {} keys", numbers.end), directory, || {
            apply_new(&store, numbers, transaction)
        })?;
    }
    measure_step("every 100th again", directory, || {
        for batch in build_batches(0..TRANSACTION_COUNT / 100, |number| transaction(100 * number)) {
            for outcome in store.apply_batch(&batch) {
                require(outcome?.is_duplicate(), "a receipt was lost")?;
            }
        }
        Ok(())
    })
}
