//! Deferring work during long commits. Work that needs the commit lock runs only when the lock is
//! free. Until then its messages are queued, while statuses and quorums continue.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::{Node, log_failure};

/// A commit that holds the lock for longer than this is a long one.
const LOCK_TIMEOUT: Duration = Duration::from_millis(100);
/// The lock timeout of each retry during a long commit.
const RETRY_LOCK_TIMEOUT: Duration = Duration::from_millis(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(10);
/// Further messages are dropped, and their senders repeat them.
const MAX_DEFERRED_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct StoreAccess {
    /// Whether a job is committing a batch. Later batches and forgets must wait for it.
    pub is_applying: bool,
    /// Whether the last attempt to lock timed out.
    is_contended: bool,
    /// Whether the next `drive` has work that needs the lock.
    pub has_work: bool,
    /// Senders and messages.
    deferred: VecDeque<(String, Vec<u8>)>,
    deferred_bytes: usize,
}

impl StoreAccess {
    pub fn is_busy(&self) -> bool {
        self.is_applying || self.is_contended
    }

    pub fn has_deferred_messages(&self) -> bool {
        !self.deferred.is_empty()
    }

    pub fn defer_message(&mut self, from: &str, bytes: &[u8]) {
        self.has_work = true;
        if self.deferred_bytes < MAX_DEFERRED_BYTES {
            self.deferred_bytes += bytes.len();
            self.deferred.push_back((from.into(), bytes.into()));
        }
    }

    pub fn get_retry_deadline(&self, now: Duration) -> Option<Duration> {
        self.is_contended.then(|| now + RETRY_INTERVAL)
    }
}

impl Node {
    /// Runs `work` under the commit lock. Returns `None` during a long commit.
    pub(crate) fn try_with_store<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Option<T> {
        if self.store_access.is_applying {
            return None;
        }
        let was_contended = self.store_access.is_contended;
        let commit_lock = Arc::clone(&self.writer.commit_lock);
        let guard =
            commit_lock.try_lock_for(if was_contended { RETRY_LOCK_TIMEOUT } else { LOCK_TIMEOUT });
        self.store_access.is_contended = guard.is_none();
        self.store_access.has_work |= guard.is_none();
        if guard.is_none() && !was_contended {
            self.schedule_statuses();
        }
        let _guard = guard?;
        Some(work(self))
    }

    /// Does the periodic and deferred work that commits, or that otherwise takes the commit lock.
    pub(super) fn run_store_work(&mut self) {
        self.store_access.has_work = false;
        while !self.store_access.is_applying
            && let Some((from, bytes)) = self.store_access.deferred.pop_front()
        {
            self.store_access.deferred_bytes -= bytes.len();
            if let Err(error) = self.receive_deferred(&from, &bytes) {
                tracing::debug!(peer = from, %error, "handling a deferred message failed");
            }
        }
        if self.store_access.is_applying {
            self.store_access.has_work = true;
            return;
        }
        log_failure("saving the member's state", self.save_changed_state());
        if self.availability.is_removed {
            self.resolve_forget_waiters();
            return;
        }
        if std::mem::take(&mut self.horizon.is_due) {
            log_failure("agreeing on the horizon", self.advance_horizon());
        }
        log_failure("finishing forgets", self.advance_forgets());
        log_failure("reconciling receipts", self.reconcile_peers());
    }
}
