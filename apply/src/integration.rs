//! What a layer above the store needs, such as replication or fencing. A host needs none of it.

pub use applyonce_audit::codec;

pub use crate::commit::{ForeignWrite, ShardMonitor};
pub use crate::erasure::{Marker, RecordedCopy};
pub use crate::model::{count_log_keys, get_origin_node, is_randomized};
pub use crate::read::CommitWatcher;
pub use crate::read::KeyHash;
pub use crate::storage::FencedRange;
pub use crate::write::CommitGroup;
