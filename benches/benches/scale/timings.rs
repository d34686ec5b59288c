//! Times that must not depend on how much a store holds.

use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use applyonce::Transaction;
use applyonce_benches::{Engine, Result};

use crate::{
    TRANSACTION_COUNT, apply_new, create_child_command, hash_to_key, open_store, require, with_put,
};

/// The environment variable that makes this program the writer that `measure_reopen` kills.
pub const WRITER_DIRECTORY: &str = "APPLYONCE_WRITER_DIRECTORY";
const HOT_ADDS: u64 = 1_000_000;
const TIMED_ADDS: u64 = 50_000;
/// Nearly fills the half of the default buffer that takes commits.
const UNCHECKPOINTED_PUTS: u64 = 250_000;
const ROUNDS: u64 = 5;

/// No horizon is set, so every add stays a row of its own.
pub fn measure_counter(engine: Engine, directory: &Path) -> Result<()> {
    let store = open_store(engine, directory)?;
    let mut next = 1;
    let mut time = |count: u64, counter: fn(u64) -> u64| -> Result<Duration> {
        let add = |number| {
            Transaction::new("a", number).add("rows", counter(number).to_be_bytes(), "n", 1)
        };
        let started = Instant::now();
        apply_new(&store, next..next + count, add)?;
        store.checkpoint()?;
        next += count;
        Ok(started.elapsed() / count as u32)
    };
    time(HOT_ADDS, |_| 0)?;
    let mut hot = Vec::new();
    let mut fresh = Vec::new();
    for _ in 0..ROUNDS {
        hot.push(time(TIMED_ADDS, |_| 0)?);
        fresh.push(time(TIMED_ADDS, |number| 1 + number / 10)?);
    }
    print_times(&format!("an add after {HOT_ADDS}"), hot);
    print_times("an add among ten", fresh);
    let sum = store.get("rows", [0; 8])?.field("n").and_then(|sum| sum.as_int());
    require(sum == Some((HOT_ADDS + ROUNDS * TIMED_ADDS) as i64), "the sum is wrong")
}

pub fn measure_reopen(engine: Engine, directory: &Path) -> Result<()> {
    for records in [TRANSACTION_COUNT / 10, TRANSACTION_COUNT] {
        let directory = directory.join(records.to_string());
        let put =
            |number| with_put(Transaction::new("fill", number), get_spaced_key(records, number));
        apply_new(&open_store(engine, &directory)?, 1..records + 1, put)?;
        let times = (0..ROUNDS).map(|_| kill_and_reopen(engine, &directory));
        print_times(&format!("reopening {records} records"), times.collect::<Result<_>>()?);
    }
    Ok(())
}

/// Ascending keys, spaced evenly over the key space.
fn get_spaced_key(records: u64, number: u64) -> u128 {
    u128::MAX / u128::from(records) * u128::from(number)
}

fn kill_and_reopen(engine: Engine, directory: &Path) -> Result<Duration> {
    let mut command = create_child_command(engine)?;
    command.env(WRITER_DIRECTORY, directory).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut writer = command.spawn()?;
    let mut acknowledged = String::new();
    BufReader::new(writer.stdout.take().ok_or("no pipe")?).read_line(&mut acknowledged)?;
    writer.kill()?;
    writer.wait()?;

    let started = Instant::now();
    let store = open_store(engine, directory)?;
    let elapsed = started.elapsed();
    let status = store.status()?;
    require(status.highest_version.0 == acknowledged.trim().parse::<u64>()?, "a commit was lost")?;
    require(status.buffered_bytes > 32 << 20, "a checkpoint left less than 32 MiB to replay")?;
    Ok(elapsed)
}

pub fn write_until_killed(engine: Engine, directory: &Path) -> Result<()> {
    let store = open_store(engine, directory)?;
    let first = store.status()?.highest_version.0 + 1;
    let put = |number| with_put(Transaction::new("fill", number), hash_to_key(number));
    apply_new(&store, first..first + UNCHECKPOINTED_PUTS, put)?;
    println!("{}", first + UNCHECKPOINTED_PUTS - 1);
    Ok(io::stdin().read_line(&mut String::new()).map(drop)?)
}

fn print_times(name: &str, mut times: Vec<Duration>) {
    times.sort();
    let fastest = times[0];
    let median = times[times.len() / 2];
    let slowest = times[times.len() - 1];
    println!("  {name:<28} median {median:.2?} ({fastest:.2?} to {slowest:.2?})");
}
