//! Times commands and HTTP routes on a store and on one ten times as large. Each must be constant
//! or, for a full scan, linear. docs/performance.md has the method.

use std::fs::File;
use std::process::Stdio;
use std::time::{Duration, Instant};

use applyonce::{Fields, Retention, Transaction};
use applyonce_benches::cluster::Cluster;
use applyonce_benches::{
    BATCH_SIZE, Engine, Result, create_cli_command, create_temp_directory, measure_peak_mib,
    require,
};
use hyper::Method;

const RECORDS: u64 = 1_000_000;
const FACTOR: u64 = 10;
/// Tolerance for noise, and for the larger store's higher CPU cache miss rate.
const TOLERANCE: f64 = 2.0;
/// The command's block cache for RocksDB, and a store's memory limit without it.
const CACHE_MIB: u64 = 256;
const STORE_MIB: u64 = 256;
const REQUESTS: usize = 301;

/// The time and peak memory of one command or request.
struct Cost {
    name: String,
    /// Whether it reads the whole store or log.
    is_full_scan: bool,
    time: Duration,
    memory_mib: u64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    if !applyonce_benches::is_benchmark_run() {
        return Ok(());
    }
    let seed = applyonce_benches::announce_seed()?;
    let mut misses = Vec::new();
    for engine in applyonce_benches::select_engines() {
        let small = measure_costs(engine, RECORDS, seed).await?;
        let large = measure_costs(engine, FACTOR * RECORDS, seed).await?;
        println!("\n| {} | 1M, ms | 10M, ms | growth | MiB at 10M |", engine.name());
        let bound_mib = STORE_MIB + if engine == Engine::Lmdb { 0 } else { CACHE_MIB };
        for (small, large) in small.into_iter().zip(large) {
            let [before, after] = [small.time, large.time].map(|time| time.as_secs_f64() * 1e3);
            let Cost { name, is_full_scan, memory_mib, .. } = large;
            let growth = after / before;
            println!(
                "| {name:<32} | {before:>9.3} | {after:>9.3} | {growth:>4.1}x | {memory_mib} |"
            );
            let expected_growth = if is_full_scan { FACTOR as f64 } else { 1.0 };
            if growth > TOLERANCE * expected_growth || memory_mib >= bound_mib {
                misses.push(format!("{name} on {}", engine.name()));
            }
        }
    }
    require(misses.is_empty(), &format!("time or memory limit exceeded: {}", misses.join(", ")))
}

async fn measure_costs(engine: Engine, records: u64, seed: u64) -> Result<Vec<Cost>> {
    let mut cluster = Cluster::init(engine, 1)?;
    let directory = create_temp_directory()?;
    let key = |record: u64| {
        format!("{:016x}", xxhash_rust::xxh3::xxh3_64_with_seed(&record.to_le_bytes(), seed))
    };
    let node = &cluster.layouts[0];
    // Retain the whole log, so that it also grows tenfold.
    let builder = applyonce_benches::configure_store(engine, &node.store, 1 << 20)
        .retention(Retention::EVERYTHING);
    let store = builder.node(&node.name).open()?;
    let mut random = fastrand::Rng::with_seed(seed);
    for first in (0..records).step_by(BATCH_SIZE) {
        let put = |record| {
            let text: String = (0..100).map(|_| random.alphanumeric()).collect();
            let fields: Fields = [("text", text.into())].into_iter().collect();
            Transaction::new("a", record + 1).put("rows", key(record), fields)
        };
        let batch = Vec::from_iter((first..records).take(BATCH_SIZE).map(put));
        store.apply_batch(&batch).into_iter().try_for_each(|outcome| outcome.map(drop))?;
    }
    store.close()?;

    let mut costs = Vec::new();
    let first_key = key(0);
    let engine = engine.name();
    for (name, is_full_scan, arguments) in [
        ("reopen, get", false, format!("get STORE rows {first_key}")),
        ("reopen, status", false, "status STORE".into()),
        ("log", true, "log STORE".into()),
        ("history", true, format!("history STORE rows {first_key}")),
        ("digest", true, "digest STORE".into()),
        ("dump", true, "dump STORE".into()),
        ("import", true, format!("import imported dump --version 1 --engine {engine}")),
        ("snapshot create", true, "snapshot create STORE -".into()),
        (
            "snapshot install",
            true,
            format!("snapshot install installed snapshot --engine {engine}"),
        ),
        ("forget, purge", true, format!("forget STORE rows {first_key} --requestor a --basis b")),
    ] {
        let mut command = create_cli_command()?;
        let expand_argument = |argument| {
            if argument == "STORE" { node.store.as_path() } else { str::as_ref(argument) }
        };
        command.current_dir(&directory).args(arguments.split(' ').map(expand_argument));
        command.stdout(Stdio::null());
        // A short command runs often enough for a median.
        let mut runs = Vec::new();
        for _ in 0..if is_full_scan { 1 } else { 5 } {
            let started = Instant::now();
            let mut child = command.spawn()?;
            runs.push(measure_peak_mib(child.id(), || {
                require(child.wait()?.success(), name).map(|()| started.elapsed())
            })?);
        }
        runs.sort();
        let (time, memory_mib) = runs[runs.len() / 2];
        costs.push(Cost { name: name.into(), is_full_scan, time, memory_mib });
        // The file for the next command is written by a separate, untimed run.
        if let file @ ("dump" | "snapshot") = name.trim_end_matches(" create") {
            let file = File::create(directory.path().join(file))?;
            require(command.stdout(file.try_clone()?).status()?.success(), name)?;
            file.sync_all()?;
        }
    }

    cluster.start(&[0]).await?;
    let mut http = cluster.connect_to(0).await?;
    let transaction = r#"{"writes":[{"op":"put","table":"rows","key":"KEY","fields":{"n":1}}]}"#;
    for (method, route, body) in [
        (Method::GET, "/v1/tables/rows/records/KEY", ""),
        (Method::GET, "/v1/tables/rows/records?from=KEY", ""),
        (Method::GET, "/v1/changes?from=POSITION", ""),
        (Method::GET, "/v1/status", ""),
        (Method::GET, "/metrics", ""),
        (Method::GET, "/v1/digest", ""),
        (Method::PUT, "/v1/tables/rows/records/KEY", r#"{"n":1}"#),
        (Method::PATCH, "/v1/tables/rows/records/KEY", r#"{"add":{"n":1}}"#),
        (Method::POST, "/v1/transactions", transaction),
        (Method::DELETE, "/v1/tables/rows/records/KEY", ""),
    ] {
        let is_full_scan = route == "/v1/digest";
        let mut times = Vec::new();
        for _ in 0..if is_full_scan { 1 } else { REQUESTS } {
            let record = random.u64(1..records);
            let [path, body] = [route, body].map(|template| {
                template.replace("KEY", &key(record)).replace("POSITION", &record.to_string())
            });
            let started = Instant::now();
            http.send(method.clone(), &path, body).await?;
            times.push(started.elapsed());
        }
        times.sort();
        let ((), memory_mib) = measure_peak_mib(cluster.process_ids()[0], || Ok(()))?;
        let name = format!("{method} {}", route.trim_start_matches("/v1/tables/rows"));
        costs.push(Cost { name, is_full_scan, time: times[times.len() / 2], memory_mib });
    }
    Ok(costs)
}
