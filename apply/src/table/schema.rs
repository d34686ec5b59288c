//! Comparing the table options that shape merged state.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::storage::{StoredTable, StoredTables};

/// The table options that shape merged state. Replicas converge only if theirs are equal, so a
/// host's transport should [compare](Self::check_matches) them before it exchanges transactions.
/// The mesh and snapshot installs do.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MergeSchema(BTreeMap<Box<str>, MergeOptions>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct MergeOptions {
    is_update_only: bool,
    merge_function: Option<Box<str>>,
    stub_fields: Vec<Box<str>>,
    is_cache: bool,
}

impl MergeSchema {
    pub(crate) fn new(tables: &StoredTables) -> Self {
        let all = tables.0.iter().map(|(name, table)| (name.clone(), MergeOptions::new(table)));
        Self(all.filter(|(_, options)| *options != MergeOptions::default()).collect())
    }

    /// Checks that `other`, a peer's schema, equals this one.
    ///
    /// # Errors
    ///
    /// [`Error::TableMismatch`], for the first table that differs.
    pub fn check_matches(&self, other: &Self) -> Result<()> {
        let mut tables = self.0.keys().chain(other.0.keys());
        let Some(table) = tables.find(|table| self.0.get(*table) != other.0.get(*table)) else {
            return Ok(());
        };
        let describe = |schema: &Self| schema.0.get(table).cloned().unwrap_or_default().to_string();
        Err(Error::TableMismatch {
            table: table.clone(),
            local: describe(self).into(),
            other: describe(other).into(),
        })
    }

    /// The error for a change of options that the existing records of `table` do not allow.
    pub(crate) fn build_change_error(table: &str, old: &StoredTable, new: &StoredTable) -> Error {
        Error::TableNotEmpty {
            table: table.into(),
            remembered: MergeOptions::new(old).to_string().into(),
            given: MergeOptions::new(new).to_string().into(),
        }
    }
}

impl MergeOptions {
    fn new(table: &StoredTable) -> Self {
        let StoredTable { is_update_only, merge_function, stub_fields, is_cache, .. } =
            table.clone();
        Self { is_update_only, merge_function, stub_fields, is_cache }
    }
}

impl fmt::Display for MergeOptions {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { is_update_only, stub_fields, is_cache, .. } = self;
        write!(
            f,
            "update_only = {is_update_only}, stub_fields = {stub_fields:?}, cache = {is_cache}, "
        )?;
        match &self.merge_function {
            Some(name) => write!(f, "merge function {name:?}"),
            None => f.write_str("no merge function"),
        }
    }
}
