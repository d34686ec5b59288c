//! The bounded write buffer.
//!
//! One [`BufferWriter`] writes to the *active* memtable. A full memtable is *frozen*: a background
//! *checkpoint* writes it to the engine in key order while a new one fills. A [`BufferView`] reads
//! the active memtable, the frozen memtable and the *base*, an engine snapshot, as one map.
//!
//! Lock order: the engines, the buffer's state, a generation's layers, a memtable's key order,
//! its arena.

mod anonymous_map;
mod arena;
mod checkpoint;
mod cursor;
mod generation;
mod hash_index;
mod key_order;
mod memtable;
mod outdated;
mod overlay;
mod rewrite;
mod spill;
mod writer;

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use parking_lot::{Condvar, Mutex};

pub use cursor::{Cursor, Rows};
pub use generation::BufferView;
pub use outdated::OutdatedViews;
pub use rewrite::Rewrite;
pub use spill::Spill;
pub use writer::BufferWriter;

use crate::{Engine, Error, Result};
use generation::Generation;
use memtable::Memtable;
use outdated::OutdatedGeneration;
use rewrite::RewriteTarget;

/// Offsets have 32 bits, and the commit that fills a memtable extends beyond this limit.
const MAX_MEMTABLE_BYTES: usize = 1 << 30;
/// The memtable of a read-only buffer grows from this size.
const READ_ONLY_INITIAL_BYTES: usize = 1 << 20;

/// A counter that increases with each staged change. A view includes the changes below its sequence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sequence(pub u64);

/// The reading and checkpointing side of the buffer. Dropping it closes the engine and expires
/// every view; changes that no checkpoint has stored are discarded.
pub struct WriteBuffer {
    inner: Arc<BufferInner>,
    checkpoint_thread: Mutex<Option<JoinHandle<()>>>,
}

struct BufferInner {
    /// `None` once the buffer is closed.
    engines: Mutex<Option<Engines>>,
    state: Mutex<BufferState>,
    state_changed: Condvar,
    is_read_only: bool,
}

impl BufferInner {
    fn check_writable(&self) -> Result<()> {
        if self.is_read_only { Err(Error::ReadOnly) } else { Ok(()) }
    }
}

struct Engines {
    current: Box<dyn Engine>,
    rewrite_target: Option<RewriteTarget>,
}

struct BufferState {
    current: Arc<Generation>,
    /// Earlier generations, oldest first, which views may still hold.
    outdated: Vec<OutdatedGeneration>,
    /// The memtable that awaits its checkpoint.
    frozen: Option<Arc<Memtable>>,
    /// Why the last attempt at that checkpoint failed. Only a successful attempt clears it.
    failure: Option<Error>,
    /// Whether the checkpoint thread is waiting for the retry interval. Clearing it ends the wait.
    is_backing_off: bool,
    /// Set while the base includes a batch whose write failed with this error, so that it may not
    /// be durable.
    unconfirmed_write: Option<Error>,
    is_closed: bool,
}

impl WriteBuffer {
    /// Opens a buffer of `capacity_bytes` over `engine`. One half fills while the other is
    /// checkpointed.
    ///
    /// # Errors
    ///
    /// If the engine cannot take a snapshot, memory cannot be mapped, or a thread cannot start.
    pub fn open(engine: Box<dyn Engine>, capacity_bytes: usize) -> Result<(Self, BufferWriter)> {
        let limit_bytes = (capacity_bytes / 2).min(MAX_MEMTABLE_BYTES);
        let (buffer, writer) = Self::new(engine, limit_bytes, false)?;
        let inner = Arc::clone(&buffer.inner);
        let builder = thread::Builder::new().name("applyonce-checkpoint".into());
        let checkpoint_thread = builder.spawn(move || inner.run_checkpoints())?;
        *buffer.checkpoint_thread.lock() = Some(checkpoint_thread);
        Ok((buffer, writer))
    }

