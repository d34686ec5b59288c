//! A commit that is queued for the store's write thread.

use std::fmt;
use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use super::unsynced::Unsynced;
use crate::error::Error;
use crate::inner::{JobHandle, StoreInner};

/// A commit that the store's write thread makes, and whose result is available after the sync.
///
/// [`wait`](Self::wait) for it, or `.await` it on any executor, which it never blocks. Commits
/// happen in the order of their submission, whether or not they are polled. If the closure of a
/// local write panics, taking the result resumes that panic.
///
/// It holds its input until the commit, so the number of them that a caller keeps bounds its memory.
/// Dropping it does not cancel the commit, until 64 MiB of dropped commits are queued. Then dropping
/// one that was never polled waits for its commit, and dropping one that was polled cancels it.
#[must_use = "only the result says whether the commit is durable"]
pub struct Pending<T>(Box<dyn PendingResult<T>>);

/// The operations of a [`Pending`], without the types that its result is mapped from.
trait PendingResult<T>: Send + Sync {
    fn is_ready(&self) -> bool;
    fn poll(&mut self, waker: &Waker) -> Poll<T>;
    fn wait(&mut self) -> T;
}

impl<T: Send + 'static> Pending<T> {
    /// Queues `commit`, which holds `input_bytes` of memory. `map_error` builds the result if it
    /// cannot be queued.
    pub(crate) fn submit(
        inner: &Arc<StoreInner>,
        input_bytes: usize,
        commit: impl FnOnce(&StoreInner) -> Unsynced<T> + Send + 'static,
        map_error: impl FnOnce(Error) -> T + Send + Sync + 'static,
    ) -> Self {
        // A hook or closure that waited for the result would deadlock.
        let pushed = inner.check_not_reentered().and_then(|()| {
            let job_inner = Arc::clone(inner);
            Ok(inner.write_queue.push(input_bytes, move || commit(&job_inner))?)
        });
        Self(Box::new(match pushed {
            Ok(handle) => Stage::Queued(handle),
            Err(error) => Stage::Syncing(Unsynced::new(None, |_| map_error(error))),
        }))
    }
}

impl<T> Pending<T> {
    /// The same commit, with `map` applied to its result.
    pub fn map<U>(self, map: impl FnOnce(T) -> U + Send + Sync + 'static) -> Pending<U>
    where
        T: 'static,
    {
        Pending(Box::new(Mapped { pending: self, map: Some(map) }))
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_ready(&self) -> bool {
        self.0.is_ready()
    }

    /// Blocks until the commit is synced, in either [`Durability`](crate::Durability).
    pub fn wait(mut self) -> T {
        self.0.wait()
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Pending").field("is_ready", &self.is_ready()).finish_non_exhaustive()
    }
}

impl<T> Future for Pending<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<T> {
        self.0.poll(context.waker())
    }
}

enum Stage<T> {
    Queued(JobHandle<Unsynced<T>>),
    Syncing(Unsynced<T>),
}

impl<T> PendingResult<T> for Stage<T> {
    fn is_ready(&self) -> bool {
        match self {
            Self::Queued(handle) => handle.is_finished_and(Unsynced::is_ready),
            Self::Syncing(unsynced) => unsynced.is_ready(),
        }
    }

    fn poll(&mut self, waker: &Waker) -> Poll<T> {
        loop {
            match self {
                Self::Queued(handle) => *self = Self::Syncing(ready!(handle.poll(waker))),
                Self::Syncing(unsynced) => return unsynced.poll_result(waker),
            }
        }
    }

    fn wait(&mut self) -> T {
        match self {
            Self::Queued(handle) => handle.wait().wait(),
            Self::Syncing(unsynced) => unsynced.wait_and_take(),
        }
    }
}

struct Mapped<T, F> {
    pending: Pending<T>,
    /// `None` once the result has been taken.
    map: Option<F>,
}

impl<T, U, F: FnOnce(T) -> U> Mapped<T, F> {
    #[expect(clippy::expect_used, reason = "a future may not be used once it is ready")]
    fn map_result(&mut self, result: T) -> U {
        self.map.take().expect("the result was already taken")(result)
    }
}

impl<T, U, F: FnOnce(T) -> U + Send + Sync> PendingResult<U> for Mapped<T, F> {
    fn is_ready(&self) -> bool {
        self.pending.is_ready()
    }

    fn poll(&mut self, waker: &Waker) -> Poll<U> {
        self.pending.0.poll(waker).map(|result| self.map_result(result))
    }

    fn wait(&mut self) -> U {
        let result = self.pending.0.wait();
        self.map_result(result)
    }
}
