//! Keeping the log and the write buffer consistent: a commit is in both or in neither, and the
//! buffer is frozen only when the log is synced.

mod bypass;
mod replay;

use std::panic;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use applyonce_audit::log::{Entry, FRAME_BYTES, Log, Ticket};
use applyonce_audit::{Header, LogKey, Position, codec, log};
use applyonce_engine::{BufferWriter, Sequence};

use crate::error::{Error, Result};
use crate::record::check_value_reads;
use crate::storage::{Journal, Meta, Progress, ReceiptCache, ValueFiles, ValueSeparator};

/// The buffer's hard limit is 4 GiB. The margin is for the rows that `end_frame` stages.
const MAX_STAGED_BYTES: usize = 3 << 30;

/// Turns a panic into an error, so that the caller's rollback runs for both.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(Error::Panicked))
}

/// The log, with the rows that reflect it.
pub struct CommitLog {
    writer: log::Writer,
    journal: Journal,
    progress: Progress,
    receipts: ReceiptCache,
    /// The bytes logged since the last freeze, which recovery would have to replay.
    unfrozen_log_bytes: usize,
    buffer_bytes: usize,
    segment_bytes: u64,
    pub(super) values: Arc<ValueFiles>,
    /// The size of the large values that the open segment refers to.
    segment_value_bytes: u64,
    progress_buffer: Vec<u8>,
}

/// A state to which staged rows can be rolled back.
#[derive(Clone, Copy)]
pub struct Savepoint {
    pub sequence: Sequence,
    progress: Progress,
}

impl CommitLog {
    pub fn rows(&self) -> &BufferWriter {
        &self.journal.buffer
    }

    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    pub fn log(&self) -> &Log {
        self.writer.log()
    }

    pub fn last_position(&self) -> Position {
        self.writer.last_position()
    }

    pub(super) fn writer_mut(&mut self) -> &mut log::Writer {
        &mut self.writer
    }

    /// For use within [`atomically`](Self::atomically).
    pub(super) fn journal(&mut self) -> &mut Journal {
        &mut self.journal
    }

    /// For use within [`atomically`](Self::atomically).
    pub(super) fn journal_and_progress(&mut self) -> (&mut Journal, &mut Progress) {
        (&mut self.journal, &mut self.progress)
    }

    /// Whether the log holds exactly the bytes `encoded` under this identity.
    #[inline]
    pub fn contains(&mut self, origin: &str, log_key: LogKey, encoded: &[u8]) -> Result<bool> {
        Ok(self.receipts.may_have(origin, log_key)
            && self.writer.contains(origin, log_key, encoded)?)
    }

    /// The end of the last receipt interval of `origin` that begins at or below `log_key`.
    pub fn received_up_to(&mut self, origin: &str, log_key: LogKey) -> Result<Option<LogKey>> {
        self.receipts.received_up_to(&self.journal.buffer, origin, log_key)
    }

    /// The receipt cache has no rollback, so nothing after this call may fail the commit.
    pub(super) fn record_receipt(&mut self, header: &Header) -> Result<()> {
        self.receipts.record(&mut self.journal.buffer, header)
    }

    /// Stages the owner rows of the large values in `logged`, which is appended next.
    pub(super) fn stage_value_owners(
        &mut self,
        separator: &mut ValueSeparator,
        logged: &[u8],
    ) -> Result<()> {
        let position = self.last_position().next();
        self.segment_value_bytes += separator.stage_owners(&mut self.journal, logged, position)?;
        Ok(())
    }

    pub fn savepoint(&self) -> Savepoint {
        Savepoint { sequence: self.journal.buffer.sequence(), progress: self.progress }
    }

    pub(super) fn roll_back(&mut self, savepoint: Savepoint) {
        self.journal.buffer.roll_back(savepoint.sequence);
        self.progress = savepoint.progress;
    }

    /// Runs `commit`, then logs the rows that it set through the journal. If it fails or panics,
    /// all that it staged is rolled back; so only its last step may append to the log.
    pub(super) fn atomically<T>(
        &mut self,
        commit: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        debug_assert!(self.journal.entry.is_empty(), "commits do not nest");
        let savepoint = self.savepoint();
        let result = catch_panic(|| commit(self));
        if result.is_err() {
            self.roll_back(savepoint);
            // A failed read of a large value must not also fail the next commit.
            let _ = check_value_reads();
        }
        if !self.journal.entry.is_empty() {
            if result.is_ok() {
                self.writer.append(Entry::Local(&self.journal.entry));
            }
            self.journal.entry.clear();
            self.journal.entry.shrink_to(FRAME_BYTES);
        }
        result
    }

    /// Commits what `change` sets through the journal, with no transaction.
    pub fn commit_rows<T>(&mut self, change: impl FnOnce(&mut Journal) -> Result<T>) -> Result<T> {
        self.flush_if_full()?;
        self.atomically(|commit_log| {
            let value = change(&mut commit_log.journal)?;
            check_value_reads()?;
            commit_log.check_capacity(0)?;
            Ok(value)
        })
    }

