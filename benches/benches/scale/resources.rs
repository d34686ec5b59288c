//! Reports the memory and disk usage of a step.

use std::path::Path;
use std::process;
use std::time::Instant;

use applyonce_benches::{Result, check_memory_limit, measure_disk_bytes, measure_peak_mib};

/// Runs `work`, and prints its peak anonymous memory and then the size of the store in `directory`.
pub fn measure_step(name: &str, directory: &Path, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let started = Instant::now();
    let ((), memory) = measure_peak_mib(process::id(), work)?;
    let [total, log] =
        [directory, &directory.join("log")].map(|path| measure_disk_bytes(path) >> 20);
    let engine = total.saturating_sub(log);
    let seconds = started.elapsed().as_secs();
    println!(
        "  {name:<22} memory {memory:>4}  engine {engine:>5}  log {log:>5} MiB {seconds:>4} s"
    );
    check_memory_limit(memory)
}
