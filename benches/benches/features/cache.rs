//! A cache table at its budget: writes that each evict a record, and reads that count as a use.

use std::time::{Duration, Instant};

use applyonce::{Store, TableOptions, Transaction, fields};
use applyonce_benches::{BATCH_SIZE, Engine, configure_store, create_temp_directory};
use criterion::Criterion;
use fastrand::Rng;
use tempfile::TempDir;

use crate::{CACHE_BYTES, run_group};

const TABLE: &str = "pages";
const VALUE_BYTES: usize = 1000;

/// A store that has taken `size` records, which is more than its budget of `size` values holds.
struct Fixture {
    store: Store,
    /// Declared after `store`, so that it is deleted after the store has closed.
    _directory: TempDir,
    record_count: u64,
    rng: Rng,
}

impl Fixture {
    fn create(engine: Engine, size: usize, has_budget: bool) -> Self {
        let directory = create_temp_directory().unwrap();
        let budget_bytes = has_budget.then_some((size * VALUE_BYTES) as u64);
        let options = TableOptions::new().cache().set_budget_bytes(budget_bytes);
        let builder = configure_store(engine, directory.path(), CACHE_BYTES).table(TABLE, options);
        let store = builder.open().unwrap();
        let rng = Rng::with_seed(1);
        let mut fixture = Self { store, _directory: directory, record_count: 0, rng };
        while fixture.record_count < size as u64 {
            fixture.time_puts();
        }
        fixture
    }

    /// Times one synced batch of new records.
    fn time_puts(&mut self) -> Duration {
        let mut transactions = Vec::new();
        for _ in 0..BATCH_SIZE {
            self.record_count += 1;
            let mut value = vec![0; VALUE_BYTES];
            self.rng.fill(&mut value);
            let transaction = Transaction::new("a", self.record_count);
            let key = format_key(self.record_count);
            transactions.push(transaction.put(TABLE, key, fields! { "body": value }));
        }
        let started = Instant::now();
        let outcomes = self.store.apply_batch(&transactions);
        let elapsed = started.elapsed();
        assert!(outcomes.into_iter().all(|outcome| outcome.unwrap().is_applied()));
        let caches = self.store.status().unwrap().caches;
        assert!(caches.iter().all(|cache| cache.used_bytes <= cache.budget_bytes));
        elapsed
    }

    /// Times reads of the newest quarter of the records, which are all cached.
    fn time_reads(&mut self) -> Duration {
        let newest = self.record_count * 3 / 4..self.record_count;
        let keys =
            Vec::from_iter((0..BATCH_SIZE).map(|_| format_key(self.rng.u64(newest.clone()))));
        let started = Instant::now();
        let records = keys.iter().map(|key| self.store.get(TABLE, key).unwrap());
        let hit_count = records.filter(|record| record.field("body").is_some()).count();
        let elapsed = started.elapsed();
        assert_eq!(hit_count, BATCH_SIZE);
        elapsed
    }
}

fn format_key(number: u64) -> String {
    format!("{:016x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

pub fn bench_writes(criterion: &mut Criterion) {
    for (name, has_budget) in [("cache/put", true), ("cache/put_without_budget", false)] {
        let create = |engine, size| Fixture::create(engine, size, has_budget);
        run_group(criterion, name, create, |_| BATCH_SIZE, Fixture::time_puts);
    }
}

pub fn bench_reads(criterion: &mut Criterion) {
    let create = |engine, size| Fixture::create(engine, size, true);
    run_group(criterion, "cache/get", create, |_| BATCH_SIZE, Fixture::time_reads);
}
