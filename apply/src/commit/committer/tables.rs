//! Changing the options of a table.

use applyonce_audit::Limits;
use applyonce_engine::Cursor;

use super::Committer;
use crate::error::Result;
use crate::merge::Row;
use crate::storage::{CountedTables, Journal, Keyspace, Meta, StoredTable, StoredTables};
use crate::table::{MergeSchema, TableOptions, Tables};

impl Committer {
    pub fn tables(&self) -> &Tables {
        self.stager.tables()
    }

    /// Provides the merge function of `options`, and stores them if they are new.
    pub fn set_table_options(&mut self, table: &str, options: &TableOptions) -> Result<()> {
        Limits::check_name("table name", table)?;
        if let Some(name) = options.merge_function() {
            Limits::check_name("merge function name", name)?;
        }
        options
            .get_stub_fields()
            .try_for_each(|name| Limits::check_name("stub field name", name))?;
        let mut stored = StoredTables::load(self.rows())?;
        let old = stored.0.remove(table).unwrap_or_default();
        if old != options.stored {
            self.check_hooks()?;
            if self.has_affected_row(table, &old, &options.stored)? {
                return Err(MergeSchema::build_change_error(table, &old, &options.stored));
            }
            if options.stored != StoredTable::default() {
                stored.0.insert(table.into(), options.stored.clone());
            }
            self.commit_rows(|journal| {
                restart_count(journal, table, &old, &options.stored)?;
                journal.save(&stored)
            })?;
        }
        self.stager.provide_merge_function(table, options);
        self.stager.load_tables(self.commit_log.rows())
    }

    /// Whether `table` has a row that would mean something else under the `new` options.
    fn has_affected_row(&self, table: &str, old: &StoredTable, new: &StoredTable) -> Result<bool> {
        // A table without a function has accepted no merge.
        let changes_function =
            old.merge_function.is_some() && old.merge_function != new.merge_function;
        let changes_merge = changes_function || old.is_update_only != new.is_update_only;
        let changes_stubs = old.stub_fields != new.stub_fields;
        let ends_cache = old.is_cache && !new.is_cache;
        if !changes_merge && !changes_stubs && !ends_cache {
            return Ok(false);
        }
        let mut cursor = Cursor::forward(Keyspace::Records.name_range(table));
        while let Some((_, row)) = cursor.next(self.rows())? {
            let row = Row::decode(Some(row))?.retained();
            let is_tombstone =
                !row.state().exists() && row.patched.is_none() && row.extension.is_empty();
            if (changes_merge && !is_tombstone)
                || (changes_stubs && !row.residency.is_empty())
                || ((changes_stubs || ends_cache) && !row.gaps().is_empty())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Has maintenance count the records of `table`, if the `new` options change which ones count.
fn restart_count(
    journal: &mut Journal,
    table: &str,
    old: &StoredTable,
    new: &StoredTable,
) -> Result<()> {
    let is_counted = old.budget_bytes.is_some()
        && old.is_cache == new.is_cache
        && old.stub_fields == new.stub_fields;
    if new.budget_bytes.is_none() || is_counted {
        return Ok(());
    }
    let mut counted = CountedTables::load(&journal.buffer)?;
    counted.0.insert(table.into(), Some(Vec::new().into()));
    journal.save(&counted)
}
