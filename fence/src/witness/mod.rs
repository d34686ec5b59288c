//! The witness: the authority that selects a shard's host and issues its generations.

#[cfg(feature = "etcd")]
mod etcd;

use std::time::Duration;

use applyonce::Version;

#[cfg(feature = "etcd")]
pub use etcd::Etcd;

use crate::{Error, Generation, Result};

/// The authority on a shard's host and generations. Its calls may block, and must time out.
pub trait Witness: Send + Sync + 'static {
    /// Makes `node` the host of `shard` if it has none, or renews the term if `node` is its host.
    ///
    /// # Errors
    /// If the witness cannot be reached.
    fn claim(&self, shard: &str, node: &str) -> Result<Claim>;

    /// Issues a generation greater than `above` and than every one issued for `shard` before.
    ///
    /// # Errors
    /// If the witness cannot be reached. It must also fail if this node is no longer the host.
    fn next_generation(&self, shard: &str, above: Generation) -> Result<Generation>;

    /// The limit that the shard's latest host has [recorded](Self::raise_version_limit).
    ///
    /// # Errors
    /// If the witness cannot be reached.
    fn get_version_limit(&self, _shard: &str) -> Result<Option<Version>> {
        Ok(None)
    }

    /// Records that this node writes no version above `limit` to the shard. It replaces an earlier
    /// tenure's limit, and never lowers this tenure's. A witness with failover needs both methods,
    /// or else a deposed host's late write can outrank its successor's.
    ///
    /// # Errors
    /// If the witness cannot be reached, or this node is no longer the host.
    fn raise_version_limit(&self, _shard: &str, _limit: Version) -> Result<()> {
        Ok(())
    }

    /// Returns every key that any node has [recorded](Self::record_retired_key) as retired.
    ///
    /// # Errors
    /// If the witness cannot be reached.
    fn list_retired_keys(&self) -> Result<Vec<RetiredKey>> {
        Ok(Vec::new())
    }

    /// Permanently records that `key` is retired. Any node may call it, also repeatedly. A witness
    /// with failover needs both methods, or else a successor accepts the key's tokens.
    ///
    /// # Errors
    /// If the witness cannot be reached.
    fn record_retired_key(&self, _key: &RetiredKey) -> Result<()> {
        Ok(())
    }

    /// Releases every shard of this node, which has stopped serving, so that no successor has to
    /// wait.
    fn release(&self) {}

    /// Returns the interval between [claims](Self::claim). `None` means that the witness has no
    /// state outside the store: the host never changes, and a restore rolls its generations back.
    fn claim_interval(&self) -> Option<Duration>;
}

/// A signing key whose tokens no host may accept.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RetiredKey {
    /// The issuer that owned the key.
    pub issuer: String,
    /// The [id](crate::PublicKey::id) of the key, which contains no `/`.
    pub key_id: String,
}

/// The result of [`Witness::claim`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Claim {
    /// The node hosts the shard.
    Granted {
        /// Changes whenever another node may have been the host in between.
        tenure: u64,
        /// How long no other node can be the host, measured from before the call. `None` is
        /// unlimited.
        term: Option<Duration>,
    },
    /// The named node hosts the shard.
    HostedBy(String),
    /// The node is the next host, but the previous host's term may not have ended.
    Pending,
}

impl Generation {
    /// Returns the following generation, for a witness to issue.
    ///
    /// # Errors
    /// [`Error::Invalid`] if it would exceed `u64::MAX`.
    pub fn next(self) -> Result<Self> {
        match self.0.checked_add(1) {
            Some(next) => Ok(Self(next)),
            None => Err(Error::Invalid(format!("generation {self} is the maximum"))),
        }
    }
}

/// The default witness: the generation that the host keeps in its own store. It has no failover.
#[derive(Clone, Copy, Debug, Default)]
pub struct OwnStore;

impl Witness for OwnStore {
    fn claim(&self, _: &str, _: &str) -> Result<Claim> {
        Ok(Claim::Granted { tenure: 0, term: None })
    }

    /// The fence stores each generation before it returns it, and passes it as `above`.
    fn next_generation(&self, _: &str, above: Generation) -> Result<Generation> {
        above.next()
    }

    fn claim_interval(&self) -> Option<Duration> {
        None
    }
}
