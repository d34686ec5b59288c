//! Declared indexes: writes, reads and the build.

use std::time::{Duration, Instant};

use applyonce::index::Index;
use applyonce::{Fields, Record, Store, Transaction, fields};
use applyonce_benches::{BATCH_SIZE, Engine, configure_store, create_temp_directory};
use criterion::Criterion;
use fastrand::Rng;
use tempfile::TempDir;

use crate::{CACHE_BYTES, run_group};

const TABLE: &str = "users";
const INDEX: &str = "by_email";
const RANGE_RECORDS: usize = 100;

/// A store whose engine has `size` records, with a unique index on their emails.
struct Fixture {
    store: Store,
    /// Declared after `store`, so that it is deleted after the store has closed.
    _directory: TempDir,
    size: usize,
    last_log_key: u64,
    rng: Rng,
}

impl Fixture {
    fn create(engine: Engine, size: usize) -> Self {
        let directory = create_temp_directory().unwrap();
        let builder = configure_store(engine, directory.path(), CACHE_BYTES).index(define_index());
        let store = builder.open().unwrap();
        let rng = Rng::with_seed(1);
        let mut fixture = Self { store, _directory: directory, size, last_log_key: 0, rng };
        fixture.time_puts(TABLE, (0..size).map(|number| (number, format_email(number))).collect());
        fixture.store.checkpoint().unwrap();
        fixture
    }

    /// Chooses a batch of records, each with a new email.
    fn choose_changes(&mut self) -> Vec<(usize, String)> {
        let choose_change =
            |_| (self.rng.usize(..self.size), format!("{:032x}@example.org", self.rng.u128(..)));
        (0..BATCH_SIZE).map(choose_change).collect()
    }

    /// Times one synced batch of replicated puts.
    fn time_puts(&mut self, table: &str, changes: Vec<(usize, String)>) -> Duration {
        let mut transactions = Vec::new();
        for (number, email) in changes {
            self.last_log_key += 1;
            let transaction = Transaction::new("a", self.last_log_key);
            transactions.push(transaction.put(table, format_key(number), build_fields(email)));
        }
        let started = Instant::now();
        let outcomes = self.store.apply_batch(&transactions);
        let elapsed = started.elapsed();
        assert!(outcomes.into_iter().all(|outcome| outcome.unwrap().is_applied()));
        elapsed
    }
}

fn define_index() -> Index {
    Index::new(INDEX, TABLE, ["email"]).unique()
}

/// Keys are scattered, so that the index's order is unrelated to the table's.
fn format_key(number: usize) -> String {
    format!("{:016x}", (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

fn format_email(number: usize) -> String {
    format!("user{number:08}@example.org")
}

fn build_fields(email: String) -> Fields {
    fields! { "email": email, "name": "x".repeat(100), "logins": 1 }
}

fn assert_numbers(records: Vec<applyonce::Result<Record>>, numbers: impl Iterator<Item = usize>) {
    let keys = records.into_iter().map(|record| record.unwrap().key().to_vec());
    assert!(keys.eq(numbers.map(|number| format_key(number).into_bytes())));
}

pub fn bench_writes(criterion: &mut Criterion) {
    for (name, table) in [("index_apply", TABLE), ("index_apply_other_table", "unindexed")] {
        let time_batch = |fixture: &mut Fixture| {
            let changes = fixture.choose_changes();
            fixture.time_puts(table, changes)
        };
        run_group(criterion, name, Fixture::create, |_| BATCH_SIZE, time_batch);
    }
    run_group(criterion, "index_unique_write", Fixture::create, |_| BATCH_SIZE, time_local_puts);
}

/// Times one local transaction, whose puts are all checked for uniqueness.
fn time_local_puts(fixture: &mut Fixture) -> Duration {
    let changes = fixture.choose_changes().into_iter();
    let puts: Vec<_> =
        changes.map(|(number, email)| (format_key(number), build_fields(email))).collect();
    let started = Instant::now();
    let store = &fixture.store;
    store.write(|tx| puts.iter().try_for_each(|(key, fields)| tx.put(TABLE, key, fields))).unwrap();
    started.elapsed()
}

pub fn bench_reads(criterion: &mut Criterion) {
    run_group(criterion, "index_lookup", Fixture::create, |_| BATCH_SIZE, time_lookups);
    run_group(criterion, "index_range", Fixture::create, |_| RANGE_RECORDS, time_range);
}

fn time_lookups(fixture: &mut Fixture) -> Duration {
    let numbers: Vec<_> = (0..BATCH_SIZE).map(|_| fixture.rng.usize(..fixture.size)).collect();
    let emails: Vec<_> = numbers.iter().copied().map(format_email).collect();
    let started = Instant::now();
    let look_up = |email| fixture.store.view().index(INDEX).unwrap().equal(email);
    let records = emails.into_iter().flat_map(look_up).collect();
    let elapsed = started.elapsed();
    assert_numbers(records, numbers.into_iter());
    elapsed
}

fn time_range(fixture: &mut Fixture) -> Duration {
    let first = fixture.rng.usize(..=fixture.size - RANGE_RECORDS);
    let email = format_email(first);
    let started = Instant::now();
    let scan = fixture.store.view().index(INDEX).unwrap();
    let records = scan.range(email..).take(RANGE_RECORDS).collect();
    let elapsed = started.elapsed();
    assert_numbers(records, first..first + RANGE_RECORDS);
    elapsed
}

pub fn bench_build(criterion: &mut Criterion) {
    run_group(criterion, "index_build", Fixture::create, |size| size, time_build);
}

fn time_build(fixture: &mut Fixture) -> Duration {
    assert!(fixture.store.drop_index(INDEX).unwrap());
    let started = Instant::now();
    fixture.store.create_index(define_index()).unwrap();
    let elapsed = started.elapsed();
    let last = fixture.store.view().index(INDEX).unwrap().reverse().take(1).collect();
    assert_numbers(last, fixture.size - 1..fixture.size);
    elapsed
}
