//! The issuers whose tokens a node accepts.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use applyonce::integration::codec;
use applyonce::{Limits, Store};
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};

use crate::issuer::{Issuer, IssuerStatus};
use crate::path::validate_path;
use crate::rollback::RollbackDetector;
use crate::token::UnverifiedToken;
use crate::{Error, Grant, PublicKey, Refusal, Result, RetiredKey, Witness};

const STATE_NAME: &str = "fence issuers";

/// The issuers that this node trusts. It is kept in the store, and is not replicated. Only
/// retirements reach other nodes, through an external witness.
///
/// After a restore it trusts no key until that is [trusted](Self::trust) again, as the backup cannot
/// know which have been retired since.
pub struct Keyring {
    store: Store,
    witness: Arc<dyn Witness>,
    rollback_detector: Arc<RollbackDetector>,
    issuers: RwLock<BTreeMap<String, Arc<Issuer>>>,
    /// Serializes changes, and contains the value of [`Store::restores`] that `issuers` reflects.
    change_lock: Mutex<u64>,
}

/// An issuer's row in the store.
#[derive(Serialize, Deserialize)]
struct StoredIssuer {
    status: IssuerStatus,
    /// The value of [`Store::restores`] when the row was written.
    restore_count: u64,
}

impl Keyring {
    pub(crate) fn load(
        store: &Store,
        witness: Arc<dyn Witness>,
        rollback_detector: Arc<RollbackDetector>,
    ) -> Result<Self> {
        let restore_count = store.restores()?;
        let mut issuers = BTreeMap::new();
        for row in store.view().node_state(STATE_NAME) {
            let (name, bytes) = row?;
            let name = String::from_utf8(name).map_err(|_| Error::build_corrupt_state_error())?;
            let mut stored: StoredIssuer =
                codec::decode(&bytes).ok_or_else(Error::build_corrupt_state_error)?;
            if stored.restore_count != restore_count {
                tracing::warn!(issuer = ?name, "after a restore, an issuer's keys must be trusted again");
                stored.status.suspend_keys();
            }
            issuers.insert(name, Arc::new(Issuer::new(stored.status)));
        }
        Ok(Self {
            store: store.clone(),
            witness,
            rollback_detector,
            issuers: issuers.into(),
            change_lock: restore_count.into(),
        })
    }

    /// Adds `key` to `issuer`, and replaces the shard paths that it may grant with `may_grant`. To
    /// rotate keys, add the new key, sign with it, and [`retire`](Self::retire) the old one.
    ///
    /// # Errors
    /// [`Error::Invalid`] if `key` is retired or a path is invalid. [`Error::Store`] if `issuer` is
    /// not a valid name, or the store cannot commit.
    pub fn trust(
        &self,
        issuer: &str,
        key: &PublicKey,
        may_grant: &[impl AsRef<str>],
    ) -> Result<()> {
        Limits::check_name("issuer", issuer).map_err(applyonce::Error::from)?;
        for path in may_grant {
            validate_path(path.as_ref())?;
        }
        let key_id = key.id();
        self.update_issuer(issuer, |status| {
            if status.retired.contains(&key_id) {
                return Err(Error::Invalid(format!("key {key_id} has been retired permanently")));
            }
            status.suspended.retain(|id| *id != key_id);
            status.keys.insert(key_id, key.to_string());
            status.may_grant = may_grant.iter().map(|path| path.as_ref().into()).collect();
            Ok(())
        })
    }

    /// Permanently refuses every token signed with this key, including those already verified.
    /// With an external witness, every other host does so from its next claim.
    ///
    /// # Errors
    /// [`Error::Invalid`] if `issuer` has no key `key_id`. After [`Error::Witness`] the key is
    /// retired only on this node, which records it with the witness at its next claim.
    pub fn retire(&self, issuer: &str, key_id: &str) -> Result<()> {
        self.update_issuer(issuer, |status| {
            let is_known = status.keys.contains_key(key_id)
                || status.suspended.iter().chain(&status.retired).any(|id| id == key_id);
            if !is_known {
                return Err(Error::Invalid(format!("issuer {issuer:?} has no key with that id")));
            }
            status.retire_key(key_id);
            Ok(())
        })?;
        self.witness
            .record_retired_key(&RetiredKey { issuer: issuer.into(), key_id: key_id.into() })
    }

    /// Exchanges retirements with the witness, so that both have the union.
    pub(crate) fn sync_retired_keys(&self) -> Result<()> {
        let recorded_keys = BTreeSet::from_iter(self.witness.list_retired_keys()?);
        let mut local_keys = BTreeSet::new();
        for (issuer, status) in self.issuers() {
            let build_key = |key_id| RetiredKey { issuer: issuer.clone(), key_id };
            local_keys.extend(status.retired.into_iter().map(build_key));
        }
        for key in recorded_keys.difference(&local_keys) {
            self.update_issuer(&key.issuer, |status| {
                status.retire_key(&key.key_id);
                Ok(())
            })?;
        }
        for key in local_keys.difference(&recorded_keys) {
            self.witness.record_retired_key(key)?;
        }
        Ok(())
    }

    /// Returns every issuer, by name.
    pub fn issuers(&self) -> BTreeMap<String, IssuerStatus> {
        self.issuers
            .read()
            .iter()
            .map(|(name, issuer)| (name.clone(), issuer.status.read().clone()))
            .collect()
    }

    /// Suspends every key if a restore has been noted since the keyring was loaded.
    pub(crate) fn suspend_keys_after_restore(&self) -> Result<()> {
        let mut known_restore_count = self.change_lock.lock();
        let restore_count = self.store.restores()?;
        if *known_restore_count != restore_count {
            for issuer in self.issuers.read().values() {
                let mut status = issuer.status.read().clone();
                status.suspend_keys();
                issuer.set_status(status);
            }
            *known_restore_count = restore_count;
        }
        Ok(())
    }

    fn update_issuer(
        &self,
        name: &str,
        update: impl FnOnce(&mut IssuerStatus) -> Result<()>,
    ) -> Result<()> {
        self.suspend_keys_after_restore()?;
        let restore_count = self.change_lock.lock();
        let issuer = self.issuers.read().get(name).cloned();
        let issuer = issuer.unwrap_or_else(|| Arc::new(Issuer::new(IssuerStatus::default())));
        let mut status = issuer.status.read().clone();
        update(&mut status)?;
        let stored = StoredIssuer { status, restore_count: *restore_count };
        self.store.set_node_state(STATE_NAME, &[(name.into(), Some(codec::encode(&stored)))])?;
        issuer.set_status(stored.status);
        self.issuers.write().insert(name.into(), issuer);
        self.rollback_detector.invalidate_copies()
    }

    pub(crate) fn verify(&self, token: &str, audience: &str, fence_id: u64) -> Result<Grant> {
        let token = UnverifiedToken::parse(token).ok_or(Refusal::MalformedToken)?;
        let issuer = self.issuers.read().get(&token.claims.issuer).cloned();
        let issuer = issuer.ok_or(Refusal::UnknownKey)?;
        let key_id = token.key_id.clone();
        let key = issuer.status.read().find_key(&key_id)?.parse()?;
        let claims = token.verify(&key)?;
        if claims.audience != audience {
            return Err(Refusal::WrongAudience.into());
        }
        Ok(Grant::new(claims, key_id, issuer, fence_id))
    }
}

impl fmt::Debug for Keyring {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Keyring").field("issuers", &self.issuers()).finish_non_exhaustive()
    }
}
