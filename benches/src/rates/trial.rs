//! One timed trial of a job on one handler.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::benchmark_store::BenchmarkStore;
use super::cases::{Job, Method};
use crate::handlers::{Handler, HandlerKind};
use crate::workload::{SCAN_RECORDS, SMALL_VALUE_BYTES, Stream, Writes};
use crate::{
    BATCH_SIZE, Result, capture_stdout, create_cli_command, create_temp_directory, machine, require,
};

const PROBE_COMMITS: usize = 3;
const MAX_STREAM_TRANSACTIONS: usize = 2_500_000;
const MAX_STREAM_BYTES: usize = 1 << 30;
const READS_PER_CLOCK_CHECK: usize = 100;
/// Puts per second during loaded reads, which the slowest batched handler can sustain.
const PUTS_PER_SECOND: f64 = 40_000.0;
/// Long enough for that load to fill the write buffer, so that reads overlap a checkpoint.
const LOADED_DURATION_FACTOR: u32 = 3;
/// Long enough to include several checkpoints.
const LATENCY_DURATION_FACTOR: u32 = 2;

/// A count of transactions or reads, and their duration.
#[derive(Clone, Copy, Default)]
pub struct Measurement {
    pub count: usize,
    pub time: Duration,
}

impl Measurement {
    pub fn rate(self) -> f64 {
        self.count as f64 / self.time.as_secs_f64()
    }
}

/// Runs `job` for about `time`. For `Job::Latency`, this only measures the peak rate.
pub fn run_trial(
    store: &mut BenchmarkStore,
    job: Job,
    method: Method,
    time: Duration,
) -> Result<Measurement> {
    let defaults = Delivery::new(time);
    match job {
        Job::Apply { writes, batch_size, threads } => {
            let delivery = match method {
                Method::Plain => Delivery { batch_size: 1, ..defaults },
                Method::Blind | Method::GroupCommit => Delivery {
                    commit: |handler, batch| handler.commit_blindly(batch),
                    batch_size,
                    ..defaults
                },
                _ => Delivery { batch_size, ..defaults },
            };
            measure_applies(store, writes, Delivery { threads, ..delivery })
        }
        Job::ReadModifyWrite => measure_applies(
            store,
            Writes::Adds,
            Delivery { commit: |handler, batch| handler.commit_locally(batch), ..defaults },
        ),
        Job::Latency => measure_applies(store, Writes::Puts, defaults),
        Job::Redeliver { is_old, is_shuffled } => {
            measure_redeliveries(store, is_old, is_shuffled, defaults)
        }
        Job::Read { is_scan, is_loaded } => measure_reads(
            store,
            is_scan,
            is_loaded,
            if is_loaded { time * LOADED_DURATION_FACTOR } else { time / 3 },
        ),
        Job::Command => store.advance(Writes::Puts, store.series.records, |store, stream| {
            let measurement = match (store.kind, stream.to_json()?) {
                (HandlerKind::Sqlite, lines) => {
                    defaults.run(store.handler(), &lines.transactions())?
                }
                (_, lines) => run_command(store, &lines)?,
            };
            Ok((measurement.count, measurement))
        }),
    }
}

/// How transactions reach a handler.
#[derive(Clone, Copy)]
struct Delivery {
    commit: fn(&dyn Handler, &[&[u8]]) -> Result<usize>,
    batch_size: usize,
    threads: usize,
    time: Duration,
    are_new: bool,
}

impl Delivery {
    fn new(time: Duration) -> Self {
        Self {
            commit: |handler, batch| handler.commit(batch),
            batch_size: BATCH_SIZE,
            threads: 1,
            time,
            are_new: true,
        }
    }

