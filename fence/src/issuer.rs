//! The keys and permissions of one token issuer.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::Refusal;

/// The keys and permissions of an organisation that signs tokens.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct IssuerStatus {
    /// The paths of the shards that it may grant.
    pub may_grant: Vec<String>,
    /// Its trusted public keys, by id. There are two during a rotation.
    pub keys: BTreeMap<String, String>,
    /// The ids of the keys that were trusted before a restore, and must be trusted again or
    /// retired.
    pub suspended: Vec<String>,
    /// The ids of its retired keys.
    pub retired: Vec<String>,
}

/// Shared with every grant, so that a change reaches tokens that were verified before it.
pub(crate) struct Issuer {
    pub status: RwLock<IssuerStatus>,
    /// Incremented after each change of `status`, so that a read detects one without the lock.
    revision: AtomicU64,
}

impl Issuer {
    pub fn new(status: IssuerStatus) -> Self {
        Self { status: status.into(), revision: 1.into() }
    }

    pub fn get_revision(&self) -> u64 {
        self.revision.load(Ordering::SeqCst)
    }

    pub fn set_status(&self, status: IssuerStatus) {
        *self.status.write() = status;
        self.revision.fetch_add(1, Ordering::SeqCst);
    }
}

impl IssuerStatus {
    pub(crate) fn retire_key(&mut self, key_id: &str) {
        self.keys.remove(key_id);
        self.suspended.retain(|id| id != key_id);
        if !self.retired.iter().any(|id| id == key_id) {
            self.retired.push(key_id.into());
        }
    }

    pub(crate) fn suspend_keys(&mut self) {
        self.suspended.extend(std::mem::take(&mut self.keys).into_keys());
    }

    pub(crate) fn find_key(&self, key_id: &str) -> Result<&str, Refusal> {
        match self.keys.get(key_id) {
            Some(key) => Ok(key),
            None if self.retired.iter().any(|id| id == key_id) => Err(Refusal::RetiredKey),
            None => Err(Refusal::UnknownKey),
        }
    }
}