    /// Opens a buffer over `engine` that never writes to it. Staged changes stay in memory, the
    /// writer is never full, and every call that would write returns [`Error::ReadOnly`].
    ///
    /// # Errors
    ///
    /// If the engine cannot take a snapshot, or memory cannot be mapped.
    pub fn open_read_only(engine: Box<dyn Engine>) -> Result<(Self, BufferWriter)> {
        Self::new(engine, READ_ONLY_INITIAL_BYTES, true)
    }

    fn new(
        engine: Box<dyn Engine>,
        limit_bytes: usize,
        is_read_only: bool,
    ) -> Result<(Self, BufferWriter)> {
        let active = Arc::new(Memtable::new(limit_bytes, None)?);
        let base = engine.snapshot()?.into();
        let current = Generation::new(Sequence(0), Arc::clone(&active), None, base);
        let inner = Arc::new(BufferInner {
            engines: Mutex::new(Some(Engines { current: engine, rewrite_target: None })),
            state: Mutex::new(BufferState {
                current: Arc::clone(&current),
                outdated: Vec::new(),
                frozen: None,
                failure: None,
                is_backing_off: false,
                unconfirmed_write: None,
                is_closed: false,
            }),
            state_changed: Condvar::new(),
            is_read_only,
        });
        let writer = BufferWriter::new(Arc::clone(&inner), current, active, limit_bytes);
        Ok((Self { inner, checkpoint_thread: Mutex::new(None) }, writer))
    }

    /// A snapshot of the changes below `sequence`. It always includes every frozen change.
    pub fn view(&self, sequence: Sequence) -> BufferView {
        BufferView::new(Arc::clone(&self.inner.state.lock().current), sequence)
    }

    /// As [`view`](Self::view), for a long-lived view: it is listed under the source location
    /// `taken_at` once it is [outdated](Self::list_outdated_views).
    pub fn create_tracked_view(
        &self,
        sequence: Sequence,
        taken_at: &'static Location,
    ) -> BufferView {
        self.view(sequence).track(taken_at)
    }

    /// The value of `key` in the engine itself, as of the last checkpoint.
    ///
    /// # Errors
    ///
    /// If the read fails, the buffer is closed, or the engine contains a failed write that may not
    /// be durable.
    pub fn get_checkpointed(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let state = self.inner.state.lock();
        match &state.unconfirmed_write {
            Some(error) => Err(error.clone()),
            None => state.current.get_from_base(key),
        }
    }

    /// The error of the last checkpoint attempt, until an attempt succeeds. It does no I/O. A failed
    /// checkpoint is retried every second.
    pub fn get_checkpoint_failure(&self) -> Option<Error> {
        self.inner.state.lock().failure.clone()
    }

    /// Waits until the engine has stored every frozen change. A failed checkpoint is retried at
    /// once.
    ///
    /// # Errors
    ///
    /// The engine's error if the checkpoint fails, or [`Error::ViewExpired`] if the buffer is
    /// closed.
    pub fn wait_for_checkpoint(&self) -> Result<()> {
        self.inner.wait_for_checkpoint().map(drop)
    }

    /// Closes the engine and expires every view, as dropping the buffer does.
    pub fn close(&self) {
        self.inner.state.lock().is_closed = true;
        self.inner.state_changed.notify_all();
        if let Some(checkpoint_thread) = self.checkpoint_thread.lock().take() {
            // The thread catches an engine's panic, so it has no failure to report here.
            let _ = checkpoint_thread.join();
        }
        let mut engines = self.inner.engines.lock();
        let mut state = self.inner.state.lock();
        state.expire_outdated();
        state.current.expire();
        state.frozen = None;
        *engines = None;
    }
}

impl Drop for WriteBuffer {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for WriteBuffer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("WriteBuffer")
            .field("is_read_only", &self.inner.is_read_only)
            .finish_non_exhaustive()
    }
}
