//! The public form of a store's forget requests.

use applyonce_audit::{Identity, Stamp, Version};
use applyonce_engine::{Cursor, KeyRange, Rows};
use serde::{Deserialize, Serialize};

use super::purge::Purge;
use crate::error::{Error, Result};
use crate::model::Time;
use crate::read::View;
use crate::storage::{ForgetBacklog, Keyspace, Meta, StoredForget, keys};

/// The stage of a forget's erasure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// No read yields the payload, but its bytes may still be in the store's files.
    Logical,
    /// Its bytes are in none of the store's files.
    Physical,
}

/// One request to forget a key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Forget {
    /// Its number in this store, from 1.
    pub number: u64,
    /// The table.
    pub table: String,
    /// The key.
    #[serde(with = "applyonce_audit::json::key")]
    pub key: Vec<u8>,
    /// Every payload on the key at or below this version is erased.
    pub version: Version,
    /// The transaction that contained it.
    pub identity: Identity,
    /// The requestor. It is unknown if the forget arrived as an erased write or in a snapshot.
    pub requestor: Option<String>,
    /// The legal basis, known if the requestor is.
    pub basis: Option<String>,
    /// The actor of the forget's transaction.
    pub actor: Option<String>,
    /// The stage of its erasure.
    pub stage: Stage,
    /// When this store committed it, which completed the logical stage.
    pub requested_at: Time,
    /// The purge that completed the physical stage.
    pub purge: Option<Purge>,
}

impl Forget {
    fn new(number: u64, request: StoredForget, purge: Option<Purge>) -> Result<Self> {
        let (table, key) =
            keys::split_key(request.record).ok_or(Error::DamagedRow("forget request"))?;
        let Stamp { version, origin, log_key, .. } = request.stamp;
        Ok(Self {
            number,
            table,
            key: key.into(),
            version,
            identity: Identity { origin, log_key },
            requestor: request.requestor.map(Into::into),
            basis: request.basis.map(Into::into),
            actor: request.actor.map(Into::into),
            stage: if purge.is_some() { Stage::Physical } else { Stage::Logical },
            requested_at: request.time,
            purge,
        })
    }
}

impl View {
    /// Every forget that this store has committed, oldest first.
    pub fn forgets(&self) -> impl Iterator<Item = Result<Forget>> + Send + use<> {
        iter_forgets(self.rows.clone(), Keyspace::Forgets.full_range())
    }

    /// The forgets that await their purge, oldest first.
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn pending_forgets(&self) -> Result<impl Iterator<Item = Result<Forget>> + Send + use<>> {
        let purged = Keyspace::Forgets.build_numbered_key(ForgetBacklog::load(&self.rows)?.purged);
        Ok(iter_forgets(self.rows.clone(), Keyspace::Forgets.full_range().above(&purged)))
    }

    /// The forgets of one key, oldest first.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get).
    pub fn forgets_of(&self, table: &str, key: impl AsRef<[u8]>) -> Result<Vec<Forget>> {
        read_forgets_of(&self.rows, &keys::build_record_key(table, key.as_ref())?)
    }
}

fn iter_forgets<R: Rows>(
    rows: R,
    range: KeyRange,
) -> impl Iterator<Item = Result<Forget>> + use<R> {
    let mut cursor = Cursor::forward(range);
    // Consecutive forgets usually share a purge, so the last one is cached.
    let mut purge: Option<Purge> = None;
    let mut next = move || {
        let Some((key, row)) = cursor.next(&rows)? else { return Ok(None) };
        let number = keys::parse_number(key)?;
        if purge.as_ref().is_none_or(|purge| purge.last_forget < number) {
            purge = Purge::find_covering(&rows, number)?;
        }
        Forget::new(number, StoredForget::decode(row)?, purge.clone()).map(Some)
    };
    std::iter::from_fn(move || next().transpose())
}

/// The forgets of the record with key `record`, oldest first.
pub fn read_forgets_of(rows: &impl Rows, record: &[u8]) -> Result<Vec<Forget>> {
    let index_range = KeyRange::prefix(&keys::build_forget_index_key(record, None));
    let mut cursor = Cursor::forward(index_range);
    let mut forgets = Vec::new();
    while let Some((key, _)) = cursor.next(rows)? {
        let request =
            KeyRange::prefix(&Keyspace::Forgets.build_numbered_key(keys::parse_number(key)?));
        forgets.extend(iter_forgets(rows, request).next().transpose()?);
    }
    Ok(forgets)
}
