//! The status of the change feed.

use applyonce_engine::Rows;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::model::ChangePosition;
use crate::storage::{ChangeBounds, ChangeHead, Meta, read_change_cursors};

/// The change feed at one moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ChangeStatus {
    /// The tables that have change capture.
    pub tables: Vec<String>,
    /// The oldest retained position.
    pub first_position: ChangePosition,
    /// The position after the last durable change.
    pub next_position: ChangePosition,
    /// The size of the retained changes, to which the store's [`Retention`](crate::Retention)
    /// applies.
    pub retained_bytes: u64,
    /// Each change cursor's name and position.
    pub cursors: Vec<(String, ChangePosition)>,
}

impl ChangeStatus {
    /// `None` if the store has never captured a table.
    pub(crate) fn load(rows: &impl Rows) -> Result<Option<Self>> {
        let bounds = ChangeBounds::load(rows)?;
        if bounds.tables.is_empty() {
            return Ok(None);
        }
        let head = ChangeHead::load(rows)?;
        Ok(Some(Self {
            tables: bounds.list_captured_tables().map(Into::into).collect(),
            first_position: bounds.first,
            next_position: head.next,
            retained_bytes: bounds.get_retained_bytes(&head),
            cursors: read_change_cursors(rows)?,
        }))
    }
}
