//! Group commit: frames queue up while one sync runs, and share the next.
//!
//! A thread that waits for its frame runs the sync itself if none is running, so a single caller
//! needs no context switch. A background thread syncs for callers that do not block.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};
use std::{fmt, io};

use foldhash::HashMap;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::appender::Appender;
use super::frame_builder::MAX_IDLE_BUFFER_BYTES;
use super::preallocation::Preallocation;
use crate::Position;
use crate::log::segment::directory::LogDirectory;
use crate::log::segment::file::Segment;
use crate::log::segment::frame::FrameHeader;
use crate::log::segment::revocable::{RevocableFile, RevocableFiles};
use crate::log::segment::tail::Tail;
use crate::log::{Error, Result};

/// The log's shared handle, with which any thread can read and wait for syncs.
#[derive(Clone)]
pub struct Log(pub(crate) Arc<LogInner>);

pub(crate) struct LogInner {
    pub directory: LogDirectory,
    /// Never locked together with `state`.
    pub appender: Mutex<Appender>,
    pub reader_files: Mutex<RevocableFiles>,
    /// The sizes of the full segments that have been measured. It is locked after `leases` and
    /// before `state`.
    pub full_sizes: Mutex<HashMap<Position, u64>>,
    pub state: Mutex<State>,
    /// Signals the end of a sync, and closing.
    pub synced: Condvar,
    /// Wakes the background thread.
    sync_requested: Condvar,
    durable_mark: AtomicU64,
    sync_barrier: OnceLock<SyncBarrier>,
}

type SyncBarrier = Box<dyn Fn() -> io::Result<()> + Send + Sync>;

pub(crate) struct State {
    /// The first position of every segment, ascending. The last is `open`.
    pub segments: Vec<Position>,
    pub open: Segment,
    pub durable: Tail,
    pub queued: Tail,
    /// The next group, without what the writer has written ahead of it.
    queue: Vec<u8>,
    /// The offset at which that group begins.
    queue_offset: u64,
    spare_buffer: Vec<u8>,
    preallocation: Preallocation,
    is_syncing: bool,
    /// The time at which the background thread must sync the queue.
    sync_deadline: Option<Instant>,
    pub wakers: Vec<Waker>,
    pub epoch: Arc<Epoch>,
    pub is_closed: bool,
}

/// The period between two recoveries. A failed sync sets the first lost position and the error.
/// Recovery reuses those positions, so each ticket refers to its own epoch.
pub(crate) type Epoch = OnceLock<(Position, Error)>;

/// A handle for waiting until every frame submitted before it is durable.
#[derive(Clone)]
pub struct Ticket {
    log: Log,
    epoch: Arc<Epoch>,
    next: Position,
}

impl Log {
    pub(crate) fn new(
        directory: LogDirectory,
        segments: Vec<Position>,
        open: Segment,
        appender: Appender,
        tail: Tail,
    ) -> Self {
        let state = Mutex::new(State {
            segments,
            open,
            durable: tail,
            queued: tail,
            queue: Vec::new(),
            queue_offset: tail.offset,
            spare_buffer: Vec::new(),
            preallocation: Preallocation::default(),
            is_syncing: false,
            sync_deadline: None,
            wakers: Vec::new(),
            epoch: Arc::default(),
            is_closed: false,
        });
        Self(Arc::new(LogInner {
            directory,
            appender: Mutex::new(appender),
            reader_files: Mutex::default(),
            full_sizes: Mutex::default(),
            state,
            synced: Condvar::new(),
            sync_requested: Condvar::new(),
            durable_mark: tail.mark.into(),
            sync_barrier: OnceLock::new(),
        }))
    }

    /// Runs `barrier` before each group is written, to sync the files that its entries refer to.
    /// Its error fails the group. Only the first call has an effect.
    pub fn set_sync_barrier(&self, barrier: impl Fn() -> io::Result<()> + Send + Sync + 'static) {
        let _ = self.0.sync_barrier.set(Box::new(barrier));
    }

    /// The mark that the writer attached to the last synced frame.
    pub fn durable_mark(&self) -> u64 {
        self.0.durable_mark.load(Ordering::Acquire)
    }