    /// Commits transactions until the input ends or `self.time` elapses, and then checkpoints.
    fn run(self, handler: &dyn Handler, transactions: &[&[u8]]) -> Result<Measurement> {
        let started = Instant::now();
        let next_index = AtomicUsize::new(0);
        let work = || {
            while let Some(rest @ [_, ..]) =
                transactions.get(next_index.fetch_add(self.batch_size, Ordering::Relaxed)..)
            {
                self.commit(handler, &rest[..self.batch_size.min(rest.len())])?;
                if started.elapsed() > self.time {
                    break;
                }
            }
            Ok(())
        };
        thread::scope(|scope| {
            // The name distinguishes these threads from input generation in a profile.
            let spawn = |_| thread::Builder::new().name("timed".into()).spawn_scoped(scope, work);
            let threads: Vec<_> = (0..self.threads).map(spawn).collect();
            threads.into_iter().try_for_each(|thread| join_thread(thread?))
        })?;
        if self.are_new {
            handler.checkpoint()?;
        }
        Ok(Measurement {
            count: next_index.into_inner().min(transactions.len()),
            time: started.elapsed(),
        })
    }

    fn commit(self, handler: &dyn Handler, batch: &[&[u8]]) -> Result<()> {
        let expected = if self.are_new { batch.len() } else { 0 };
        require(
            (self.commit)(handler, batch)? == expected,
            "unexpected count of applied transactions",
        )
    }
}

fn join_thread<T>(thread: thread::ScopedJoinHandle<Result<T>>) -> Result<T> {
    thread.join().map_err(|_| "a thread panicked")?
}

fn measure_applies(
    store: &mut BenchmarkStore,
    writes: Writes,
    delivery: Delivery,
) -> Result<Measurement> {
    let count = estimate_transaction_count(store, writes, delivery)?;
    store.advance(writes, count, |store, stream| {
        let measurement = delivery.run(store.handler(), &stream.transactions())?;
        Ok((measurement.count, measurement))
    })
}

/// Warms the handler with a few commits, and returns a transaction count that outlasts the trial.
fn estimate_transaction_count(
    store: &mut BenchmarkStore,
    writes: Writes,
    delivery: Delivery,
) -> Result<usize> {
    let count = PROBE_COMMITS * delivery.batch_size;
    let stream = store.series.build_stream(writes, store.next..store.next + count);
    let mut fastest = Duration::MAX;
    for batch in stream.transactions().chunks(delivery.batch_size) {
        let started = Instant::now();
        delivery.commit(store.handler(), batch)?;
        fastest = fastest.min(started.elapsed());
    }
    store.next += count;
    store.handler().checkpoint()?;
    let commits = (1.5 * delivery.time.div_duration_f64(fastest)).ceil() as usize;
    let max_count = MAX_STREAM_TRANSACTIONS.min(MAX_STREAM_BYTES / (stream.as_ref().len() / count));
    Ok(max_count.min(commits * delivery.batch_size * delivery.threads))
}

fn measure_redeliveries(
    store: &mut BenchmarkStore,
    is_old: bool,
    is_shuffled: bool,
    defaults: Delivery,
) -> Result<Measurement> {
    let records = store.series.records;
    let numbers = match (is_old, store.old_puts.clone()) {
        (false, _) => store.load_puts(records / 5)?,
        (true, Some(numbers)) => numbers,
        (true, None) => {
            store.old_puts = Some(store.load_puts(records / 2)?);
            store.load_puts(records / 5)?;
            return measure_redeliveries(store, is_old, is_shuffled, defaults);
        }
    };
    if is_old && matches!(store.kind, HandlerKind::Applyonce(_)) {
        // Reopening clears the caches that applying them, or an earlier trial, has filled.
        store.with_store_closed(|_| Ok(()))?;
    }
    let mut stream = store.series.build_stream(Writes::Puts, numbers);
    if is_shuffled {
        let mut order = stream.transactions();
        store.series.create_rng(store.next).shuffle(&mut order);
        stream = order.into_iter().collect();
    }
    machine::wait_until_idle()?;
    Delivery { are_new: false, ..defaults }.run(store.handler(), &stream.transactions())
}

fn run_command(store: &mut BenchmarkStore, lines: &Stream) -> Result<Measurement> {
    let directory = create_temp_directory()?;
    let count = lines.transactions().len();
    let file = directory.path().join("input.jsonl");
    fs::write(&file, lines)?;
    fs::File::open(&file)?.sync_all()?;
    let time = store.with_store_closed(|store| {
        let started = Instant::now();
        let summary =
            capture_stdout(create_cli_command()?.args(["apply", "--json"]).arg(store).arg(&file))?;
        let time = started.elapsed();
        let summary: serde_json::Value = serde_json::from_slice(&summary)?;
        require(summary["applied"] == count, "the command did not apply every line")?;
        Ok(time)
    })?;
    store.warm_up()?;
    Ok(Measurement { count, time })
}

