//! The commit path. One [`Committer`] per store, behind the commit lock, decides what each
//! transaction does, stages its rows in the write buffer and appends it to the log. The sync
//! happens after the lock is released.

mod admission;
mod backfill;
mod chain;
mod commit_log;
mod committer;
mod duplicate;
mod local_sequence;
mod recent_forgets;
mod shards;
mod source_promises;
mod stager;
mod target;
mod tombstone;
mod trailer;
mod version_filter;

pub use admission::TOLERATED_SKEW;
pub use backfill::{BATCH_ROWS, Backfiller};
pub use chain::drop_repeats;
pub use commit_log::{Savepoint, catch_panic};
pub use committer::{Committer, drop_body};
pub use duplicate::{matches_logged, prefetch_index_entries};
pub use recent_forgets::RecentForgets;
pub use shards::{ForeignWrite, ShardMonitor};