    /// Fails if the current commit is too large for the buffer or for a frame.
    pub(super) fn check_capacity(&self, transaction_bytes: usize) -> Result<()> {
        if self.journal.buffer.size_bytes() > MAX_STAGED_BYTES {
            return Err(applyonce_engine::Error::CommitTooLarge.into());
        }
        Ok(self.writer.check_capacity(transaction_bytes + self.journal.entry.len())?)
    }

    /// Submits the frame, freezes the buffer and rolls the segment, each if it is full. Freezing
    /// waits for the previous checkpoint, which bounds the store's memory.
    #[inline]
    pub(super) fn flush_if_full(&mut self) -> Result<()> {
        if self.writer.frame_bytes() >= FRAME_BYTES {
            self.end_frame()?;
        }
        if self.journal.buffer.is_full() || self.unfrozen_log_bytes >= self.buffer_bytes {
            self.freeze()?;
        }
        if self.writer.segment_bytes() + self.segment_value_bytes >= self.segment_bytes {
            self.end_frame()?;
            self.writer.roll()?;
            self.segment_value_bytes = 0;
        }
        Ok(())
    }

    /// Submits the current frame to the log. Its commits become visible when the ticket is durable.
    pub fn end_frame(&mut self) -> Result<Ticket> {
        if self.writer.frame_bytes() > 0 {
            self.progress.position = self.writer.last_position();
            self.stage_progress()?;
            self.unfrozen_log_bytes += self.writer.frame_bytes();
        }
        Ok(self.writer.submit(self.journal.buffer.sequence().0))
    }

    /// Stages the progress and the receipts, which are kept in memory within a frame.
    pub(super) fn stage_progress(&mut self) -> Result<()> {
        #[cfg(test)]
        tests::check_failure_point()?;
        self.receipts.flush(&mut self.journal.buffer)?;
        self.progress_buffer.clear();
        codec::append(&mut self.progress_buffer, &self.progress);
        Ok(self.journal.buffer.set(&Progress::key(), Some(&self.progress_buffer))?)
    }

    /// Syncs the log and starts a checkpoint of everything committed.
    pub fn freeze(&mut self) -> Result<()> {
        self.end_frame()?.wait()?;
        self.journal.buffer.freeze()?;
        self.unfrozen_log_bytes = 0;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use crate::{Error, Result, Store, Transaction};

    thread_local! {
        static FAILS_TO_STAGE: Cell<bool> = const { Cell::new(false) };
    }

    /// Fails as the write buffer does when it cannot get memory.
    pub fn check_failure_point() -> Result<()> {
        if FAILS_TO_STAGE.get() {
            return Err(std::io::Error::from(std::io::ErrorKind::OutOfMemory).into());
        }
        Ok(())
    }

    const ENGINE_SETTERS: &[fn(crate::Builder) -> crate::Builder] = &[
        #[cfg(feature = "lmdb")]
        |builder| builder.engine(crate::Lmdb::default()),
        #[cfg(feature = "rocksdb")]
        |builder| builder.engine(crate::RocksDb::default()),
    ];
    #[test]
    fn a_failed_oversized_truncate_keeps_the_receipts_of_its_batch() {
        for set_engine in ENGINE_SETTERS {
            let directory = tempfile::tempdir().unwrap();
            let builder = set_engine(Store::builder(&directory)).manual_maintenance();
            let store = builder.buffer_bytes(8 << 20).large_value_bytes(usize::MAX).open().unwrap();
            let text = "x".repeat(600 << 10);
            for key in ["a", "b"] {
                store
                    .write(|tx| tx.put("large", key, crate::fields! { "v": text.as_str() }))
                    .unwrap();
            }
            store.checkpoint().unwrap();
            let add = Transaction::new("a", 1).add("t", "k", "v", 1);
            let truncate = Transaction::new("b", 1).truncate("large");
            FAILS_TO_STAGE.set(true);
            let results = store.apply_batch(&[&add, &truncate]);
            FAILS_TO_STAGE.set(false);
            assert!(matches!(results[..], [Err(Error::OutcomeUnknown { .. }), Err(Error::Io(_))]));
            assert!(store.apply(&add).unwrap().is_duplicate());
            assert!(store.view().receipts().unwrap().contains("a", crate::LogKey(1)));
            assert_eq!(store.get("t", "k").unwrap().field("v"), Some(1.into()));
        }
    }
    #[test]
    fn a_commit_whose_frame_cannot_be_ended_has_an_unknown_outcome() {
        for set_engine in ENGINE_SETTERS {
            let directory = tempfile::tempdir().unwrap();
            let builder = set_engine(Store::builder(&directory)).manual_maintenance();
            let store = builder.clone().open().unwrap();
            let transaction = Transaction::new("a", 1).add("t", "k", "v", 1);

            FAILS_TO_STAGE.set(true);
            let result = store.apply(&transaction);
            FAILS_TO_STAGE.set(false);
            let Err(Error::OutcomeUnknown { identity, .. }) = result else {
                panic!("the commit stands, but the result is {result:?}");
            };
            assert_eq!(identity.as_deref(), Some(&transaction.identity()));

            assert!(store.apply(&transaction).unwrap().is_duplicate());
            store.close().unwrap();
            let store = builder.open().unwrap();
            assert!(store.apply(&transaction).unwrap().is_duplicate());
            assert_eq!(store.get("t", "k").unwrap().field("v"), Some(1.into()));
        }
    }
}
