//! The background thread that writes a frozen memtable to the engine.

use std::mem;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::MutexGuard;

use super::{BufferInner, BufferState, Engines, Memtable};
use crate::{Batch, Error, Result, Snapshot};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

impl Engines {
    /// Writes `batch`, and returns a snapshot that includes it.
    fn write(&mut self, batch: &dyn Batch) -> Result<Arc<dyn Snapshot>> {
        let written = convert_panic(|| {
            self.current.write(batch)?;
            if let Some(rewrite_target) = &mut self.rewrite_target {
                rewrite_target.mirror_checkpoint(batch);
            }
            Ok(())
        });
        if let Err(error) = written {
            if let Some(rewrite_target) = &mut self.rewrite_target {
                rewrite_target.abort(&error);
            }
            return Err(error);
        }
        Ok(self.current.snapshot()?.into())
    }
}

/// Runs `operation`, which calls an engine, and returns a panic as an error.
fn convert_panic(operation: impl FnOnce() -> Result<()>) -> Result<()> {
    panic::catch_unwind(AssertUnwindSafe(operation))
        .unwrap_or_else(|_| Err(Error::engine("the engine panicked during a checkpoint")))
}

impl BufferInner {
    pub(super) fn run_checkpoints(&self) {
        let mut state = self.state.lock();
        while !state.is_closed {
            let Some(frozen) = state.frozen.clone() else {
                self.state_changed.wait(&mut state);
                continue;
            };
            let written = MutexGuard::unlocked(&mut state, || {
                convert_panic(|| self.write_checkpoint(&frozen))
            });
            drop(frozen);
            self.state_changed.notify_all();
            match written {
                Ok(()) => {
                    state.frozen = None;
                    state.failure = None;
                }
                Err(error) => {
                    tracing::warn!(%error, "a checkpoint failed and will be retried");
                    state.failure = Some(error);
                    state.is_backing_off = true;
                    if !state.is_closed {
                        self.state_changed.wait_for(&mut state, RETRY_INTERVAL);
                    }
                    state.is_backing_off = false;
                }
            }
        }
    }

    fn write_checkpoint(&self, frozen: &Memtable) -> Result<()> {
        let bytes = frozen.read().size_bytes();
        let _span = tracing::debug_span!("checkpoint", bytes).entered();
        let start_time = Instant::now();
        let generation = Arc::clone(&self.state.lock().current);
        self.write_batch(frozen, |base, is_confirmed| {
            if is_confirmed {
                generation.mark_frozen_flushed(base);
            } else {
                // The frozen memtable hides the difference between the two bases.
                generation.replace_base(base);
            }
        })?;
        metrics::histogram!("applyonce_checkpoint_seconds").record(start_time.elapsed());
        Ok(())
    }

    /// Writes `batch`, and calls `set_base` with the engine's new state and `true`.
    ///
    /// An engine that reopens after a failed write may find the batch applied, and the old state
    /// lost. Then `set_base` is called with `false` before the error is returned, so reads continue.
    pub(super) fn write_batch(
        &self,
        batch: &dyn Batch,
        set_base: impl FnOnce(Arc<dyn Snapshot>, bool),
    ) -> Result<()> {
        let mut engines = self.engines.lock();
        let engines = engines.as_mut().ok_or(Error::ViewExpired)?;
        match engines.write(batch) {
            Ok(base) => {
                set_base(base, true);
                self.state.lock().unconfirmed_write = None;
                Ok(())
            }
            Err(error) => {
                let generation = Arc::clone(&self.state.lock().current);
                if generation.has_lost_base() {
                    let base = engines.current.snapshot()?;
                    self.state.lock().unconfirmed_write = Some(error.clone());
                    set_base(base.into(), false);
                }
                Err(error)
            }
        }
    }

    /// Waits until no memtable is frozen. An earlier failure is returned only if a retry also fails.
    pub(super) fn wait_for_checkpoint(&self) -> Result<MutexGuard<'_, BufferState>> {
        let mut state = self.state.lock();
        if mem::take(&mut state.is_backing_off) {
            self.state_changed.notify_all();
        }
        loop {
            if state.is_closed {
                return Err(Error::ViewExpired);
            }
            if state.frozen.is_none() {
                return Ok(state);
            }
            if state.is_backing_off
                && let Some(failure) = &state.failure
            {
                return Err(failure.clone());
            }
            self.state_changed.wait(&mut state);
        }
    }
}
