//! The methods of [`Store`] that read its change feed, and that remember positions in it.

use applyonce_audit::codec;
use applyonce_engine::Rows;

use super::Store;
use crate::changes::{ChangePosition, ChangeQuery};
use crate::error::Result;
use crate::read::CommitWatcher;
use crate::storage::{ChangeBounds, Meta, build_change_cursor_key};

impl Store {
    /// Starts to open a [change feed](crate::changes).
    pub fn changes(&self) -> ChangeQuery {
        ChangeQuery::new(&self.inner)
    }

    /// A watcher of the commits that become durable from now on.
    pub fn watch_commits(&self) -> CommitWatcher {
        CommitWatcher::new(&self.inner.log)
    }

    /// Durably saves `position` for the reader `name`, which can
    /// [resume](ChangeQuery::resume_cursor) from it. Retention keeps the changes from there, up to
    /// its cap, and certificates list the cursor until it has passed their forget.
    ///
    /// # Errors
    ///
    /// [`Error::ChangesUnavailable`](crate::Error::ChangesUnavailable) if `position` is not valid;
    /// [`Error::Invalid`](crate::Error::Invalid) if `name` exceeds the limits; or a write error.
    pub fn save_change_cursor(&self, name: &str, position: ChangePosition) -> Result<()> {
        let key = build_change_cursor_key(name)?;
        self.inner.with_commit_lock_synced(|committer| {
            ChangeBounds::load(committer.rows())?.check_position(committer.rows(), position)?;
            committer.commit_rows(|journal| journal.set(&key, Some(&codec::encode(&position))))
        })
    }

    /// Removes a change cursor, and returns whether it existed.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if `name` exceeds the limits, or a write error.
    pub fn remove_change_cursor(&self, name: &str) -> Result<bool> {
        let key = build_change_cursor_key(name)?;
        self.inner.with_commit_lock_synced(|committer| {
            let exists = committer.rows().get(&key)?.is_some();
            if exists {
                committer.commit_rows(|journal| journal.set(&key, None))?;
            }
            Ok(exists)
        })
    }
}
