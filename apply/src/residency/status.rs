//! The usage of the tables that have a budget.

use applyonce_engine::Rows;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::storage::{CountedTables, Keyspace, Meta, StoredTables, TableUsage};

/// What a table holds of its [budget](crate::TableOptions::budget_bytes).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CacheStatus {
    /// The table.
    pub table: String,
    /// Its budget.
    pub budget_bytes: u64,
    /// The estimated disk space of its records that have a body or fill to evict.
    pub used_bytes: u64,
    /// The number of those records.
    pub record_count: u64,
    /// Whether records from before the budget was set have yet to be counted.
    pub is_counting: bool,
}

pub fn read_cache_statuses(rows: &impl Rows) -> Result<Vec<CacheStatus>> {
    let counted = CountedTables::load(rows)?;
    let mut statuses = Vec::new();
    for (table, budget_bytes) in StoredTables::load(rows)?.list_budgets() {
        let usage = TableUsage::load(rows, &Keyspace::Records.build_key(table, &[]))?;
        statuses.push(CacheStatus {
            table: table.into(),
            budget_bytes,
            used_bytes: usage.bytes,
            record_count: usage.record_count,
            is_counting: matches!(counted.0.get(table), Some(Some(_))),
        });
    }
    Ok(statuses)
}
