//! A queue of blocking jobs and its thread, so that a future can wait for them on any executor.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Poll, Waker};
use std::thread::{self, ThreadId};
use std::time::Duration;
use std::{io, mem};

use parking_lot::{Condvar, Mutex, MutexGuard};

/// The thread exits after this long without a job. The next job starts another.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// The memory that queued jobs without a handle may hold.
const MAX_DETACHED_BYTES: usize = 64 << 20;
/// The size that is counted for each job, in addition to the size of its input.
const JOB_OVERHEAD_BYTES: usize = 1 << 10;

thread_local! {
    static IS_BACKGROUND_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Runs jobs in order on one thread. The thread is not from a shared pool, since all of a pool's
/// threads could be in blocking calls that wait for this queue.
///
/// Like the waiting senders of a bounded channel, each queued job belongs to a [`JobHandle`] that
/// its caller holds, so waiting for the handle is the backpressure. Jobs whose handle was dropped
/// are *detached*, and limited to [`MAX_DETACHED_BYTES`].
pub struct JobQueue(Arc<QueueInner>);

struct QueueInner {
    thread_name: &'static str,
    state: Mutex<QueueState>,
    job_pushed: Condvar,
    job_finished: Condvar,
    /// The number of jobs that have been pushed, which is also the last job's number. Both counts
    /// change only while `state` is locked.
    pushed_count: AtomicU64,
    finished_count: AtomicU64,
}

#[derive(Default)]
struct QueueState {
    /// The jobs that have not started. The last has the number `pushed_count`.
    jobs: VecDeque<Job>,
    detached_bytes: usize,
    thread_id: Option<ThreadId>,
}

struct Job {
    /// `None` if the job was cancelled.
    run: Option<Box<dyn FnOnce() + Send>>,
    /// What the job adds to [`QueueState::detached_bytes`].
    detached_bytes: usize,
}

impl JobQueue {
    pub fn new(thread_name: &'static str) -> Self {
        Self(Arc::new(QueueInner {
            thread_name,
            state: Mutex::default(),
            job_pushed: Condvar::new(),
            job_finished: Condvar::new(),
            pushed_count: AtomicU64::new(0),
            finished_count: AtomicU64::new(0),
        }))
    }

    /// Queues `work`, which holds `input_bytes` of memory. It never blocks, and fails only if the
    /// thread cannot be started.
    pub fn push<T: Send + 'static>(
        &self,
        input_bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<JobHandle<T>> {
        let slot = Arc::new(ResultSlot::new());
        let job_slot = Arc::clone(&slot);
        let run = Box::new(move || job_slot.set(panic::catch_unwind(AssertUnwindSafe(work))));

        let mut state = self.0.state.lock();
        if state.thread_id.is_none() {
            let queue = Arc::clone(&self.0);
            let builder = thread::Builder::new().name(self.0.thread_name.into());
            state.thread_id = Some(builder.spawn(move || queue.run_jobs())?.thread().id());
        }
        state.jobs.push_back(Job { run: Some(run), detached_bytes: 0 });
        let job_number = self.0.pushed_count.fetch_add(1, Ordering::Release) + 1;
        drop(state);
        self.0.job_pushed.notify_one();

        let job_bytes = input_bytes.saturating_add(JOB_OVERHEAD_BYTES);
        Ok(JobHandle { queue: Arc::clone(&self.0), slot, job_number, job_bytes, was_polled: false })
    }

    /// Declares that the current thread's work has no order relative to queued jobs, so that a
    /// backlog does not delay it.
    pub fn mark_background_thread() {
        IS_BACKGROUND_THREAD.set(true);
    }

    /// Blocks until the jobs that have been pushed so far have finished. On the queue's own thread,
    /// and on a [background thread](Self::mark_background_thread), it returns at once.
    #[inline]
    pub fn wait_for_pushed_jobs(&self) {
        let job_number = self.0.pushed_count.load(Ordering::Acquire);
        if !self.0.has_finished(job_number) && !IS_BACKGROUND_THREAD.get() {
            self.0.wait_for_job(&mut self.0.state.lock(), job_number);
        }
    }
}

impl QueueInner {
    fn has_finished(&self, job_number: u64) -> bool {
        self.finished_count.load(Ordering::Acquire) >= job_number
    }

    fn wait_for_job(&self, state: &mut MutexGuard<QueueState>, job_number: u64) {
        if state.thread_id != Some(thread::current().id()) {
            self.job_finished.wait_while(state, |_| !self.has_finished(job_number));
        }
    }

    fn run_jobs(&self) {
        let mut state = self.state.lock();
        loop {
            self.job_pushed.wait_while_for(&mut state, |state| state.jobs.is_empty(), IDLE_TIMEOUT);
            let Some(job) = state.jobs.pop_front() else { break };
            state.detached_bytes -= job.detached_bytes;
            if let Some(run) = job.run {
                // A waker, or the destructor of an unclaimed result, can panic too.
                let _ =
                    MutexGuard::unlocked(&mut state, || panic::catch_unwind(AssertUnwindSafe(run)));
            }
            self.finished_count.fetch_add(1, Ordering::Release);
            self.job_finished.notify_all();
        }
        *state = QueueState::default();
    }
}

/// Passes one job's result, or its panic, to its handle.
struct ResultSlot<T> {
    state: Mutex<SlotState<T>>,
    filled: Condvar,
}

enum SlotState<T> {
    Empty(Option<Waker>),
    Filled(thread::Result<T>),
    Taken,
}

impl<T> ResultSlot<T> {
    fn new() -> Self {
        Self { state: Mutex::new(SlotState::Empty(None)), filled: Condvar::new() }
    }

    fn set(&self, result: thread::Result<T>) {
        let previous = mem::replace(&mut *self.state.lock(), SlotState::Filled(result));
        self.filled.notify_one();
        if let SlotState::Empty(Some(waker)) = previous {
            waker.wake();
        }
    }
}

impl<T> SlotState<T> {
    fn is_empty(&self) -> bool {
        matches!(self, Self::Empty(_))
    }

    fn take_result(&mut self) -> T {
        match mem::replace(self, Self::Taken) {
            Self::Filled(Ok(value)) => value,
            Self::Filled(Err(payload)) => panic::resume_unwind(payload),
            Self::Empty(_) | Self::Taken => unreachable!("a job's result is taken once"),
        }
    }
}

/// The result of a queued job. If the job panicked, taking the result resumes the panic.
///
/// Dropping it detaches the job. If that would exceed [`MAX_DETACHED_BYTES`], a handle that has
/// been polled cancels the job, as an executor must not block, and any other waits for it.
pub struct JobHandle<T> {
    queue: Arc<QueueInner>,
    slot: Arc<ResultSlot<T>>,
    job_number: u64,
    job_bytes: usize,
    was_polled: bool,
}

impl<T> JobHandle<T> {
    /// Whether `inspect` is true of the result; false until the job has finished.
    pub fn is_finished_and(&self, inspect: impl FnOnce(&T) -> bool) -> bool {
        match &*self.slot.state.lock() {
            SlotState::Empty(_) => false,
            SlotState::Filled(Ok(value)) => inspect(value),
            SlotState::Filled(Err(_)) | SlotState::Taken => true,
        }
    }

    /// Takes the result if the job has finished, and otherwise wakes `waker` when it does.
    pub fn poll(&mut self, waker: &Waker) -> Poll<T> {
        self.was_polled = true;
        let mut state = self.slot.state.lock();
        if state.is_empty() {
            *state = SlotState::Empty(Some(waker.clone()));
            return Poll::Pending;
        }
        Poll::Ready(state.take_result())
    }

    /// Blocks until the job has finished, and takes the result.
    pub fn wait(&mut self) -> T {
        let mut state = self.slot.state.lock();
        self.slot.filled.wait_while(&mut state, |state| state.is_empty());
        state.take_result()
    }
}

impl<T> Drop for JobHandle<T> {
    fn drop(&mut self) {
        if !self.slot.state.lock().is_empty() {
            return;
        }
        let mut state = self.queue.state.lock();
        let later_count = self.queue.pushed_count.load(Ordering::Acquire) - self.job_number;
        let Some(index) = state.jobs.len().checked_sub(later_count as usize + 1) else {
            // The job has started.
            return;
        };
        if state.detached_bytes < MAX_DETACHED_BYTES {
            state.detached_bytes += self.job_bytes;
            state.jobs[index].detached_bytes = self.job_bytes;
        } else if self.was_polled {
            let cancelled = state.jobs[index].run.take();
            // The job may own other handles, whose destructors take this lock.
            drop(state);
            drop(cancelled);
        } else {
            self.queue.wait_for_job(&mut state, self.job_number);
        }
    }
}
