//! What a store has learned about the versions of replicated transactions. Where no version unit
//! is named, that decides whether local writes take the time or the next number.

use applyonce_audit::Version;
use applyonce_engine::{Cursor, Rows};
use serde::{Deserialize, Serialize};

use super::keys::Keyspace;
use super::receipts::are_all_origins;
use crate::error::Result;
use crate::merge::Row;
use crate::model::{MIN_MICROSECOND_VERSION, is_local_origin};

/// The versions of the transactions that other origins have made.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum ReplicatedVersions {
    /// The rows come from format 1 or from a snapshot, and have yet to be examined.
    #[default]
    Unknown,
    /// There are no such transactions.
    Absent,
    /// All are below [`MIN_MICROSECOND_VERSION`], and this is the highest.
    Small(Version),
    /// At least one is at or above [`MIN_MICROSECOND_VERSION`].
    Large,
}

impl ReplicatedVersions {
    pub fn include(&mut self, version: Version) {
        *self = match *self {
            _ if version >= MIN_MICROSECOND_VERSION => Self::Large,
            Self::Absent => Self::Small(version),
            Self::Small(highest) => Self::Small(highest.max(version)),
            unchanged @ (Self::Unknown | Self::Large) => unchanged,
        };
    }

    /// Derives the value from the stamps in `rows`. It reads all the records only where small
    /// replicated versions are mixed with local writes in microseconds.
    pub fn derive(rows: &impl Rows, node: &str, highest_version: Version) -> Result<Self> {
        let is_local = |origin: &str| is_local_origin(origin, node);
        let has_local_receipts_only = are_all_origins(rows, is_local)?;
        if highest_version < MIN_MICROSECOND_VERSION {
            // Records without any receipt were imported.
            let is_absent = (has_local_receipts_only && highest_version == Version(0))
                || are_all_origins(rows, |_| false)?;
            return Ok(if is_absent { Self::Absent } else { Self::Small(highest_version) });
        }
        if has_local_receipts_only {
            return Ok(Self::Absent);
        }
        let mut found = Self::Absent;
        let mut cursor = Cursor::forward(Keyspace::Records.full_range());
        while found != Self::Large
            && let Some((_, row)) = cursor.next(rows)?
        {
            // A damaged row must not keep the store from opening; `verify` reports it.
            let row = Row::decode(Some(row)).unwrap_or_default();
            for stamp in [row.base_stamp(), row.patched, row.relocated].into_iter().flatten() {
                // A local write is small only if it followed small replicated versions.
                if !is_local(stamp.origin) || stamp.version < MIN_MICROSECOND_VERSION {
                    found.include(stamp.version);
                }
            }
        }
        Ok(found)
    }
}