fn measure_reads(
    store: &mut BenchmarkStore,
    is_scan: bool,
    is_loaded: bool,
    time: Duration,
) -> Result<Measurement> {
    if matches!(store.kind, HandlerKind::Applyonce(_)) {
        // Reopening empties the write buffer, so that reads reach the engine.
        store.with_store_closed(|_| Ok(()))?;
        store.warm_up()?;
    }
    let puts = if is_loaded { (PUTS_PER_SECOND * time.as_secs_f64()) as usize } else { 0 };
    let mut random = store.series.create_rng(usize::MAX / 2 + store.next).fork();
    store.advance(Writes::Puts, puts, |store, stream| {
        let store = &*store;
        let started = Instant::now();
        let mut count = 0;
        thread::scope(|scope| {
            let load = scope.spawn(|| {
                let mut written = 0;
                for batch in stream.transactions().chunks(BATCH_SIZE) {
                    let due = Duration::from_secs_f64(written as f64 / PUTS_PER_SECOND);
                    thread::sleep(due.saturating_sub(started.elapsed()));
                    written += store.handler().commit(batch)?;
                }
                Ok(written)
            });
            while count == 0 || started.elapsed() < time {
                for _ in 0..READS_PER_CLOCK_CHECK {
                    read_one(store, is_scan, random.usize(..store.series.records))?;
                }
                count += READS_PER_CLOCK_CHECK;
            }
            let measurement = Measurement { count, time: started.elapsed() };
            Ok((join_thread(load)?, measurement))
        })
    })
}

fn read_one(store: &BenchmarkStore, is_scan: bool, record: usize) -> Result<()> {
    if !is_scan {
        let bytes = store.handler().read(&store.series.get_key(record))?;
        return require(bytes >= SMALL_VALUE_BYTES, "a read missed its record");
    }
    let expected = &store.keys[record..store.keys.len().min(record + SCAN_RECORDS)];
    let mut match_count = 0;
    store.handler().scan(&expected[0], SCAN_RECORDS, &mut |key, bytes| {
        let is_next = expected.get(match_count).is_some_and(|next| key.first_chunk() == Some(next));
        match_count += usize::from(is_next && bytes >= SMALL_VALUE_BYTES);
    })?;
    require(match_count == expected.len(), "a scan missed a record")
}

/// Measures the median and p99.9 of the time from a transaction's arrival until it is synced.
///
/// Transactions arrive evenly at `rate`, whether or not the store keeps up, and each commit takes
/// all that are queued. So a stall adds to the latency of every arrival during it.
pub fn measure_latency(
    store: &mut BenchmarkStore,
    rate: f64,
    time: Duration,
) -> Result<[Duration; 2]> {
    let count = ((rate * (time * LATENCY_DURATION_FACTOR).as_secs_f64()) as usize).max(1);
    let arrival = |index: usize| Duration::from_secs_f64(index as f64 / rate);
    store.advance(Writes::Puts, count, |store, stream| {
        let transactions = stream.transactions();
        let mut latencies = Vec::with_capacity(count);
        let started = Instant::now();
        while latencies.len() < count {
            thread::sleep(arrival(latencies.len()).saturating_sub(started.elapsed()));
            let arrived = (started.elapsed().as_secs_f64() * rate) as usize + 1;
            let batch = latencies.len()
                ..arrived.clamp(latencies.len() + 1, count.min(latencies.len() + BATCH_SIZE));
            Delivery::new(time).commit(store.handler(), &transactions[batch.clone()])?;
            let synced = started.elapsed();
            latencies.extend(batch.map(|index| synced.saturating_sub(arrival(index))));
        }
        latencies.sort_unstable();
        Ok((count, [latencies[count / 2], latencies[count * 999 / 1000]]))
    })
}
