//! Compares applyonce's throughput with that of the handlers it replaces.

use applyonce_benches::rates::Options;
use applyonce_benches::{Result, is_benchmark_run};
use clap::Parser;

fn main() -> Result<()> {
    if is_benchmark_run() { Options::parse().run() } else { Ok(()) }
}
