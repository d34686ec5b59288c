//! Criterion groups for the commit path and for reads, on each engine of this build.
//!
//! Input is generated, and results are checked, outside the timed section.

use std::ops::Range;
use std::time::{Duration, Instant};

use applyonce::{FieldsRef, Outcome, Record, RejectionReason, Store, WriteOutcome};
use applyonce_benches::workload::{
    Key, SCAN_RECORDS, SMALL_VALUE_BYTES, Series, Shape, Stream, TABLE, Writes,
};
use applyonce_benches::{BATCH_SIZE, Engine, configure_store, create_temp_directory};
use criterion::{Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use fastrand::Rng;
use tempfile::TempDir;

/// The seed is fixed, so that criterion compares runs on the same input.
const SERIES: Series =
    Series { seed: 1, records: 100_000, shape: Shape::Opaque(SMALL_VALUE_BYTES) };
const CACHE_BYTES: usize = 512 << 20;
/// The copies of one delete in each transaction of `chain_walk`.
const CHAIN_LENGTH: usize = 50;

/// A store that has every record of `SERIES` in its engine, and an empty write buffer.
struct Fixture {
    store: Store,
    /// Declared after `store`, so that it is deleted after the store has closed.
    _directory: TempDir,
    sorted_keys: Vec<Key>,
    /// The number of the first transaction that has not been delivered.
    next_number: usize,
    rng: Rng,
}

impl Fixture {
    /// Writes each record once with `initial_writes`.
    fn create(engine: Engine, initial_writes: Writes) -> Self {
        let directory = create_temp_directory().unwrap();
        let open_store = || configure_store(engine, directory.path(), CACHE_BYTES).open().unwrap();
        let store = open_store();
        let stream = SERIES.build_stream(initial_writes, 0..SERIES.records);
        time_batch(&store, &stream, is_applied);
        store.close().unwrap();
        Self {
            store: open_store(),
            _directory: directory,
            sorted_keys: SERIES.build_sorted_keys(),
            next_number: SERIES.records,
            rng: Rng::with_seed(SERIES.seed),
        }
    }

    /// Times one synced batch of `count` new transactions.
    fn time_new_batch(&mut self, writes: Writes, count: usize, is_expected: Check) -> Duration {
        let numbers = self.next_number..self.next_number + count;
        self.next_number = numbers.end;
        time_batch(&self.store, &SERIES.build_stream(writes, numbers), is_expected)
    }

    /// Chooses `length` consecutive indexes below the record count.
    fn choose_range(&mut self, length: usize) -> Range<usize> {
        let start = self.rng.usize(..=SERIES.records - length);
        start..start + length
    }
}

type Check = fn(&Outcome) -> bool;

/// Times one `apply_batch`, and asserts `is_expected` for each of its outcomes.
fn time_batch(store: &Store, stream: &Stream, is_expected: Check) -> Duration {
    let transactions = stream.transactions();
    let started = Instant::now();
    let outcomes = store.apply_batch(&transactions);
    let elapsed = started.elapsed();
    assert_eq!(outcomes.len(), transactions.len());
    for outcome in outcomes {
        let outcome = outcome.unwrap();
        assert!(is_expected(&outcome), "unexpected outcome: {outcome:?}");
    }
    elapsed
}

fn is_applied(outcome: &Outcome) -> bool {
    outcome.writes() == [WriteOutcome::Applied]
}

fn is_applied_once(outcome: &Outcome) -> bool {
    let [WriteOutcome::Applied, repeats @ ..] = outcome.writes() else { return false };
    repeats == [const { WriteOutcome::NoOp }; CHAIN_LENGTH - 1]
}

fn is_rejected_by_tombstone(outcome: &Outcome) -> bool {
    let [WriteOutcome::Rejected(rejection)] = outcome.writes() else { return false };
    rejection.reason == RejectionReason::Tombstone
}

fn assert_records(records: Vec<applyonce::Result<Record>>, expected_keys: &[Key]) {
    assert_eq!(records.len(), expected_keys.len());
    for (record, expected_key) in records.into_iter().zip(expected_keys) {
        let record = record.unwrap();
        assert_eq!(record.key(), expected_key);
        let value = record.fields().and_then(FieldsRef::as_opaque);
        assert_eq!(value.map(<[u8]>::len), Some(SMALL_VALUE_BYTES));
    }
}

/// Runs the group `name` on each engine. `time_iteration` processes `element_count` transactions or
/// records, and returns the duration of its timed section.
fn run_group(
    criterion: &mut Criterion,
    name: &str,
    initial_writes: Writes,
    element_count: usize,
    time_iteration: impl Fn(&mut Fixture) -> Duration,
) {
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat);
    group.throughput(Throughput::Elements(element_count as u64));
    for &engine in Engine::ALL {
        // Created on first use, so that a benchmark that is filtered out costs nothing.
        let mut fixture = None;
        group.bench_function(engine.name(), |bencher| {
            let fixture = fixture.get_or_insert_with(|| Fixture::create(engine, initial_writes));
            bencher.iter_custom(|count| (0..count).map(|_| time_iteration(fixture)).sum());
        });
    }
    group.finish();
}

