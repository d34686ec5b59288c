//! Staging rows that reach the engine before the log, or without it.
//!
//! The changes of an oversized truncate spill into a scratch engine, and the store's engine then
//! takes them as one batch. That batch includes the transaction's log entry as a
//! [`PendingLogEntry`], which recovery appends if the log lacks it.

use std::borrow::Cow;

use applyonce_audit::log::Entry;
use applyonce_audit::{Position, Receipts};
use applyonce_engine::{Engine, Spill};

use super::{CommitLog, catch_panic};
use crate::error::Result;
use crate::storage::{ChangeHead, Journal, Meta, PendingLogEntry, ScratchEngine, UnloggedChanges};

impl CommitLog {
    /// Runs `stage_rows`, which returns the outcome trailer of the transaction `logged`, on a
    /// scratch engine. Returns the batch for [`write_spill`](Self::write_spill) and the
    /// transaction's position. All earlier commits must be checkpointed.
    ///
    /// The progress and the receipt cache are then ahead of the rows, until they are reloaded.
    pub fn spill(
        &mut self,
        scratch: &ScratchEngine,
        logged: &[u8],
        stage_rows: impl FnOnce(&mut Self) -> Result<Cow<'static, [u8]>>,
    ) -> Result<(Spill, Position)> {
        debug_assert_eq!(self.writer.frame_bytes(), 0, "the caller has checkpointed");
        let position = self.last_position().next();
        let capacity_bytes = Journal::get_unlogged_buffer_bytes(self.buffer_bytes);
        let (spill, spill_rows) = self.journal.buffer.spill(scratch.open()?, capacity_bytes)?;

        let journal = std::mem::replace(&mut self.journal, Journal::unlogged(spill_rows));
        let staged = catch_panic(|| {
            let entry = [logged, &self.stage_unlogged(stage_rows)?].concat();
            self.progress.position = position;
            self.stage_progress()?;
            self.journal.save(&PendingLogEntry(Some((position, entry.into()))))
        });
        let mut spill_rows = std::mem::replace(&mut self.journal, journal).buffer;
        staged?;
        spill_rows.freeze()?;
        spill_rows.wait_for_checkpoint()?;
        Ok((spill, position))
    }

    /// Writes `spill` to the engine. After an error the engine may or may not hold it.
    pub fn write_spill(&mut self, spill: &Spill) -> Result<()> {
        self.journal.buffer.write_through(spill)?;
        self.publish_staged_rows();
        Ok(())
    }

    /// Appends the [`PendingLogEntry`] unless the log has it, and removes its row.
    pub fn append_pending_entry(&mut self) -> Result<()> {
        let PendingLogEntry(Some((position, entry))) = PendingLogEntry::load(self.rows())? else {
            return Ok(());
        };
        self.atomically(|commit_log| {
            commit_log.journal.set(&PendingLogEntry::key(), None)?;
            if commit_log.last_position() < position {
                commit_log.writer.append(Entry::Transaction(&entry));
            }
            Ok(())
        })
    }

    /// Stages what `change` does with no log entry, and starts its checkpoint: all or nothing.
    /// The log must be synced. After an error, the caller must [`reload`](Self::reload).
    pub fn freeze_unlogged(&mut self, change: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let savepoint = self.savepoint();
        let frozen = catch_panic(|| {
            self.stage_unlogged(change)?;
            self.stage_progress()?;
            Ok(self.journal.buffer.freeze()?)
        });
        self.journal.discard_entry();
        if frozen.is_err() {
            self.roll_back(savepoint);
            return frozen;
        }
        self.publish_staged_rows();
        self.unfrozen_log_bytes = 0;
        Ok(())
    }

    /// Runs `stage_rows`, and marks its change entries as durable only once the engine holds them.
    fn stage_unlogged<T>(&mut self, stage_rows: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let previous_head = ChangeHead::load(self.rows())?;
        let value = stage_rows(self)?;
        UnloggedChanges::save_since(&mut self.journal, previous_head)?;
        // No sync of the log precedes these rows.
        self.values.sync_queued()?;
        Ok(value)
    }

    /// For use within [`freeze_unlogged`](Self::freeze_unlogged).
    pub fn add_receipts(&mut self, receipts: &Receipts) -> Result<()> {
        for (origin, log_keys) in receipts.iter() {
            self.receipts.insert(&mut self.journal.buffer, origin, log_keys)?;
        }
        Ok(())
    }

    /// Switches to `engine` once `commit` has succeeded. The caller must then reload.
    pub fn switch_engine(
        &mut self,
        engine: Box<dyn Engine>,
        first_position: Position,
        commit: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.journal.buffer.switch_engine(engine, commit)?;
        self.writer.prune(first_position);
        self.publish_staged_rows();
        Ok(())
    }
}
