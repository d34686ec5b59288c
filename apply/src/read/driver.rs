//! Waiting and asynchronous reading, for both kinds of feed.
//!
//! An asynchronous read runs on a thread pool, and reads ahead to amortize the switch of threads.
//! A prefetched item is read again if one of its keys has been forgotten since.

use std::collections::VecDeque;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Instant;

use applyonce_audit::Position;
use applyonce_audit::log::Watcher;
use blocking::Task;
use parking_lot::Mutex;

use crate::commit::catch_panic;
use crate::error::{Error, Result};
use crate::inner::StoreInner;
use crate::storage::PositionOffset;

/// Prefetching stops at either limit. They also bound a task's run of polls without a yield.
const MAX_PREFETCH_ITEMS: usize = 512;
const MAX_PREFETCH_BYTES: usize = 512 << 10;

/// The blocking part of a feed. New items appear only when the durable log grows.
pub trait FeedReader: Send + 'static {
    type Item: Send + 'static;
    type Position: Copy + Send + 'static;

    fn position(&self) -> Self::Position;

    /// Moves to `position`, which this reader has had before.
    fn seek(&mut self, position: Self::Position);

    /// The next item, or `None` at the current end. After an error it can be called again.
    fn read(&mut self) -> Result<Option<Self::Item>>;

    fn get_size_bytes(item: &Self::Item) -> usize;

    /// The tables and keys whose payloads `item` may hold.
    fn list_keys(item: &Self::Item) -> impl Iterator<Item = (&str, &[u8])>;
}

/// Runs a [`FeedReader`] for blocking and asynchronous callers.
pub struct FeedDriver<R: FeedReader> {
    inner: Arc<StoreInner>,
    /// Shared with the task, which may outlive a cancelled call.
    reader: Arc<Mutex<R>>,
    /// The position after the last item that the caller has received.
    position: R::Position,
    watcher: Watcher,
    state: AsyncState<R>,
    /// An error ends an iteration, so that `collect` terminates.
    has_failed: bool,
}

enum AsyncState<R: FeedReader> {
    Idle,
    Reading(Task<Prefetched<R>>),
    Draining(Prefetched<R>),
    /// There is no item until the log holds this position.
    Waiting(Position),
}

struct Prefetched<R: FeedReader> {
    /// Each item, with the position after it.
    items: VecDeque<(R::Item, R::Position)>,
    /// The reader's last position, which is also past any items that it skipped.
    end_position: R::Position,
    stop: Stop,
    /// The durable end of the log, and its offset, before the first item was read.
    log_end: Position,
    offset: PositionOffset,
}

enum Stop {
    Limit,
    End,
    Failure(Error),
}

impl<R: FeedReader> FeedDriver<R> {
    pub fn new(inner: &Arc<StoreInner>, reader: R) -> Self {
        Self {
            inner: Arc::clone(inner),
            position: reader.position(),
            reader: Arc::new(Mutex::new(reader)),
            watcher: inner.log.create_watcher(),
            state: AsyncState::Idle,
            has_failed: false,
        }
    }

    pub fn inner(&self) -> &Arc<StoreInner> {
        &self.inner
    }

    pub fn position(&self) -> R::Position {
        self.position
    }

    /// Runs `action` on the reader at the caller's position, and drops what was prefetched.
    pub fn with_reader<T>(&mut self, action: impl FnOnce(&mut R) -> T) -> T {
        self.state = AsyncState::Idle;
        let mut reader = self.reader.lock();
        reader.seek(self.position);
        let result = action(&mut reader);
        self.position = reader.position();
        result
    }

    /// As [`Iterator::next`].
    pub fn read_next(&mut self) -> Option<Result<R::Item>> {
        if std::mem::take(&mut self.has_failed) {
            return None;
        }
        let result = self.with_reader(R::read);
        self.has_failed = result.is_err();
        result.transpose()
    }

    pub fn recv(&mut self) -> Result<R::Item> {
        loop {
            if let Some(item) = self.recv_before(None)? {
                return Ok(item);
            }
        }
    }

