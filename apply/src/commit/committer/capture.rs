//! Keeping change capture consistent with the tables' options.

use std::sync::Arc;

use super::Committer;
use crate::commit::RecentForgets;
use crate::error::Result;
use crate::storage::{ChangeBounds, Meta, StoredTables};

impl Committer {
    /// Starts and stops capture as the tables' options say, and restarts it after a restore.
    pub fn configure_capture(&mut self) -> Result<()> {
        let StoredTables(stored) = StoredTables::load(self.rows())?;
        let captured = stored.iter().filter(|(_, options)| options.captures_changes);
        let tables = captured.map(|(table, _)| &**table).collect();
        if ChangeBounds::load(self.rows())?.is_configured(self.rows(), &tables)? {
            return Ok(());
        }
        self.commit_rows(|journal| ChangeBounds::configure(journal, &tables))?;
        self.stager.hooks_mut().recorder.reload(self.commit_log.rows())
    }

    pub fn recent_forgets(&self) -> &Arc<RecentForgets> {
        self.stager.recent_forgets()
    }
}
