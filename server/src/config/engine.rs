//! The settings that choose a store's engine and version unit.

use applyonce::{Builder, Versions};
use serde::{Deserialize, Serialize};

use crate::error::Result;

/// The unit of a store's versions.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum VersionUnit {
    /// Microseconds since 1970
    Microseconds,
    /// Milliseconds since 1970
    Milliseconds,
    /// Nanoseconds since 1970
    Nanoseconds,
    /// Milliseconds since 1970 as the bits of a float, as the Node.js package stores them
    #[serde(rename = "float-milliseconds")]
    FloatMilliseconds,
    /// A counter that is unrelated to time
    Sequence,
}

impl From<VersionUnit> for Versions {
    fn from(unit: VersionUnit) -> Self {
        match unit {
            VersionUnit::Microseconds => Self::Clock,
            VersionUnit::Milliseconds => Self::Milliseconds,
            VersionUnit::Nanoseconds => Self::Nanoseconds,
            VersionUnit::FloatMilliseconds => Self::FloatMilliseconds,
            VersionUnit::Sequence => Self::Sequence,
        }
    }
}

/// A storage engine.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
pub enum Engine {
    /// LMDB
    Lmdb,
    /// RocksDB, in builds with the feature `rocksdb`
    Rocksdb,
}

impl Engine {
    /// Sets this engine on `builder`, with its default options.
    ///
    /// # Errors
    /// [`MissingEngine`](crate::Error::MissingEngine) if this build lacks it.
    pub fn configure(self, builder: Builder) -> Result<Builder> {
        match self {
            Self::Lmdb => Ok(builder.engine(applyonce::Lmdb::default())),
            #[cfg(feature = "rocksdb")]
            Self::Rocksdb => Ok(builder.engine(applyonce::RocksDb::default())),
            #[cfg(not(feature = "rocksdb"))]
            Self::Rocksdb => Err(crate::Error::MissingEngine("rocksdb".into())),
        }
    }
}
