//! Waiting for commits without reading them.

use std::task::ready;

use applyonce_audit::Position;
use applyonce_audit::log::{Log, Watcher};

use crate::error::Result;

/// Tells a task that the store has changed, for a server that reads within its own memory budget.
#[derive(Debug)]
pub struct CommitWatcher {
    log: Log,
    watcher: Watcher,
    log_end: Position,
}

impl CommitWatcher {
    pub(crate) fn new(log: &Log) -> Self {
        Self { log: log.clone(), watcher: log.create_watcher(), log_end: log.positions().end }
    }

    /// Returns once any commit has become durable since the last return, or since its creation. It
    /// is safe to cancel.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`](crate::Error::Closed).
    pub async fn wait_for_commit(&mut self) -> Result<()> {
        std::future::poll_fn(|context| {
            ready!(self.watcher.poll(self.log_end, context.waker()))?;
            self.log_end = self.log.positions().end;
            Ok(()).into()
        })
        .await
    }
}
