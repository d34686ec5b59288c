//! The [workloads](workload) and utilities of all benchmarks, and the side-by-side harness.
//!
//! # Errors
//!
//! Every fallible function here fails on an I/O or store error, or when a check of the measured
//! behaviour fails. Any error ends the benchmark, so errors are untyped.

#[cfg(feature = "long-benchmarks")]
pub mod cluster;
mod engine;
#[cfg(feature = "long-benchmarks")]
mod handlers;
mod machine;
#[cfg(feature = "long-benchmarks")]
pub mod rates;
pub mod workload;

pub use applyonce_tests::Engine;
pub use engine::{configure_store, select_engines};
pub use machine::{
    capture_stdout, check_memory_limit, create_cli_command, create_temp_directory,
    create_work_directory, measure_disk_bytes, measure_peak_mib, wait_until_idle,
};
pub use workload::{Puts, Stream};

/// The maximum number of transactions per sync.
pub const BATCH_SIZE: usize = 1000;

/// A result with an untyped error.
pub type Result<T> = std::result::Result<T, applyonce::BoxError>;

/// Whether `cargo bench` started this program, as opposed to `cargo test --all-targets`.
pub fn is_benchmark_run() -> bool {
    std::env::args().any(|argument| argument == "--bench")
}

/// Returns the `items` that this program's arguments name, or all if they name none.
pub fn select_by_arguments<T: Copy>(items: &[T], get_name: impl Fn(&T) -> &str) -> Vec<T> {
    let is_selected = |item: &T| std::env::args().any(|argument| argument == get_name(item));
    let selected: Vec<_> = items.iter().copied().filter(is_selected).collect();
    if selected.is_empty() { items.to_vec() } else { selected }
}

/// Prints and returns the seed in `APPLYONCE_SEED`, or a random one if that is not set.
pub fn announce_seed() -> Result<u64> {
    let seed = match std::env::var("APPLYONCE_SEED") {
        Ok(text) => text.parse().map_err(|cause| format!("APPLYONCE_SEED: {cause}"))?,
        Err(_) => fastrand::u64(..),
    };
    println!("APPLYONCE_SEED={seed}");
    Ok(seed)
}

/// Fails with `message` unless `condition` is true.
pub fn require(condition: bool, message: &str) -> Result<()> {
    if condition { Ok(()) } else { Err(message.into()) }
}
