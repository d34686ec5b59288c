//! Waiting for an entry to become durable, without any file access.

use std::fmt;
use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::time::Instant;

use parking_lot::Mutex;

use super::{Error, Log, Result};
use crate::Position;

/// Waits for entries on behalf of a task of any executor.
pub struct Watcher {
    log: Log,
    waker_slot: Arc<WakerSlot>,
}

/// The waker of the task that polls a watcher. It is registered with the log once, however often
/// the task polls.
#[derive(Default)]
struct WakerSlot(Mutex<Option<Waker>>);

impl Wake for WakerSlot {
    fn wake(self: Arc<Self>) {
        let task = self.0.lock().take();
        if let Some(waker) = task {
            waker.wake();
        }
    }
}

impl Log {
    /// A watcher of this log.
    pub fn create_watcher(&self) -> Watcher {
        Watcher { log: self.clone(), waker_slot: Arc::default() }
    }

    /// Waits for the entry at `position`, and returns whether it became durable before `deadline`.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`] if the log is closed first.
    pub fn wait_for_entry(&self, position: Position, deadline: Option<Instant>) -> Result<bool> {
        let mut state = self.0.state.lock();
        while position >= state.durable.next {
            match deadline {
                _ if state.is_closed => return Err(Error::Closed),
                Some(deadline) if deadline <= Instant::now() => return Ok(false),
                Some(deadline) => _ = self.0.synced.wait_until(&mut state, deadline),
                None => self.0.synced.wait(&mut state),
            }
        }
        Ok(true)
    }
}

impl Watcher {
    /// Ready once the entry at `position` is durable.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`] if the log is closed first.
    pub fn poll(&self, position: Position, waker: &Waker) -> Poll<Result<()>> {
        let mut state = self.log.0.state.lock();
        if position < state.durable.next {
            Poll::Ready(Ok(()))
        } else if state.is_closed {
            Poll::Ready(Err(Error::Closed))
        } else {
            if self.waker_slot.0.lock().replace(waker.clone()).is_none() {
                state.register(&Arc::clone(&self.waker_slot).into());
            }
            Poll::Pending
        }
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Watcher").finish_non_exhaustive()
    }
}