    /// The positions that the log holds durably.
    pub fn positions(&self) -> Range<Position> {
        let state = self.0.state.lock();
        state.segments[0]..state.durable.next
    }

    /// Closes the readers' files of the segments before `end`. Each reader then reopens the segment
    /// that holds its position.
    pub fn revoke_files(&self, end: Position) {
        self.0.reader_files.lock().revoke(Position(0)..end);
    }

    /// The durable positions of each segment, oldest first.
    pub fn segment_positions(&self) -> Vec<Range<Position>> {
        let state = self.0.state.lock();
        let ends = state.segments.iter().skip(1).chain([&state.durable.next]);
        state.segments.iter().zip(ends).map(|(first, end)| *first..*end).collect()
    }

    /// The first position of the segment that holds `position`, unless it has been pruned.
    pub(crate) fn find_segment(&self, position: Position) -> Option<Position> {
        let segments = &self.0.state.lock().segments;
        segments[..segments.partition_point(|first| *first <= position)].last().copied()
    }

    /// A ticket for everything submitted so far.
    pub fn ticket(&self) -> Ticket {
        self.create_ticket(&self.0.state.lock())
    }

    /// A ticket that has failed with `cause`. It has no effect on the log or on other tickets.
    pub fn failed_ticket(&self, cause: Error) -> Ticket {
        let epoch = Arc::new(Epoch::from((Position(0), cause)));
        Ticket { log: self.clone(), epoch, next: Position(1) }
    }

    fn create_ticket(&self, state: &State) -> Ticket {
        Ticket { log: self.clone(), epoch: Arc::clone(&state.epoch), next: state.queued.next }
    }

    /// Queues a frame that ends at `tail`, and returns its ticket and the length of its group.
    pub(crate) fn enqueue(
        &self,
        mut header: FrameHeader,
        body: &[u8],
        tail: Tail,
    ) -> (Ticket, u64) {
        let state = &mut *self.0.state.lock();
        if state.queue.is_empty() {
            state.queue_offset = state.queued.offset;
        }
        if !body.is_empty() && state.epoch.get().is_none() {
            header.group_offset = (state.queued.offset - state.queue_offset) as u32;
            header.append_to(&mut state.queue, state.open.salt);
            state.queue.extend_from_slice(body);
        }
        state.queued = tail;
        (self.create_ticket(state), tail.offset.saturating_sub(state.queue_offset))
    }

    /// Moves the end of an idle log: to a new segment, or back after a failure.
    pub(crate) fn reset(&self, state: &mut State, tail: Tail) {
        state.durable = tail;
        state.queued = tail;
        state.preallocation = Preallocation::default();
        self.0.durable_mark.store(tail.mark, Ordering::Release);
    }

    pub(crate) fn run_syncs(&self) {
        let mut state = self.0.state.lock();
        while !state.is_closed {
            match state.sync_deadline {
                Some(_) if state.queue.is_empty() => state.sync_deadline = None,
                Some(sync_deadline) if sync_deadline > Instant::now() => {
                    self.0.sync_requested.wait_until(&mut state, sync_deadline);
                }
                Some(_) if !state.is_syncing => self.sync(&mut state),
                _ => self.0.sync_requested.wait(&mut state),
            }
        }
    }

    pub(crate) fn close(&self) {
        let mut state = self.0.state.lock();
        state.is_closed = true;
        self.0.sync_requested.notify_one();
        self.notify_waiters(&mut state);
        // Readers may outlive the log, and the next process to open it may purge these files.
        state.open.file = RevocableFile::new_revoked(state.open.first);
        drop(state);
        self.revoke_files(Position(u64::MAX));
    }

