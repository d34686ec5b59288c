//! The list of a store's tables, in responses and in the commands' output.

use std::collections::BTreeSet;

use applyonce::{TableOptions, View};
use serde::{Deserialize, Serialize};

/// The response to `GET /v1/tables`.
#[derive(Debug, Deserialize, Serialize)]
pub struct TableList {
    /// The tables that have records or options, in byte order of their names.
    pub tables: Vec<TableStatus>,
}

/// One table and its options.
#[derive(Debug, Deserialize, Serialize)]
pub struct TableStatus {
    /// The table's name.
    pub table: String,
    /// Whether any of its records exists.
    pub has_records: bool,
    /// Whether a patch changes only a record that exists.
    pub update_only: bool,
    /// Whether each change is recorded with the old and the new record.
    pub capture_changes: bool,
    /// The name of its merge function.
    pub merge: Option<String>,
    /// The fields that every node holds.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stub_fields: Vec<String>,
    /// Whether eviction may drop the last copy of a body.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cache: bool,
    /// The disk space for its bodies and fills on this node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub budget_bytes: Option<u64>,
}

impl TableList {
    /// Lists the tables of `view`.
    ///
    /// # Errors
    /// If the view has expired, or on a storage error.
    pub fn read(view: &View) -> applyonce::Result<Self> {
        let options = view.table_options()?;
        let with_records = BTreeSet::from_iter(view.list_tables()?);
        let names = BTreeSet::from_iter(with_records.iter().chain(options.keys()));
        let build_status = |table: &String| {
            let options = options.get(table).cloned().unwrap_or_default();
            TableStatus::new(table, with_records.contains(table), &options)
        };
        Ok(Self { tables: names.into_iter().map(build_status).collect() })
    }
}

impl TableStatus {
    /// Reads the status of `table`, which need not have records or options.
    ///
    /// # Errors
    /// If the view has expired, or on a storage error.
    pub fn read(view: &View, table: &str) -> applyonce::Result<Self> {
        let options = view.table_options()?.remove(table).unwrap_or_default();
        let has_records = view.scan(table).take(1).next().transpose()?.is_some();
        Ok(Self::new(table, has_records, &options))
    }

    fn new(table: &str, has_records: bool, options: &TableOptions) -> Self {
        Self {
            table: table.into(),
            has_records,
            update_only: options.is_update_only(),
            capture_changes: options.captures_changes(),
            merge: options.merge_function().map(Into::into),
            stub_fields: options.get_stub_fields().map(Into::into).collect(),
            cache: options.is_cache(),
            budget_bytes: options.get_budget_bytes(),
        }
    }
}
