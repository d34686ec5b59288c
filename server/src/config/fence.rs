//! The `[fence]` table of a node's config.

use std::collections::BTreeMap;

use applyonce_fence::Shard;
use serde::{Deserialize, Serialize};

use super::Config;
use super::etcd::EtcdConfig;
use crate::api::is_reserved;

/// The `[fence]` table: the fenced shards and their witness.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct FenceConfig {
    pub(crate) audience: Option<String>,
    #[serde(default)]
    pub(crate) shards: BTreeMap<String, ShardConfig>,
    /// The witness. Without it, the host's own store is the witness.
    pub(crate) etcd: Option<EtcdConfig>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ShardConfig {
    table: String,
    #[serde(default)]
    prefix: String,
    host: Option<String>,
    max_stale_gap: Option<u64>,
    #[serde(default)]
    shares_epoch_authority: bool,
}

impl Config {
    /// Checks the `[fence]` table against the rest of the config.
    ///
    /// # Errors
    /// The reason, if a shard lacks a required `host` or is in a reserved table.
    pub fn check_fence(&self) -> Result<(), &'static str> {
        let Some(FenceConfig { shards, etcd, .. }) = &self.fence else { return Ok(()) };
        if etcd.is_none()
            && self.members.len() > 1
            && shards.values().any(|shard| shard.host.is_none())
        {
            Err("with several members and no etcd, each shard must name its `host`")
        } else if shards.values().any(|shard| is_reserved(&shard.table)) {
            Err("a shard cannot be in a reserved table")
        } else {
            Ok(())
        }
    }
}

impl ShardConfig {
    pub fn build_shard(&self, name: &str) -> Shard {
        let mut shard = Shard::new(name, &self.table).prefix(&self.prefix);
        if let Some(host) = &self.host {
            shard = shard.host(host);
        }
        if let Some(gap) = self.max_stale_gap {
            shard = shard.max_stale_gap(gap);
        }
        if self.shares_epoch_authority { shard.shares_epoch_authority() } else { shard }
    }
}
