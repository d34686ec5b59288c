//! Replicated and local commits that share one sync.

use std::fmt;
use std::time::Duration;

use super::batch::Batch;
use super::draft::Draft;
use super::local::LocalCommit;
use super::unsynced::Unsynced;
use crate::error::Result;
use crate::hook::Cause;
use crate::inner::StoreInner;
use crate::model::{Committed, Outcome};

/// The commits of one [`submit_group`](crate::Store::submit_group). Each succeeds or fails by
/// itself, and none starts a sync. Wait for their results after the group has ended.
pub struct CommitGroup<'a> {
    inner: &'a StoreInner,
}

impl CommitGroup<'_> {
    pub(crate) fn run<T: Send + Sync + 'static>(
        inner: &StoreInner,
        commit: impl FnOnce(&CommitGroup) -> T,
    ) -> Unsynced<T> {
        let value = commit(&CommitGroup { inner });
        // Each commit's own result reports a failed sync.
        Unsynced::new(Some(inner.log.ticket()), |_| value).schedule_sync(Duration::ZERO)
    }

    /// As [`Store::apply_batch`](crate::Store::apply_batch).
    pub fn apply_batch(&self, transactions: &[impl AsRef<[u8]>]) -> Unsynced<Vec<Result<Outcome>>> {
        Batch::commit(self.inner, transactions, Cause::Replicated, false)
            .into_unsynced(transactions, |results| results)
    }

    /// As [`Store::try_write`](crate::Store::try_write).
    pub fn try_write<T: Send + Sync + 'static, E: From<crate::Error> + Send + Sync + 'static>(
        &self,
        build: impl FnOnce(&mut Draft) -> Result<T, E>,
    ) -> Unsynced<Result<Committed<T>, E>> {
        LocalCommit::commit(self.inner, build).into_unscheduled()
    }
}

impl fmt::Debug for CommitGroup<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("CommitGroup").finish_non_exhaustive()
    }
}
