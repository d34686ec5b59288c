//! Verifying an open store, and repairing the log of a closed one.

mod changes;
mod indexes;
mod large_values;
mod log_entries;
mod repair;
mod report;
mod rows;
mod verify;

pub use repair::{Repair, RepairPlan};
pub use report::{Problem, RecordKey, Verification};
pub use verify::verify_store;