    pub fn recv_before(&mut self, deadline: Option<Instant>) -> Result<Option<R::Item>> {
        loop {
            let log_end = self.inner.log.positions().end;
            let item = self.with_reader(R::read)?;
            if item.is_some() || !self.inner.log.wait_for_entry(log_end, deadline)? {
                return Ok(item);
            }
        }
    }

    /// Reads on the calling thread. At the end, it registers `waker` for the next commit.
    pub fn read_or_register(&mut self, waker: &Waker) -> Result<Option<R::Item>> {
        loop {
            let log_end = self.inner.log.positions().end;
            let item = self.with_reader(R::read)?;
            if item.is_some() || self.watcher.poll(log_end, waker)?.is_pending() {
                return Ok(item);
            }
        }
    }

    /// Does no I/O, and takes no lock that is held during I/O.
    pub fn poll_recv(&mut self, context: &mut Context) -> Poll<Result<R::Item>> {
        loop {
            match &mut self.state {
                AsyncState::Idle => self.start_prefetch(MAX_PREFETCH_ITEMS),
                AsyncState::Reading(task) => {
                    self.state = AsyncState::Draining(ready!(Pin::new(task).poll(context)));
                }
                AsyncState::Waiting(log_end) => {
                    ready!(self.watcher.poll(*log_end, context.waker()))?;
                    self.state = AsyncState::Idle;
                }
                AsyncState::Draining(prefetched) => match prefetched.items.pop_front() {
                    Some((item, position)) if prefetched.is_current(&self.inner, &item) => {
                        self.position = position;
                        return Poll::Ready(Ok(item));
                    }
                    // After a close, the next handle may have forgotten anything.
                    Some(_) if self.inner.check_open().is_err() => {
                        self.state = AsyncState::Idle;
                        return Poll::Ready(Err(Error::Closed));
                    }
                    // One item takes the least time, in which another forget could outdate it.
                    Some(_) => self.start_prefetch(1),
                    None => {
                        self.position = prefetched.end_position;
                        let log_end = prefetched.log_end;
                        let stop = std::mem::replace(&mut prefetched.stop, Stop::Limit);
                        self.state = AsyncState::Idle;
                        match stop {
                            Stop::Limit => {}
                            Stop::End => self.state = AsyncState::Waiting(log_end),
                            Stop::Failure(error) => return Poll::Ready(Err(error)),
                        }
                    }
                },
            }
        }
    }

    fn start_prefetch(&mut self, max_items: usize) {
        let inner = Arc::clone(&self.inner);
        let reader = Arc::clone(&self.reader);
        let position = self.position;
        let prefetch = move || Prefetched::read(&inner, &mut *reader.lock(), position, max_items);
        self.state = AsyncState::Reading(blocking::unblock(prefetch));
    }
}

impl<R: FeedReader> Prefetched<R> {
    fn read(inner: &StoreInner, reader: &mut R, from: R::Position, max_items: usize) -> Self {
        let log_end = inner.log.positions().end;
        let offset = inner.get_position_offset();
        let mut items = VecDeque::new();
        let mut size_bytes = 0;
        reader.seek(from);
        let stop = loop {
            if items.len() >= max_items || size_bytes >= MAX_PREFETCH_BYTES {
                break Stop::Limit;
            }
            match catch_panic(|| reader.read()) {
                Ok(Some(item)) => {
                    size_bytes += R::get_size_bytes(&item);
                    items.push_back((item, reader.position()));
                }
                Ok(None) => break Stop::End,
                Err(error) => break Stop::Failure(error),
            }
        };
        Self { items, end_position: reader.position(), stop, log_end, offset }
    }

    /// Whether no forget or install that has been acknowledged since the read can affect `item`.
    fn is_current(&self, inner: &StoreInner, item: &R::Item) -> bool {
        if inner.get_position_offset().0 != self.offset.0 || inner.check_open().is_err() {
            return false;
        }
        let may_be_forgotten =
            |(table, key)| inner.recent_forgets.may_have_forget_from(table, key, self.log_end);
        // A forget that is not yet durable has not been acknowledged.
        !R::list_keys(item).any(may_be_forgotten) || inner.log.positions().end == self.log_end
    }
}
