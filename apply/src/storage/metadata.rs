//! The store's internal state. It is kept in rows, so views and checkpoints include it with the
//! records.

use std::collections::BTreeMap;

use applyonce_audit::{Position, Version, codec};
use applyonce_engine::Rows;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::keys::{Key, Keyspace};
use crate::error::{Error, Result};
use crate::model::Versions;

/// A value with a row of its own. A store without the row has the default.
pub trait Meta: Default + Serialize + DeserializeOwned {
    const NAME: &str;

    fn key() -> Key {
        Keyspace::Meta.build_key(Self::NAME, &[])
    }

    fn load(rows: &(impl Rows + ?Sized)) -> Result<Self> {
        Self::decode(rows.get(&Self::key())?)
    }

    fn decode(row: Option<Vec<u8>>) -> Result<Self> {
        row.map_or_else(|| Ok(Self::default()), |row| decode(&row, Self::NAME))
    }
}

/// Decodes a stored row; `what` names it if it is damaged.
pub fn decode<'a, T: Deserialize<'a>>(row: &'a [u8], what: &'static str) -> Result<T> {
    codec::decode(row).ok_or(Error::DamagedRow(what))
}

/// The hooks whose rows are complete, with their versions.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct HookVersions(pub BTreeMap<Box<str>, u32>);

impl Meta for HookVersions {
    const NAME: &str = "hooks";
}

/// Which part of the log is valid, and which part is a complete history.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct LogBounds {
    /// Entries before this belong to a state that an install has replaced.
    pub first: Position,
    /// From this position on, every change to a record is in the log.
    pub complete_from: Position,
}

impl Meta for LogBounds {
    const NAME: &str = "log";
}

/// How many times this store has been restored.
#[derive(Default, Serialize, Deserialize)]
pub struct RestoreCount(pub u64);

impl Meta for RestoreCount {
    const NAME: &str = "restores";
}

/// The unit that a program has named, if any has.
#[derive(Default, Serialize, Deserialize)]
pub struct StoredVersionUnit(pub Option<Versions>);

impl Meta for StoredVersionUnit {
    const NAME: &str = "version unit";
}

/// A transaction that the rows reflect, and the position that it has or will have in the log.
#[derive(Default, Serialize, Deserialize)]
pub struct PendingLogEntry(pub Option<(Position, serde_bytes::ByteBuf)>);

impl Meta for PendingLogEntry {
    const NAME: &str = "owed";
}

/// How much of its log a store keeps. It deletes whole segments, oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// The log is pruned to this size; 1 GiB by default.
    pub bytes: u64,
    /// Cursors and running backups delay pruning up to this size; 8 GiB by default.
    pub cap_bytes: u64,
}

impl Retention {
    /// Keeps the whole log, forever.
    pub const EVERYTHING: Self = Self { bytes: u64::MAX, cap_bytes: u64::MAX };
}

impl Default for Retention {
    fn default() -> Self {
        Self { bytes: 1 << 30, cap_bytes: 8 << 30 }
    }
}

impl Meta for Retention {
    const NAME: &str = "retention";
}

/// The three stages of a store's horizon. Each is at or below the one before.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Horizon {
    /// This store makes no write at or below this version.
    pub promised: Option<Version>,
    /// No store makes a write at or below this version, and this one has received all that were
    /// made. An unseen write at or below it is rejected with `BelowHorizon`.
    pub effective: Option<Version>,
    /// Tombstones and stamps at or below this version have been collected.
    pub collected: Option<Version>,
}

impl Meta for Horizon {
    const NAME: &str = "horizon";
}

impl Horizon {
    pub(crate) fn max_by_stage(self, other: Self) -> Self {
        Self {
            promised: self.promised.max(other.promised),
            effective: self.effective.max(other.effective),
            collected: self.collected.max(other.collected),
        }
    }
}
