//! Operands, update-only patches and expiry.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use applyonce::{MergeFunction, Patch, Store, TableOptions, Transaction, Value, fields};
use applyonce_benches::{BATCH_SIZE, Engine, configure_store, create_temp_directory};
use criterion::Criterion;
use fastrand::Rng;
use tempfile::TempDir;

use crate::{CACHE_BYTES, run_group};

const TABLE: &str = "t";
const UPDATE_ONLY_TABLE: &str = "u";
/// Above every version of a run.
const FAR_EXPIRY: u64 = 1 << 50;

/// A store with `size` records in each table, and a clock of its own.
struct Fixture {
    store: Store,
    /// Declared after `store`, so that it is deleted after the store has closed.
    _directory: TempDir,
    clock: Arc<AtomicU64>,
    expired_count: Arc<AtomicU64>,
    size: usize,
    last_log_key: u64,
    rng: Rng,
}

impl Fixture {
    fn create(engine: Engine, size: usize) -> Self {
        let directory = create_temp_directory().unwrap();
        let function = MergeFunction::new("polynomial", |_, value, operand| {
            let value = value.and_then(Value::as_int).unwrap_or(0);
            Ok(value.wrapping_mul(31).wrapping_add(operand.as_int().ok_or("no integer")?).into())
        });
        let (clock, expired_count) = (Arc::new(AtomicU64::new(0)), Arc::new(AtomicU64::new(0)));
        let (store_clock, counter) = (Arc::clone(&clock), Arc::clone(&expired_count));
        let hook = applyonce::Hook::new("expiries", 1, move |change, _| {
            counter.fetch_add(change.is_expiry().into(), Ordering::Relaxed);
            Ok(())
        });
        let store = configure_store(engine, directory.path(), CACHE_BYTES)
            .table(TABLE, TableOptions::new().merge(function))
            .table(UPDATE_ONLY_TABLE, TableOptions::new().update_only())
            .add_hook(hook.tables(["sessions"]))
            .clock(move || store_clock.load(Ordering::Relaxed))
            .manual_maintenance()
            .open()
            .unwrap();
        let rng = Rng::with_seed(1);
        let mut fixture =
            Self { store, _directory: directory, clock, expired_count, size, last_log_key: 0, rng };
        let fields = fields! { "n": 1, "name": "x".repeat(100) };
        fixture.time_writes(0..size, |transaction, key| {
            transaction.put(TABLE, key, &fields).put(UPDATE_ONLY_TABLE, key, &fields)
        });
        fixture.store.checkpoint().unwrap();
        fixture
    }

    /// Times one synced batch, with a transaction for each of `numbers`.
    fn time_writes(
        &mut self,
        numbers: impl Iterator<Item = usize>,
        add_writes: impl Fn(Transaction, &str) -> Transaction,
    ) -> Duration {
        let mut transactions = Vec::new();
        for number in numbers {
            self.last_log_key += 1;
            let key = format!("{:016x}", (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15));
            transactions.push(add_writes(Transaction::new("a", self.last_log_key), &key));
        }
        let started = Instant::now();
        let outcomes = self.store.apply_batch(&transactions);
        let elapsed = started.elapsed();
        for outcome in outcomes {
            assert!(outcome.unwrap().writes()[0].has_effect());
        }
        elapsed
    }

    fn time_random_writes(
        &mut self,
        add_writes: impl Fn(Transaction, &str) -> Transaction,
    ) -> Duration {
        let numbers: Vec<_> = (0..BATCH_SIZE).map(|_| self.rng.usize(..self.size)).collect();
        self.time_writes(numbers.into_iter(), add_writes)
    }
}

pub fn bench_operands(criterion: &mut Criterion) {
    for (name, table, patch) in [
        ("operand_add", TABLE, Patch::new().add("n", 1)),
        ("operand_max", TABLE, Patch::new().max("n", 5)),
        ("operand_merge", TABLE, Patch::new().merge("n", 5)),
        ("update_only_add", UPDATE_ONLY_TABLE, Patch::new().add("n", 1)),
    ] {
        let time_batch = |fixture: &mut Fixture| {
            fixture.time_random_writes(|transaction, key| transaction.patch(table, key, &patch))
        };
        run_group(criterion, name, Fixture::create, |_| BATCH_SIZE, time_batch);
    }

    // One record gets every operand, and each second one arrives after its successor.
    let time_late_merges = |fixture: &mut Fixture| {
        let patch = Patch::new().merge("n", 5);
        fixture.time_writes(std::iter::repeat_n(0, BATCH_SIZE), |transaction, key| {
            let version = (transaction.header().log_key.0 + 1) ^ 1;
            transaction.version(version).patch(TABLE, key, &patch)
        })
    };
    run_group(criterion, "operand_late_merge", Fixture::create, |_| BATCH_SIZE, time_late_merges);
}

pub fn bench_expiry(criterion: &mut Criterion) {
    let time_renewals = |fixture: &mut Fixture| {
        fixture.time_random_writes(|transaction, key| {
            let expires_at = FAR_EXPIRY + transaction.header().log_key.0;
            transaction.set_expiry(TABLE, key, expires_at)
        })
    };
    run_group(criterion, "expiry_renew", Fixture::create, |_| BATCH_SIZE, time_renewals);
    run_group(criterion, "expiry_report", Fixture::create, |size| size, time_reports);
}

/// Times telling a hook that `size` records have expired.
fn time_reports(fixture: &mut Fixture) -> Duration {
    let size = fixture.size;
    let expires_at = fixture.last_log_key + size as u64 + 1;
    let fields = fields! { "user": "ada" };
    fixture.time_writes(0..size, |transaction, key| {
        transaction.put_expiring("sessions", key, &fields, expires_at)
    });
    fixture.clock.store(expires_at, Ordering::Relaxed);
    let started = Instant::now();
    fixture.store.maintain().unwrap();
    let elapsed = started.elapsed();
    assert_eq!(fixture.expired_count.swap(0, Ordering::Relaxed), size as u64);
    elapsed
}
