//! Durability under I/O errors, full disks, power losses and process kills.
//!
//! CI runs a quick set. `APPLYONCE_SEEDS` (such as `0..10000`), `APPLYONCE_SWEEP_STRIDE` (1 for
//! every fault at every call) and `APPLYONCE_KILLS` ask for more. A strided sweep takes a random slice
//! of its cases, and prints the `APPLYONCE_SWEEP_SEED` that selects the same slice again.

mod children;
mod fault_simulation;
mod full_disk;
mod incidents;
mod injection;
mod kills;
mod large_values;
mod log_files;
mod memory_disk;
mod oracle;
mod plan;
mod simulation;
mod torn_sectors;
mod workload;

use std::fmt::Debug;
use std::str::FromStr;

/// The value of an environment variable, if it is set.
fn read_env<T: FromStr<Err: Debug>>(name: &str) -> Option<T> {
    std::env::var(name).ok().map(|text| text.parse().expect(name))
}
