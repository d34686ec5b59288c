//! A commit whose result waits for the sync.

use std::fmt;
use std::task::{Poll, Waker};
use std::time::Duration;

use applyonce_audit::log;
use applyonce_audit::log::Ticket;

use crate::model::Durability;

const DEFERRED_SYNC_DELAY: Duration = Duration::from_millis(100);
/// How long a sync is delayed to group small pipelined commits, while no caller waits for it.
pub const GROUP_COMMIT_DELAY: Duration = Duration::from_millis(2);

type Finish<T> = Box<dyn FnOnce(log::Result<()>) -> T + Send + Sync>;

/// A commit that has a log position, and whose result is available after the sync.
///
/// The calling thread made the commit, so this is for threads that may block. A task uses the
/// calls that return a [`Pending`](crate::Pending). Dropping it does not cancel the commit.
#[must_use = "only the result says whether the commit is durable"]
pub struct Unsynced<T> {
    /// `None` if the result depends on no sync.
    ticket: Option<Ticket>,
    /// Builds the result from that of the sync; `None` once the result has been taken.
    finish: Option<Finish<T>>,
}

impl<T> Unsynced<T> {
    pub(crate) fn new(
        ticket: Option<Ticket>,
        finish: impl FnOnce(log::Result<()>) -> T + Send + Sync + 'static,
    ) -> Self {
        Self { ticket, finish: Some(Box::new(finish)) }
    }

    /// Schedules a background sync within `delay`, since the caller may never wait.
    pub(crate) fn schedule_sync(self, delay: Duration) -> Self {
        if let Some(ticket) = &self.ticket {
            ticket.sync_within(delay);
        }
        self
    }

    /// The same commit, with `map` applied to its result.
    pub fn map<U>(mut self, map: impl FnOnce(T) -> U + Send + Sync + 'static) -> Unsynced<U>
    where
        T: 'static,
    {
        Unsynced::new(self.ticket.take(), move |synced| map(self.take_result(synced)))
    }

    /// The result of a blocking call, which waits for the sync only if `durability` requires it.
    pub(crate) fn wait_with_durability(mut self, durability: Durability) -> T {
        if durability == Durability::Deferred
            && let Some(ticket) = self.ticket.take_if(|ticket| !ticket.is_settled())
        {
            ticket.sync_within(DEFERRED_SYNC_DELAY);
        }
        self.wait()
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        self.ticket.as_ref().is_none_or(Ticket::is_settled)
    }

    /// Blocks until the commit is synced, in either [`Durability`].
    pub fn wait(mut self) -> T {
        self.wait_and_take()
    }

    pub(super) fn wait_and_take(&mut self) -> T {
        let synced = self.ticket.as_ref().map_or(Ok(()), Ticket::wait);
        self.take_result(synced)
    }

    /// Takes the result if the sync has finished. Otherwise it starts the sync, and wakes `waker` at
    /// its end. Do not call it again once it has returned the result.
    pub fn poll_result(&mut self, waker: &Waker) -> Poll<T> {
        let synced = match &self.ticket {
            Some(ticket) => ticket.poll(waker),
            None => Poll::Ready(Ok(())),
        };
        synced.map(|synced| self.take_result(synced))
    }

    #[expect(clippy::expect_used, reason = "a future may not be used once it is ready")]
    fn take_result(&mut self, synced: log::Result<()>) -> T {
        self.finish.take().expect("the result was already taken")(synced)
    }
}

impl<T> fmt::Debug for Unsynced<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Unsynced").field("is_ready", &self.is_ready()).finish_non_exhaustive()
    }
}
