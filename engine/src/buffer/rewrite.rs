//! Physical erasure by rewriting an engine.
//!
//! An engine keeps old bytes in free pages, old tables and its own logs, and offers no way to
//! remove them all. So the live rows are copied to a new engine while commits continue, and the old
//! engine's directory is removed.

use std::fmt;
use std::ops::ControlFlow;
use std::sync::Arc;

use parking_lot::MutexGuard;

use super::{BufferInner, Engines, WriteBuffer};
use crate::{Batch, Direction, Engine, Error, KeyRange, Result, VisitChange};

/// The engine that a rewrite fills. It equals the current engine on the keys below `remaining`,
/// because every checkpoint also writes those keys here.
pub(super) struct RewriteTarget {
    /// The error that aborted the rewrite, if one did.
    engine: Result<Box<dyn Engine>>,
    /// The keys still to copy, or `None` once the copy is complete.
    remaining: Option<KeyRange>,
}

impl RewriteTarget {
    /// Aborts the rewrite after a failed checkpoint. That may still have taken effect, and then
    /// only the keys copied afterwards would reflect it.
    pub fn abort(&mut self, error: &Error) {
        self.engine = Err(error.clone());
    }

    /// Applies the changes of `checkpoint` to the keys already copied. An error aborts the rewrite,
    /// and not the checkpoint.
    pub fn mirror_checkpoint(&mut self, checkpoint: &dyn Batch) {
        let batch = FilteredBatch { batch: checkpoint, excluded_range: self.remaining.as_ref() };
        if let Ok(engine) = &mut self.engine
            && let Err(error) = engine.write(&batch)
        {
            self.engine = Err(error);
        }
    }
}

struct FilteredBatch<'a> {
    batch: &'a dyn Batch,
    excluded_range: Option<&'a KeyRange>,
}

impl Batch for FilteredBatch<'_> {
    fn for_each(&self, visit: &mut VisitChange) -> Result<()> {
        self.batch.for_each(&mut |key, value| match self.excluded_range {
            Some(range) if range.contains(key) => Ok(()),
            _ => visit(key, value),
        })
    }
}

/// Rows stored contiguously.
#[derive(Default)]
struct Chunk {
    bytes: Vec<u8>,
    /// The key length and value length of each row.
    lengths: Vec<(u32, u32)>,
}

impl Batch for Chunk {
    fn estimate_bytes(&self) -> usize {
        self.bytes.len()
    }

    fn for_each(&self, visit: &mut VisitChange) -> Result<()> {
        let mut unread = self.bytes.as_slice();
        self.lengths.iter().try_for_each(|&(key_bytes, value_bytes)| {
            let (key, after_key) = unread.split_at(key_bytes as usize);
            let (value, after_value) = after_key.split_at(value_bytes as usize);
            unread = after_value;
            visit(key, Some(value))
        })
    }
}

/// A rewrite in progress. Dropping it cancels the rewrite and closes the target engine.
pub struct Rewrite {
    inner: Arc<BufferInner>,
    chunk: Chunk,
}

impl WriteBuffer {
    /// Begins to copy the engine's rows to `target`, which is empty. One rewrite runs at a time.
    ///
    /// # Errors
    ///
    /// [`Error::ReadOnly`] if the buffer is read-only, or [`Error::ViewExpired`] if it is closed.
    pub fn begin_rewrite(&self, target: Box<dyn Engine>) -> Result<Rewrite> {
        self.inner.check_writable()?;
        let mut engines = self.inner.engines.lock();
        let engines = engines.as_mut().ok_or(Error::ViewExpired)?;
        engines.rewrite_target =
            Some(RewriteTarget { engine: Ok(target), remaining: Some(KeyRange::default()) });
        Ok(Rewrite { inner: Arc::clone(&self.inner), chunk: Chunk::default() })
    }
}

impl Rewrite {
    /// Copies about `chunk_bytes` more of the rows whose keys satisfy `should_copy`. Returns the
    /// byte count, or `None` if the copy is complete. A checkpoint waits for one chunk at most.
    ///
    /// # Errors
    ///
    /// If either engine fails, a checkpoint has failed since the rewrite began, or the buffer is
    /// closed.
    pub fn copy(
        &mut self,
        chunk_bytes: usize,
        mut should_copy: impl FnMut(&[u8]) -> bool,
    ) -> Result<Option<usize>> {
        let mut engines = self.inner.engines.lock();
        let Some(Engines { current, rewrite_target: Some(rewrite_target) }) = &mut *engines else {
            return Err(Error::ViewExpired);
        };
        let target_engine = rewrite_target.engine.as_mut().map_err(|error| error.clone())?;
        let Some(range) = &rewrite_target.remaining else { return Ok(None) };
        let mut remaining = None;
        let chunk = &mut self.chunk;
        chunk.bytes.clear();
        chunk.lengths.clear();
        current.snapshot()?.scan(range, Direction::Forward, &mut |key, value| {
            if chunk.bytes.len() >= chunk_bytes.max(1) {
                remaining = Some(KeyRange::default().at_least(key));
                return ControlFlow::Break(());
            }
            if should_copy(key) {
                chunk.bytes.extend_from_slice(key);
                chunk.bytes.extend_from_slice(value);
                chunk.lengths.push((key.len() as u32, value.len() as u32));
            }
            ControlFlow::Continue(())
        })?;
        target_engine.write(chunk)?;
        rewrite_target.remaining = remaining;
        MutexGuard::unlock_fair(engines);
        Ok(Some(chunk.bytes.len()))
    }

    /// Calls `commit`, which durably records the target as the store's engine, then switches to the
    /// target and closes the old engine. Views older than the last freeze expire.
    ///
    /// # Errors
    ///
    /// If the copy is incomplete, `commit` fails, or as for [`copy`](Self::copy). The old engine
    /// stays in use.
    pub fn finish<E: From<Error>>(self, commit: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
        let mut guard = self.inner.engines.lock();
        let engines = guard.as_mut().ok_or(Error::ViewExpired)?;
        let Some(RewriteTarget { engine, remaining: None }) = engines.rewrite_target.take() else {
            return Err(
                Error::engine("Rewrite::finish was called before the copy was complete").into()
            );
        };
        let target_engine = engine?;
        let base = target_engine.snapshot()?.into();
        commit()?;
        let old_engine = std::mem::replace(&mut engines.current, target_engine);
        let mut state = self.inner.state.lock();
        state.current.replace_base(base);
        state.expire_outdated();
        // Closing an engine can be slow, so the locks are released first.
        drop(state);
        drop(guard);
        drop(old_engine);
        Ok(())
    }
}

impl Drop for Rewrite {
    fn drop(&mut self) {
        // Dropped after the lock is released, because closing an engine can be slow.
        let cancelled_target =
            self.inner.engines.lock().as_mut().and_then(|engines| engines.rewrite_target.take());
        drop(cancelled_target);
    }
}

impl fmt::Debug for Rewrite {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Rewrite").finish_non_exhaustive()
    }
}