    fn sync(&self, state: &mut MutexGuard<State>) {
        debug_assert!(!state.is_syncing);
        let spare_buffer = std::mem::take(&mut state.spare_buffer);
        let mut group = std::mem::replace(&mut state.queue, spare_buffer);
        let segment = state.open.clone();
        let start = state.durable;
        let end = state.queued;
        state.is_syncing = true;
        state.sync_deadline = None;
        let zero_count = state.preallocation.extend_after(start.offset..end.offset);
        let synced =
            MutexGuard::unlocked(state, || self.write_group(&segment, &group, zero_count, end));
        state.is_syncing = false;
        match synced {
            Ok(()) => {
                state.durable = end;
                self.0.durable_mark.store(end.mark, Ordering::Release);
            }
            Err(error) => {
                tracing::error!(%error, "a log sync failed; writes wait for recovery");
                state.epoch.get_or_init(|| (start.next, error));
                state.queue.clear();
            }
        }
        group.clear();
        group.shrink_to(MAX_IDLE_BUFFER_BYTES);
        state.spare_buffer = group;
        if state.sync_deadline.is_some() {
            self.0.sync_requested.notify_one();
        }
        self.notify_waiters(state);
    }

    fn write_group(
        &self,
        segment: &Segment,
        group: &[u8],
        zero_count: usize,
        end: Tail,
    ) -> Result<()> {
        let _span = tracing::trace_span!("sync", bytes = group.len()).entered();
        let started = Instant::now();
        if let Some(barrier) = self.0.sync_barrier.get() {
            barrier()?;
        }
        self.0.appender.lock().write_group(segment, group, zero_count, end)?;
        metrics::histogram!("applyonce_sync_seconds").record(started.elapsed());
        Ok(())
    }

    fn notify_waiters(&self, state: &mut MutexGuard<State>) {
        self.0.synced.notify_all();
        if !state.wakers.is_empty() {
            let wakers = std::mem::take(&mut state.wakers);
            // Some executors poll from within `wake`.
            MutexGuard::unlocked(state, || wakers.into_iter().for_each(Waker::wake));
        }
    }

    fn schedule_sync(&self, state: &mut State, sync_deadline: Instant) {
        if !state.queue.is_empty()
            && state.sync_deadline.is_none_or(|earlier| sync_deadline < earlier)
        {
            state.sync_deadline = Some(sync_deadline);
            self.0.sync_requested.notify_one();
        }
    }
}

impl State {
    pub fn register(&mut self, waker: &Waker) {
        if !self.wakers.last().is_some_and(|last| last.will_wake(waker)) {
            self.wakers.push(waker.clone());
        }
    }
}

impl Ticket {
    fn get_result(&self, state: &State) -> Option<Result<()>> {
        match self.epoch.get() {
            Some((first_lost, error)) if self.next > *first_lost => Some(Err(error.clone())),
            _ if self.next <= state.durable.next => Some(Ok(())),
            _ if state.is_closed => Some(Err(Error::Closed)),
            _ => None,
        }
    }

    /// Blocks until the ticket's frames are durable.
    ///
    /// # Errors
    ///
    /// The error of the failed sync, or [`Error::Closed`]. The frames may or may not be durable.
    pub fn wait(&self) -> Result<()> {
        let mut state = self.log.0.state.lock();
        loop {
            match self.get_result(&state) {
                Some(result) => return result,
                None if state.is_syncing => self.log.0.synced.wait(&mut state),
                None => self.log.sync(&mut state),
            }
        }
    }

    /// As [`wait`](Self::wait), for a task of any executor.
    ///
    /// # Errors
    ///
    /// As [`wait`](Self::wait).
    pub fn poll(&self, waker: &Waker) -> Poll<Result<()>> {
        let mut state = self.log.0.state.lock();
        if let Some(result) = self.get_result(&state) {
            return Poll::Ready(result);
        }
        state.register(waker);
        self.log.schedule_sync(&mut state, Instant::now());
        Poll::Pending
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_settled(&self) -> bool {
        self.get_result(&self.log.0.state.lock()).is_some()
    }

    /// Whether [`wait`](Self::wait) would succeed at once.
    pub fn is_durable(&self) -> bool {
        matches!(self.get_result(&self.log.0.state.lock()), Some(Ok(())))
    }

    /// Makes the background thread start the sync within `delay`.
    pub fn sync_within(&self, delay: Duration) {
        self.log.schedule_sync(&mut self.log.0.state.lock(), Instant::now() + delay);
    }
}

impl fmt::Debug for Log {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Log").field("directory", &self.0.directory).finish_non_exhaustive()
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Ticket").field("end", &self.next).finish_non_exhaustive()
    }
}
