//! The methods of [`Store`] and [`View`] for table options.

use std::collections::BTreeMap;

use super::Store;
use crate::error::Result;
use crate::read::View;
use crate::storage::{Meta, StoredTables};
use crate::table::{MergeSchema, TableOptions};

impl Store {
    /// Replaces the options of `table` on this node, as [`Builder::table`](crate::Builder::table)
    /// does at open.
    ///
    /// # Errors
    ///
    /// [`Error::TableNotEmpty`](crate::Error::TableNotEmpty) if the change would alter existing
    /// records; [`Error::Invalid`](crate::Error::Invalid) for a bad name;
    /// [`Error::MissingHook`](crate::Error::MissingHook); or a write error.
    pub fn set_table_options(&self, table: &str, options: TableOptions) -> Result<()> {
        self.inner.with_commit_lock_synced(|committer| {
            committer.set_table_options(table, &options)?;
            committer.configure_capture()
        })
    }
}

impl View {
    /// The tables whose options are not the default ones.
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn table_options(&self) -> Result<BTreeMap<String, TableOptions>> {
        let StoredTables(tables) = StoredTables::load(&self.rows)?;
        Ok(tables.into_iter().map(|(name, stored)| (name.into(), stored.into())).collect())
    }

    /// The options that every replica must share.
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn merge_schema(&self) -> Result<MergeSchema> {
        Ok(MergeSchema::new(&StoredTables::load(&self.rows)?))
    }
}
