//! The change feed as an iterator and as a stream.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_core::{FusedStream, Stream};

use super::batch::ChangeBatch;
use super::reader::ChangeReader;
use crate::error::{Error, Result};
use crate::model::ChangePosition;
use crate::read::FeedDriver;

/// Reads durable changes in commit order. As an iterator it returns `None` at the current end, and
/// continues after further commits.
///
/// It holds no view and no queue, so it delays neither commits nor purges. It does not hold back
/// retention either; a [cursor](crate::Store::save_change_cursor) does.
pub struct ChangeFeed(pub(super) FeedDriver<ChangeReader>);

impl ChangeFeed {
    /// The position from which a new feed would continue this one. Unlike a
    /// [batch's](ChangeBatch::position), it also moves past the changes that are not selected.
    pub fn position(&self) -> ChangePosition {
        self.0.position()
    }

    /// Blocks until there is another batch, or the store closes.
    ///
    /// # Errors
    ///
    /// [`Error::ChangesUnavailable`] if retention or an install has passed the feed's position;
    /// [`Error::NotCaptured`] if capture has been disabled; or a storage error.
    pub fn recv(&mut self) -> Result<ChangeBatch> {
        self.0.recv()
    }

    /// As [`recv`](Self::recv), but gives `None` after `timeout`.
    ///
    /// # Errors
    ///
    /// As [`recv`](Self::recv).
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Option<ChangeBatch>> {
        self.0.recv_before(Instant::now().checked_add(timeout))
    }

    /// As [`recv`](Self::recv), for any executor. It reads on a thread pool, and is safe to cancel.
    ///
    /// # Errors
    ///
    /// As [`recv`](Self::recv).
    pub async fn recv_async(&mut self) -> Result<ChangeBatch> {
        std::future::poll_fn(|context| self.0.poll_recv(context)).await
    }

    /// The same feed as a [`Stream`].
    pub fn into_stream(self) -> ChangeStream {
        ChangeStream { feed: Box::new(self), is_terminated: false }
    }
}

impl Iterator for ChangeFeed {
    type Item = Result<ChangeBatch>;

    fn next(&mut self) -> Option<Result<ChangeBatch>> {
        self.0.read_next()
    }
}

impl fmt::Debug for ChangeFeed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("ChangeFeed").field("position", &self.position()).finish_non_exhaustive()
    }
}

/// A [`ChangeFeed`] as a [`Stream`], for any executor. It waits for further commits, and ends when
/// the store closes or after it has yielded an error.
#[derive(Debug)]
#[must_use = "a stream does nothing unless it is polled"]
pub struct ChangeStream {
    feed: Box<ChangeFeed>,
    is_terminated: bool,
}

impl ChangeStream {
    /// As [`ChangeFeed::position`].
    pub fn position(&self) -> ChangePosition {
        ChangeFeed::position(&self.feed)
    }
}

impl Stream for ChangeStream {
    type Item = Result<ChangeBatch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        if self.is_terminated {
            return Poll::Ready(None);
        }
        let result = ready!(self.feed.0.poll_recv(context));
        self.is_terminated = result.is_err();
        match result {
            Err(Error::Closed) => Poll::Ready(None),
            result => Poll::Ready(Some(result)),
        }
    }
}

impl FusedStream for ChangeStream {
    fn is_terminated(&self) -> bool {
        self.is_terminated
    }
}
