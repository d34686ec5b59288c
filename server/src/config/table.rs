//! The `[tables.NAME]` sections of a node's config.

use applyonce::{MergeFunction, TableOptions};
use serde::{Deserialize, Serialize};

/// The options of one table. They replace those that the store remembers for it.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, default)]
pub struct TableConfig {
    /// Whether a patch changes only a record that exists.
    pub update_only: bool,
    /// Whether each change is recorded with the old and the new record.
    pub capture_changes: bool,
    /// The function for `merge` edits.
    pub merge: Option<BuiltInMerge>,
    /// The fields that every node holds, also outside a record's residency and after an eviction.
    pub stub_fields: Vec<String>,
    /// Whether eviction may drop the last copy of a body.
    pub cache: bool,
    /// The disk space for the table's bodies and fills on this node.
    pub budget_bytes: Option<u64>,
}

impl TableConfig {
    /// Converts it to the library's options.
    pub fn build_options(&self) -> TableOptions {
        let options = TableOptions::new()
            .set_update_only(self.update_only)
            .set_capture_changes(self.capture_changes)
            .stub_fields(&self.stub_fields)
            .set_cache(self.cache)
            .set_budget_bytes(self.budget_bytes);
        match self.merge {
            Some(function) => options.merge(function.into()),
            None => options,
        }
    }
}

/// A merge function that every program has.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum), value(rename_all = "snake_case"))]
#[serde(rename_all = "snake_case")]
pub enum BuiltInMerge {
    /// JSON merge patch (RFC 7386)
    JsonMergePatch,
    /// The union of arrays
    SetUnion,
}

impl From<BuiltInMerge> for MergeFunction {
    fn from(function: BuiltInMerge) -> Self {
        match function {
            BuiltInMerge::JsonMergePatch => Self::json_merge_patch(),
            BuiltInMerge::SetUnion => Self::set_union(),
        }
    }
}
