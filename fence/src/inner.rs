//! The state that the clones of a fence share with its background thread.

use std::sync::Arc;

use applyonce::Store;

use crate::rollback::RollbackDetector;
use crate::state::ShardState;
use crate::{Keyring, Refusal, Result, Witness};

pub(crate) struct FenceInner {
    /// Unique within the process.
    pub id: u64,
    pub store: Store,
    pub witness: Arc<dyn Witness>,
    /// Sorted by name.
    pub shards: Vec<ShardState>,
    pub rollback_detector: Arc<RollbackDetector>,
    pub keyring: Keyring,
    pub audience: String,
}

impl FenceInner {
    pub fn find_shard(&self, name: &str) -> Result<&ShardState> {
        Ok(&self.shards[self.find_shard_index(name)?])
    }

    pub fn find_shard_index(&self, name: &str) -> Result<usize, Refusal> {
        let index = self.shards.binary_search_by_key(&name, |shard| shard.config.name());
        index.map_err(|_| Refusal::UnknownShard)
    }
}
