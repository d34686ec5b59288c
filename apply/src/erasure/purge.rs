//! The record of a purge.

use applyonce_engine::{Cursor, Rows};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::model::Time;
use crate::storage::{Keyspace, metadata};

/// The record of one completed purge.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Purge {
    /// The number of the first forget that it covers.
    pub first_forget: u64,
    /// The number of the last forget that it covers.
    pub last_forget: u64,
    /// When it began.
    pub started_at: Time,
    /// When the last old file was gone.
    pub finished_at: Time,
    /// How many log segments it read.
    pub segments_checked: u64,
    /// How many of them it rewrote.
    pub segments_rewritten: u64,
    /// How many counter rows of forgotten keys it left out of the new engine.
    pub counter_rows_dropped: u64,
    /// The engine whose files it replaced.
    pub engine: String,
    /// How many bytes of live rows it copied to the new ones.
    pub engine_bytes_copied: u64,
}

impl Purge {
    /// The purge that covers the forget with number `forget`. A purge's row is keyed by its last
    /// forget.
    pub(super) fn find_covering(rows: &impl Rows, forget: u64) -> Result<Option<Self>> {
        let mut cursor = Cursor::forward(
            Keyspace::Purges.full_range().at_least(&Keyspace::Purges.build_numbered_key(forget)),
        );
        cursor.next(rows)?.map(|(_, row)| metadata::decode(row, "purge record")).transpose()
    }
}
