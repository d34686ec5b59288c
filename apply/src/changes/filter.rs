//! Which records a change feed selects.

use crate::error::{Error, Result};
use crate::model::ChangePosition;
use crate::storage::{ChangeBounds, Keyspace, keys};

#[derive(Clone, Debug, Default)]
pub struct ChangeFilter {
    /// Each selected table with its record key prefix. Empty selects every captured table.
    tables: Vec<(Box<str>, Vec<u8>)>,
    pub key_prefix: Vec<u8>,
}

impl ChangeFilter {
    pub fn add_table(&mut self, table: &str) {
        self.tables.push((table.into(), Keyspace::Records.build_key(table, &[]).to_vec()));
    }

    pub fn matches(&self, record_key: &[u8]) -> bool {
        let is_in_table = |(_, prefix): &(_, Vec<u8>)| record_key.starts_with(prefix);
        (self.tables.is_empty() || self.tables.iter().any(is_in_table))
            && keys::get_suffix(record_key).starts_with(&self.key_prefix)
    }

    /// The position since which every selected table has been captured.
    pub fn get_captured_since(&self, bounds: &ChangeBounds) -> Result<ChangePosition> {
        if self.tables.is_empty() {
            let has_captured_table = bounds.list_captured_tables().next().is_some();
            return has_captured_table
                .then_some(bounds.configured_at)
                .ok_or(Error::NotCaptured(None));
        }
        let mut latest = ChangePosition::default();
        for (table, _) in &self.tables {
            let Some(Some(since)) = bounds.tables.get(table) else {
                return Err(Error::NotCaptured(Some(table.clone())));
            };
            latest = latest.max(*since);
        }
        Ok(latest)
    }

    /// Fails unless the feed holds every selected change from `position` on.
    pub fn check_complete_from(
        &self,
        bounds: &ChangeBounds,
        position: ChangePosition,
    ) -> Result<()> {
        let captured_since = self.get_captured_since(bounds)?;
        bounds.check_retained(position)?;
        if position.number < captured_since.number {
            let reason = "change capture was enabled or disabled for a selected table after it";
            return Err(Error::ChangesUnavailable { position, reason });
        }
        Ok(())
    }
}
