//! Measures a purge's duration, its extra disk usage, and the longest commit stall during it.
//!
//! The stores take long to build, so they are kept in Cargo's target directory for the next run.
//! `--prepare` only builds them. Any other argument picks the stores whose names contain it.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use applyonce::{Fields, Store, Transaction};
use applyonce_benches::{BATCH_SIZE, Engine, Puts, Result, measure_disk_bytes};
use fastrand::Rng;

const MILLIONS: [usize; 2] = [1, 10];
/// The first purge also compacts the engine, so one key is timed before and after the 10,000.
const FORGOTTEN_KEYS: [usize; 3] = [1, 10_000, 1];
const CACHE_BYTES: usize = 256 << 20;
const COMMIT_INTERVAL: Duration = Duration::from_millis(1);
const DISK_SAMPLE_INTERVAL: Duration = Duration::from_millis(20);
/// The file system may free blocks after the purge has returned, which can stall commits.
const POST_PURGE_SAMPLING: Duration = Duration::from_secs(1);
const MAX_STALL: Duration = Duration::from_millis(100);
const MAX_RATIO: f64 = 3.0;

fn main() -> Result<()> {
    if !applyonce_benches::is_benchmark_run() {
        return Ok(());
    }
    let (flags, filters): (Vec<_>, Vec<_>) =
        env::args().skip(1).partition(|argument| argument.starts_with("--"));
    let mut random = Rng::with_seed(applyonce_benches::announce_seed()?);
    let mut misses = Vec::new();
    for (&engine, millions) in
        Engine::ALL.iter().flat_map(|engine| MILLIONS.map(|size| (engine, size)))
    {
        let name = format!("{}-{millions}M", engine.name());
        if !filters.iter().all(|filter| name.contains(filter)) {
            continue;
        }
        let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("purge-{name}"));
        let puts = Puts { seed: 0, records: millions * 1_000_000 };
        let benchmark = PurgeBenchmark::open(engine, directory, puts)?;
        if !flags.iter().any(|flag| flag == "--prepare") && !benchmark.run(&name, &mut random)? {
            misses.push(name);
        }
        benchmark.store.close()?;
    }
    if misses.is_empty() {
        return Ok(());
    }
    Err(format!("a stall of {MAX_STALL:?} or a ratio above {MAX_RATIO} on {misses:?}").into())
}

struct PurgeBenchmark {
    store: Store,
    directory: PathBuf,
    puts: Puts,
}

struct Cost {
    time: Duration,
    stall: Duration,
}

impl PurgeBenchmark {
    /// Applies whatever part of the series the store lacks.
    fn open(engine: Engine, directory: PathBuf, puts: Puts) -> Result<Self> {
        let store = applyonce_benches::configure_store(engine, &directory, CACHE_BYTES).open()?;
        let benchmark = Self { store, directory, puts };
        for first in (0..puts.records).step_by(BATCH_SIZE) {
            let last = benchmark.build_transaction(first + BATCH_SIZE - 1)?.identity();
            if !benchmark.store.view().receipts()?.contains(&last.origin, last.log_key) {
                let stream = puts.build_stream(first..first + BATCH_SIZE);
                let outcomes = benchmark.store.apply_batch(&stream.transactions());
                outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))?;
            }
        }
        benchmark.store.checkpoint()?;
        benchmark.store.maintain()?;
        Ok(benchmark)
    }

    fn build_transaction(&self, number: usize) -> Result<Transaction> {
        Ok(Transaction::decode(
            self.puts.build_stream(number..number + 1).transactions()[0].into(),
        )?)
    }

    /// Returns whether the store met the bounds.
    fn run(&self, name: &str, random: &mut Rng) -> Result<bool> {
        let mut costs = Vec::new();
        for keys in FORGOTTEN_KEYS {
            self.forget(keys, random)?;
            print!("{name:<12} {keys:>6} keys: ");
            costs.push(self.purge()?);
        }
        let ratio = costs[1].time.div_duration_f64(costs[0].time.min(costs[2].time));
        println!("{name:<12} many keys take {ratio:.2}x as long as the faster single one");
        Ok(ratio <= MAX_RATIO && costs.iter().all(|cost| cost.stall < MAX_STALL))
    }

    /// Forgets records that exist, drawn from the whole series.
    fn forget(&self, keys: usize, random: &mut Rng) -> Result<()> {
        let mut chosen = std::collections::BTreeSet::new();
        while chosen.len() < keys {
            for write in self.build_transaction(random.usize(..self.puts.records))?.writes() {
                if self.store.get(write.table, write.key)?.exists() {
                    chosen.insert((write.table.to_owned(), write.key.to_vec()));
                }
            }
        }
        self.store.write(|tx| {
            chosen.iter().try_for_each(|(table, key)| tx.forget(table, key, "benchmark", "consent"))
        })?;
        Ok(())
    }

    fn purge(&self) -> Result<Cost> {
        let bytes_before = measure_disk_bytes(&self.directory);
        let is_finished = AtomicBool::new(false);
        let commit = || {
            let started = Instant::now();
            let row = Fields::opaque(&[7; 100]);
            self.store.write(|tx| tx.put("steady", fastrand::u16(..).to_be_bytes(), row))?;
            Ok(started.elapsed())
        };
        let (purges, time, latencies, sizes) = thread::scope(|scope| {
            let latencies = scope.spawn(|| sample(&is_finished, COMMIT_INTERVAL, commit));
            let sizes = scope.spawn(|| {
                sample(&is_finished, DISK_SAMPLE_INTERVAL, || {
                    Ok(measure_disk_bytes(&self.directory))
                })
            });
            let started = Instant::now();
            let purges = self.store.purge();
            let time = started.elapsed();
            thread::sleep(POST_PURGE_SAMPLING);
            is_finished.store(true, Ordering::SeqCst);
            (purges, time, latencies.join(), sizes.join())
        });
        let latencies = latencies.map_err(|_| "a commit panicked")??;
        let sizes = sizes.map_err(|_| "a sample panicked")??;
        let purge = purges?.pop().ok_or("nothing was purged")?;
        let stall = latencies[latencies.len() - 1];
        let peak_bytes = sizes[sizes.len() - 1];
        println!(
            "{time:>6.2?}, {} of {} segments rewritten, {} MiB on disk and {} more at the peak; \
             {} commits, median {:.1?}, longest {stall:.1?}",
            purge.segments_rewritten,
            purge.segments_checked,
            bytes_before >> 20,
            peak_bytes.saturating_sub(bytes_before) >> 20,
            latencies.len(),
            latencies[latencies.len() / 2],
        );
        Ok(Cost { time, stall })
    }
}

/// Calls `read` once, and then every `interval` until `is_finished`. Returns the sorted readings.
fn sample<T: Ord>(
    is_finished: &AtomicBool,
    interval: Duration,
    read: impl Fn() -> Result<T>,
) -> Result<Vec<T>> {
    let mut readings = vec![read()?];
    while !is_finished.load(Ordering::SeqCst) {
        thread::sleep(interval);
        readings.push(read()?);
    }
    readings.sort();
    Ok(readings)
}