fn bench_apply(criterion: &mut Criterion) {
    for (name, count) in [("apply", BATCH_SIZE), ("apply_single", 1)] {
        run_group(criterion, name, Writes::PutsInRotation, count, |fixture| {
            fixture.time_new_batch(Writes::Puts, count, is_applied)
        });
    }
}

fn bench_duplicate_rejection(criterion: &mut Criterion) {
    let writes = Writes::PutsInRotation;
    run_group(criterion, "duplicate_rejection", writes, BATCH_SIZE, |fixture| {
        let stream = SERIES.build_stream(writes, fixture.choose_range(BATCH_SIZE));
        time_batch(&fixture.store, &stream, Outcome::is_duplicate)
    });
}

fn bench_chain_walk(criterion: &mut Criterion) {
    run_group(criterion, "chain_walk", Writes::PutsInRotation, BATCH_SIZE, |fixture| {
        fixture.time_new_batch(Writes::RepeatedDeletes(CHAIN_LENGTH), BATCH_SIZE, is_applied_once)
    });
}

fn bench_tombstone_rejection(criterion: &mut Criterion) {
    run_group(criterion, "tombstone_rejection", Writes::DeletesInRotation, BATCH_SIZE, |fixture| {
        fixture.time_new_batch(Writes::StalePuts, BATCH_SIZE, is_rejected_by_tombstone)
    });
}

fn bench_get(criterion: &mut Criterion) {
    run_group(criterion, "get", Writes::PutsInRotation, BATCH_SIZE, |fixture| {
        let choose_key = |_| SERIES.get_key(fixture.rng.usize(..SERIES.records));
        let keys: Vec<_> = (0..BATCH_SIZE).map(choose_key).collect();
        let started = Instant::now();
        let records = keys.iter().map(|key| fixture.store.get(TABLE, key)).collect();
        let elapsed = started.elapsed();
        assert_records(records, &keys);
        elapsed
    });
}

fn bench_scan(criterion: &mut Criterion) {
    run_group(criterion, "scan", Writes::PutsInRotation, SCAN_RECORDS, |fixture| {
        let range = fixture.choose_range(SCAN_RECORDS);
        let keys = &fixture.sorted_keys[range];
        let started = Instant::now();
        let view = fixture.store.view();
        let records = view.scan(TABLE).range(keys[0]..).take(SCAN_RECORDS).collect();
        let elapsed = started.elapsed();
        assert_records(records, keys);
        elapsed
    });
}

criterion_group!(
    operations,
    bench_apply,
    bench_duplicate_rejection,
    bench_chain_walk,
    bench_tombstone_rejection,
    bench_get,
    bench_scan
);
criterion_main!(operations);
