//! Criterion groups for the optional features of a table, each at two sizes and on each engine.
//!
//! Input is generated, and results are checked, outside the timed section.

mod async_writes;
mod cache;
mod changes;
mod indexes;
mod large_values;
mod operands;
mod plain_import;
mod typed_rows;

use std::time::Duration;

use applyonce_benches::{Engine, is_benchmark_run};
use criterion::{
    BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main,
};

const CACHE_BYTES: usize = 512 << 20;

/// The record counts to measure at. `cargo test` only checks that the benchmarks run.
fn get_sizes() -> [usize; 2] {
    if is_benchmark_run() { [10_000, 200_000] } else { [1000, 2000] }
}

/// Runs the group `name` on each engine and size. `time_iteration` processes
/// `count_elements(size)` transactions or records, and returns the duration of its timed section.
fn run_group<F>(
    criterion: &mut Criterion,
    name: &str,
    create_fixture: impl Fn(Engine, usize) -> F,
    count_elements: impl Fn(usize) -> usize,
    time_iteration: impl Fn(&mut F) -> Duration,
) {
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat);
    for &engine in Engine::ALL {
        for size in get_sizes() {
            group.throughput(Throughput::Elements(count_elements(size) as u64));
            // Created on first use, so that a benchmark that is filtered out costs nothing.
            let mut fixture = None;
            group.bench_function(BenchmarkId::new(engine.name(), size), |bencher| {
                let fixture = fixture.get_or_insert_with(|| create_fixture(engine, size));
                bencher.iter_custom(|count| (0..count).map(|_| time_iteration(fixture)).sum());
            });
        }
    }
    group.finish();
}

fn configure_criterion() -> Criterion {
    Criterion::default()
        .sample_size(10)
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
}

criterion_group! {
    name = features;
    config = configure_criterion();
    targets = indexes::bench_writes, indexes::bench_reads, indexes::bench_build,
        cache::bench_writes, cache::bench_reads,
        changes::bench_writes, changes::bench_reads,
        operands::bench_operands, operands::bench_expiry, large_values::bench_counter,
        typed_rows::bench_rows, async_writes::bench_writes, plain_import::bench_import,
}
criterion_main!(features);
