//! Which tables imports have changed without the log, so that feeds of other tables can continue.

use std::collections::BTreeMap;

use applyonce_audit::Position;
use applyonce_engine::Rows;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::storage::{LogBounds, Meta};

/// Refines [`LogBounds::complete_from`] per table, for as long as only imports have raised it.
///
/// Whatever rebases the position offset must reset this row: a table feed would otherwise accept an
/// earlier public position, which now refers to another entry.
#[derive(Default, Serialize, Deserialize)]
pub struct ImportGaps {
    /// The value of `complete_from` that this row refines. If an install or a repair has changed
    /// that since, it holds forevery table.
    refines: Position,
    /// From where the log is complete for the tables that are not listed.
    other_tables: Position,
    tables: BTreeMap<String, Position>,
}

impl Meta for ImportGaps {
    const NAME: &str = "import gaps";
}

impl ImportGaps {
    /// The row, or its equivalent for all tables if it is out of date.
    pub fn load_current(rows: &impl Rows) -> Result<Self> {
        let complete_from = LogBounds::load(rows)?.complete_from;
        let gaps = Self::load(rows)?;
        if gaps.refines == complete_from {
            return Ok(gaps);
        }
        Ok(Self { refines: complete_from, other_tables: complete_from, tables: BTreeMap::new() })
    }

    /// The first position from which the log holds every change to `table`.
    pub fn get_complete_from(rows: &impl Rows, table: &str) -> Result<Position> {
        let gaps = Self::load_current(rows)?;
        Ok(gaps.tables.get(table).copied().unwrap_or(gaps.other_tables))
    }

    /// Records that an import into `tables` alone has raised the store's `complete_from`.
    pub fn record_import(
        &mut self,
        tables: impl IntoIterator<Item = String>,
        complete_from: Position,
    ) {
        self.refines = complete_from;
        self.tables.extend(tables.into_iter().map(|table| (table, complete_from)));
    }
}
