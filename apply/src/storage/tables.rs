//! The table options that a store remembers.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::metadata::Meta;

/// The tables whose options are not the default ones.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredTables(pub BTreeMap<Box<str>, StoredTable>);

impl StoredTables {
    /// The name and budget of each table that has one.
    pub fn list_budgets(&self) -> impl Iterator<Item = (&str, u64)> {
        self.0.iter().filter_map(|(name, table)| Some((&**name, table.budget_bytes?)))
    }
}

impl Meta for StoredTables {
    const NAME: &str = "tables";
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredTable {
    pub is_update_only: bool,
    pub merge_function: Option<Box<str>>,
    pub is_commutative: bool,
    pub captures_changes: bool,
    /// Sorted.
    pub stub_fields: Vec<Box<str>>,
    pub is_cache: bool,
    pub budget_bytes: Option<u64>,
}
