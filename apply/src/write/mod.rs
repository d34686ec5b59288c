//! The ways to write: replicated batches, local transactions, ordered sources and imports.

mod batch;
mod draft;
mod group;
mod import;
mod local;
mod packed;
mod pending;
mod source;
mod staged_value;
mod unsynced;
mod version_assigner;

pub use batch::{Batch, take_only_result};
pub use draft::Draft;
pub use group::CommitGroup;
pub use import::Import;
pub use local::LocalCommit;
pub use packed::PackedTransactions;
pub use pending::Pending;
pub use source::Source;
pub use staged_value::{StagedValue, ValueStager};
pub use unsynced::{GROUP_COMMIT_DELAY, Unsynced};
pub use version_assigner::get_normal_version_range;
