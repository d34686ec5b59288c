//! The buffer's writer: it stages changes, rolls them back and freezes memtables.

use std::fmt;
use std::sync::Arc;

use super::{BufferInner, BufferView, Generation, Memtable, Rows, Sequence};
use crate::{Batch, Direction, Engine, Error, KeyRange, Result, Snapshot, VisitRow};

/// The buffer's only writer. It reads its own changes. A view includes them only if it is taken at
/// a later [`Sequence`], so they can be rolled back until then.
pub struct BufferWriter {
    inner: Arc<BufferInner>,
    /// A view of all changes, including future ones, in the current generation.
    latest_view: BufferView,
    active: Arc<Memtable>,
    /// This field and the next cache the active memtable's values, to avoid its lock.
    end_offset: u32,
    size_bytes: usize,
    limit_bytes: usize,
}

impl BufferWriter {
    pub(super) fn new(
        inner: Arc<BufferInner>,
        generation: Arc<Generation>,
        active: Arc<Memtable>,
        limit_bytes: usize,
    ) -> Self {
        let latest_view = BufferView::new(generation, Sequence(u64::MAX));
        Self { inner, latest_view, active, end_offset: 0, size_bytes: 0, limit_bytes }
    }

    /// Sets `key` to `value`, or deletes it if `value` is `None`.
    ///
    /// # Errors
    ///
    /// [`Error::CommitTooLarge`] if the memtable would exceed 4 GiB, or [`Error::Io`] if memory
    /// cannot be mapped. The change is then not staged.
    pub fn set(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        let mut arena = self.active.write();
        arena.push(key, value)?;
        self.end_offset = arena.end_offset();
        self.size_bytes = arena.size_bytes();
        Ok(())
    }

    /// Sets [`Batch::has_shrunk_rows`] for the checkpoint of the staged changes.
    pub fn mark_shrunk_rows(&mut self) {
        self.active.mark_shrunk_rows();
    }

    /// The sequence at which a view includes every change staged so far.
    pub fn sequence(&self) -> Sequence {
        Sequence(self.latest_view.generation.start.0 + u64::from(self.end_offset))
    }

    /// A view of the changes below `sequence`, which must not be older than the last freeze.
    pub fn view(&self, sequence: Sequence) -> BufferView {
        BufferView::new(Arc::clone(&self.latest_view.generation), sequence)
    }

    /// Removes the changes from `sequence` on. No view may have been taken beyond it.
    pub fn roll_back(&mut self, sequence: Sequence) {
        let offset = sequence.0.saturating_sub(self.latest_view.generation.start.0);
        self.end_offset = offset.min(self.end_offset.into()) as u32;
        self.active.truncate(self.end_offset);
        self.size_bytes = self.active.read().size_bytes();
    }

    /// The memory used by the changes since the last freeze.
    pub fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// Whether the caller should [`freeze`](Self::freeze). A full writer still accepts changes,
    /// because only its caller knows where a commit ends.
    pub fn is_full(&self) -> bool {
        self.size_bytes >= self.limit_bytes && !self.inner.is_read_only
    }

    /// Starts a background checkpoint of all staged changes, which every later view includes.
    ///
    /// Waits for the previous checkpoint, which is the buffer's back-pressure.
    ///
    /// # Errors
    ///
    /// If the previous checkpoint fails again, memory cannot be mapped, or the buffer is read-only
    /// or closed. The changes stay staged.
    pub fn freeze(&mut self) -> Result<()> {
        if self.end_offset == 0 {
            return Ok(());
        }
        self.inner.check_writable()?;
        let inner = Arc::clone(&self.inner);
        let mut state = inner.wait_for_checkpoint()?;
        let active = Arc::new(self.create_next_memtable()?);
        let next = state.current.create_next(self.sequence(), Arc::clone(&active))?;
        state.advance_generation(Arc::clone(&next), self.size_bytes);
        state.frozen = Some(Arc::clone(&self.active));
        *self = Self::new(Arc::clone(&inner), next, active, self.limit_bytes);
        inner.state_changed.notify_all();
        Ok(())
    }

    /// Waits until the engine has stored every frozen change.
    ///
    /// # Errors
    ///
    /// As for [`WriteBuffer::wait_for_checkpoint`](super::WriteBuffer::wait_for_checkpoint).
    pub fn wait_for_checkpoint(&self) -> Result<()> {
        self.inner.wait_for_checkpoint().map(drop)
    }

    /// Writes `batch` directly to the engine. Every later view includes it. All staged changes must
    /// have been frozen.
    ///
    /// # Errors
    ///
    /// As for [`freeze`](Self::freeze), or if the engine fails. The engine may then have applied
    /// `batch`.
    pub fn write_through(&mut self, batch: &dyn Batch) -> Result<()> {
        self.inner.check_writable()?;
        let inner = Arc::clone(&self.inner);
        self.wait_for_checkpoint()?;
        let active = self.create_next_memtable()?;
        inner.write_batch(batch, |base, _| self.reset_to_base(active, base))
    }

    /// Switches to `engine`, which has different rows, once `commit` has durably recorded it as the
    /// store's engine. Changes that were not frozen are discarded, and every view expires.
    ///
    /// # Errors
    ///
    /// As for [`freeze`](Self::freeze), or if `engine` or `commit` fails. The old engine stays in
    /// use.
    pub fn switch_engine<E: From<Error>>(
        &mut self,
        engine: Box<dyn Engine>,
        commit: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        self.inner.check_writable()?;
        let inner = Arc::clone(&self.inner);
        self.wait_for_checkpoint()?;
        let mut engines = inner.engines.lock();
        let current = &mut engines.as_mut().ok_or(Error::ViewExpired)?.current;
        let active = Memtable::new(self.limit_bytes, None)?;
        let base = engine.snapshot()?.into();
        commit()?;
        let old_engine = std::mem::replace(current, engine);
        self.reset_to_base(active, base);
        let mut state = inner.state.lock();
        state.unconfirmed_write = None;
        state.expire_outdated();
        drop(state);
        drop(engines);
        drop(old_engine);
        Ok(())
    }

    /// Reuses the memory of the last checkpoint's memtable, so that no old view can pin it.
    fn create_next_memtable(&self) -> Result<Memtable> {
        let flushed = self.latest_view.generation.release_flushed();
        Memtable::new(self.limit_bytes, flushed.and_then(Arc::into_inner))
    }

    /// Starts a generation with only the rows of `base`. That increments the sequence, so that one
    /// sequence never identifies two states.
    fn reset_to_base(&mut self, active: Memtable, base: Arc<dyn Snapshot>) {
        let start = Sequence(self.sequence().0 + 1);
        let active = Arc::new(active);
        let next = Generation::new(start, Arc::clone(&active), None, base);
        // The old memtable is empty, but may have reused the memory of a full one.
        self.inner.state.lock().advance_generation(Arc::clone(&next), self.limit_bytes);
        *self = Self::new(Arc::clone(&self.inner), next, active, self.limit_bytes);
    }
}

impl Rows for BufferWriter {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.latest_view.get(key)
    }

    fn scan(&self, range: &KeyRange, direction: Direction, visit: &mut VisitRow) -> Result<()> {
        self.latest_view.scan(range, direction, visit)
    }
}

impl fmt::Debug for BufferWriter {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_struct("BufferWriter")
            .field("sequence", &self.sequence())
            .field("size_bytes", &self.size_bytes)
            .finish_non_exhaustive()
    }
}
