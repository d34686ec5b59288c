//! Hooks: the host's code that runs inside a commit.

mod capture;
mod catalog;
mod change;
mod definition;
mod registry;
mod rows;
mod runner;
mod usage;

pub use catalog::{HookCatalog, HookTables, list_live_ranges};
pub use change::{Cause, Change};
pub use definition::Hook;
pub use registry::{HookState, RegisteredHook, build_reported_key};
pub use rows::{HookRows, check_hook_key, get_hook_row};
pub use runner::HookRunner;
pub use usage::UsageCounter;
