//! Background maintenance: expiring old views, advancing the horizon for ordered sources, purging,
//! pruning the log and collecting garbage.

mod budgets;
mod change_pruner;
mod collector;
mod expirer;
mod garbage;
mod horizon;
mod retention;
mod scheduler;
mod status;
mod value_collector;
mod views;

pub use horizon::advance_horizon;
pub use retention::{Hold, RetentionStatus};
pub use scheduler::{Compaction, Maintenance};
pub use status::{Status, read_status};
