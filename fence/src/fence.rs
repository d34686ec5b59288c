//! The fence handle and its builder.

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use applyonce::Store;

use crate::grant::MAX_SHARDS;
use crate::hosting::ClaimRenewer;
use crate::inner::FenceInner;
use crate::rollback::{RollbackDetector, find_default_counter_file};
use crate::state::ShardState;
use crate::{Error, Grant, Keyring, OwnStore, Refusal, Result, Shard, ShardStatus, Witness};

/// The shards of one store, with their leases and access checks. Clones share the same state, and
/// can be used from any thread.
///
/// Open one fence per store. The store records its shards, and refuses local writes to them that
/// bypass the fence, even from another program.
#[derive(Clone)]
pub struct Fence {
    pub(crate) inner: Arc<FenceInner>,
    _claim_renewer: Arc<ClaimRenewer>,
}

/// The configuration of a [`Fence`].
#[must_use]
pub struct Builder {
    store: Store,
    shards: Vec<Shard>,
    witness: Arc<dyn Witness>,
    audience: String,
    counter_file: Option<PathBuf>,
}

impl Builder {
    /// Adds a shard. A shard that the store has recorded, and that is not added, is no longer
    /// fenced.
    pub fn shard(mut self, shard: Shard) -> Self {
        self.shards.push(shard);
        self
    }

    /// Sets the witness. The default is [`OwnStore`].
    pub fn witness(mut self, witness: impl Witness) -> Self {
        self.witness = Arc::new(witness);
        self
    }

    /// Sets the required value of a token's `aud` claim. The default is the node's name.
    pub fn audience(mut self, audience: &str) -> Self {
        self.audience = audience.into();
        self
    }

    /// Sets the file, outside the store's directory, that counts the fence's changes. A store with
    /// a lower count has been replaced or rolled back, so its shards are closed. Put the file on
    /// another volume to detect the rollback of a disk snapshot too.
    ///
    /// With [`OwnStore`] as the witness, the default is `STORE_DIRECTORY.fence-counter`, unless
    /// that is in a directory with the sticky bit, such as `/tmp`.
    pub fn counter_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.counter_file = Some(path.into());
        self
    }

    /// Fences the shards, and claims those that this node may host. If an external witness is
    /// unreachable, it succeeds and retries in the background.
    ///
    /// # Errors
    /// [`Error::Invalid`] if a shard's name is invalid or two shards overlap. [`Error::Store`] or
    /// [`Error::File`] if the fence's state cannot be read or written.
    pub fn open(self) -> Result<Fence> {
        static NEXT_FENCE_ID: AtomicU64 = AtomicU64::new(0);
        let Self { store, mut shards, witness, audience, mut counter_file } = self;
        if shards.len() > MAX_SHARDS {
            return Err(Error::Invalid(format!("a fence has at most {MAX_SHARDS} shards")));
        }
        for (index, shard) in shards.iter().enumerate() {
            shard.validate(&shards[..index])?;
        }
        store.set_fenced(shards.iter().map(|shard| shard.range.clone()).collect())?;
        shards.sort_by(|left, right| left.name().cmp(right.name()));
        if counter_file.is_none() && witness.claim_interval().is_none() {
            counter_file = find_default_counter_file(&store)?;
        }
        let rollback_detector = Arc::new(RollbackDetector::open(&store, counter_file)?);
        let load_shard = |shard| ShardState::load(&store, shard, &*witness);
        let shards = shards.into_iter().map(load_shard).collect::<Result<_>>()?;
        let id = NEXT_FENCE_ID.fetch_add(1, Ordering::Relaxed);
        let keyring = Keyring::load(&store, Arc::clone(&witness), Arc::clone(&rollback_detector))?;
        let inner = Arc::new(FenceInner {
            id,
            store,
            witness,
            shards,
            rollback_detector,
            keyring,
            audience,
        });
        Ok(Fence { _claim_renewer: Arc::new(ClaimRenewer::start(&inner)?), inner })
    }
}

impl Fence {
    /// Returns a builder for the fence of `store`.
    pub fn builder(store: &Store) -> Builder {
        Builder {
            store: store.clone(),
            shards: Vec::new(),
            witness: Arc::new(OwnStore),
            audience: store.node().into(),
            counter_file: None,
        }
    }

    /// Returns the issuers whose tokens this fence accepts.
    pub fn keyring(&self) -> &Keyring {
        &self.inner.keyring
    }

    /// Checks the signature and audience of `token`, which is the slow part of a delegated read.
    ///
    /// # Errors
    /// [`Error::Refused`] if the token is malformed, is not signed by a trusted key of its issuer,
    /// or has another audience.
    pub fn verify(&self, token: &str) -> Result<Grant> {
        self.inner.keyring.verify(token, &self.inner.audience, self.inner.id)
    }

    /// Returns the status of every shard, sorted by name. It first advances the generation of a
    /// shard whose lease has expired.
    pub fn status(&self) -> Vec<ShardStatus> {
        self.inner.shards.iter().map(|shard| self.get_shard_status(shard)).collect()
    }

    fn get_shard_status(&self, shard: &ShardState) -> ShardStatus {
        let store = &self.inner.store;
        let advance_error = self.inner.advance_shard_if_due(shard, store.now()).err();
        let state = shard.state.read();
        let refusal = shard.check_hosted(&state, store.now()).err();
        let host = match &refusal {
            Some(Refusal::NotHost { host }) => host.clone(),
            _ => Some(store.node().into()),
        };
        let not_served = match refusal {
            Some(refusal) => Some(refusal.to_string()),
            None => advance_error.map(|error| error.to_string()),
        };
        ShardStatus {
            shard: shard.config.name().into(),
            host,
            not_served,
            generation: state.stored.generation,
            phase: state.stored.phase.clone(),
        }
    }
}

impl fmt::Debug for Fence {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let shards = Vec::from_iter(self.inner.shards.iter().map(|shard| &shard.config));
        f.debug_struct("Fence")
            .field("shards", &shards)
            .field("audience", &self.inner.audience)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Builder")
            .field("shards", &self.shards)
            .field("audience", &self.audience)
            .field("counter_file", &self.counter_file)
            .finish_non_exhaustive()
    }
}
