//! The log position that the rows reflect, and upper bounds on their versions.

use applyonce_audit::{Position, Version, codec};
use serde::{Deserialize, Serialize};

use super::metadata::Meta;
use super::replicated_versions::ReplicatedVersions;
use super::table_filter::TableFilter;
use crate::error::Result;
use crate::storage::metadata;

/// The checkpoint state. Recovery replays the log after `position`.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Progress {
    /// The last log entry that the rows reflect.
    pub position: Position,
    /// No stamp in any row has a higher version.
    pub highest_version: Version,
    /// No forget marker has a higher version.
    pub highest_marker: Option<Version>,
    /// No message in the log has a higher version.
    pub highest_message: Option<Version>,
    /// No write that leaves something to collect has a higher version.
    pub highest_collectable: Option<Version>,
    /// Whether any table may have been truncated.
    pub has_truncates: bool,
    pub replicated_versions: ReplicatedVersions,
    /// Whether any record may have had an expiry, a gap, or a patch that found no record to update.
    pub has_extended_rows: bool,
    /// The tables in which a commit has seen a residency.
    pub tables_with_residency: TableFilter,
}

impl Meta for Progress {
    const NAME: &str = "progress";

    fn decode(row: Option<Vec<u8>>) -> Result<Self> {
        let Some(mut row) = row else { return Ok(Self::default()) };
        metadata::decode(&row, Self::NAME).or_else(|_| {
            // A row of format 1 lacks the last three fields.
            codec::append(&mut row, &(ReplicatedVersions::Unknown, false, TableFilter::default()));
            metadata::decode(&row, Self::NAME)
        })
    }
}
