//! Opens the fence that a node's config describes.

#[cfg(feature = "etcd")]
mod etcd;

use applyonce::Store;
use applyonce_fence::Fence;

use crate::config::ConfigFile;
use crate::directory::{self, WITNESS_FILE};
use crate::error::{Error, Result};

/// It is in the node directory, so that a rollback of the store does not affect it.
const COUNTER_FILE: &str = "fence-counter";

/// Returns `None` without a `[fence]` table. Ranges that the store records as fenced stay closed.
pub fn open_fence(file: &ConfigFile, store: &Store) -> Result<Option<Fence>> {
    let Some(config) = &file.config.fence else { return Ok(None) };
    file.config.check_fence().map_err(|reason| Error::invalid_file(&file.path, reason))?;
    let mut builder = Fence::builder(store);
    for (name, shard) in &config.shards {
        builder = builder.shard(shard.build_shard(name));
    }
    if let Some(audience) = &config.audience {
        builder = builder.audience(audience);
    }
    let builder = match &config.etcd {
        #[cfg(feature = "etcd")]
        Some(etcd) => builder.witness(etcd::build_witness(file, etcd)?),
        #[cfg(not(feature = "etcd"))]
        Some(_) => return Err(Error::MissingEtcd),
        None => {
            detect_lost_store(file, store)?;
            builder.counter_file(file.resolve(COUNTER_FILE.as_ref()))
        }
    };
    Ok(Some(builder.open()?))
}

/// The store and the node directory each record that the store has been a witness. If only the
/// directory does, an earlier store has issued generations, which this one must not repeat.
fn detect_lost_store(file: &ConfigFile, store: &Store) -> Result {
    const STATE: &str = "witness";
    let path = file.resolve(WITNESS_FILE.as_ref());
    let has_file = path.try_exists().map_err(Error::with_context(path.display()))?;
    if store.node_state(STATE, STATE.as_bytes())?.is_none() {
        if has_file {
            store.note_restore()?;
        }
        store.set_node_state(STATE, &[(STATE.into(), Some(Vec::new()))])?;
    }
    if has_file { Ok(()) } else { directory::mark_witness(&file.resolve(".".as_ref())) }
}
