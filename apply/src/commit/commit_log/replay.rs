//! Opening the log, and making the rows reflect exactly its durable entries.

use std::sync::Arc;

use applyonce_audit::log::Entry;
use applyonce_audit::{Position, TransactionRef, log, split_outcomes};
use applyonce_engine::{BufferWriter, Cursor, Sequence};

use super::CommitLog;
use crate::error::Result;
use crate::merge::Arithmetic;
use crate::model::Settings;
use crate::storage::{
    Journal, Keyspace, LoggedValueBytes, Meta, PendingLogEntry, Progress, ReceiptCache,
    ReplicatedVersions, StoreDirectory,
};

impl CommitLog {
    /// Opens the log, which must reach the checkpoint that `buffer` starts from.
    pub fn open(
        settings: &Settings,
        directory: &StoreDirectory,
        buffer: BufferWriter,
    ) -> Result<Self> {
        let progress = Progress::load(&buffer)?;
        let pending_count = u64::from(PendingLogEntry::load(&buffer)?.0.is_some());
        let last_logged = Position(progress.position.0.saturating_sub(pending_count));
        let writer = if directory.locked.is_read_only() {
            log::Writer::open_read_only(directory.locked.log(), last_logged)?
        } else {
            log::Writer::open(directory.locked.log(), last_logged)?
        };
        let values = Arc::clone(&directory.locked.values);
        let barrier_values = Arc::clone(&values);
        writer.log().set_sync_barrier(move || barrier_values.sync_queued());
        Ok(Self {
            writer,
            values,
            segment_value_bytes: 0,
            journal: Journal::new(buffer),
            progress,
            receipts: ReceiptCache::default(),
            unfrozen_log_bytes: 0,
            buffer_bytes: settings.buffer_bytes,
            segment_bytes: settings.segment_bytes,
            progress_buffer: Vec::new(),
        })
    }

    /// Replays the entries after the checkpoint. `stage_records` stages a transaction's records.
    pub fn replay(
        &mut self,
        mut stage_records: impl FnMut(&mut Self, &TransactionRef, Arithmetic) -> Result<()>,
    ) -> Result<()> {
        let checkpoint = self.progress.position;
        let _span = tracing::info_span!("replay", after = checkpoint.0).entered();
        let mut reader = self.log().read_from(checkpoint.next());
        let mut can_checkpoint = true;
        while let Some((position, entry)) = reader.read()? {
            if self.journal.buffer.is_full() && can_checkpoint {
                self.stage_progress()?;
                // On a full disk the store must still open. The log is at most two buffers ahead.
                can_checkpoint = self.journal.buffer.freeze().is_ok();
            }
            match entry {
                Entry::Local(rows) => {
                    if self.journal.replay(rows)? {
                        self.progress = Progress::load(&self.journal.buffer)?;
                    }
                }
                Entry::Transaction(entry) => {
                    let (encoded, outcomes) = split_outcomes(entry);
                    let arithmetic =
                        if outcomes.is_some() { Arithmetic::Exact } else { Arithmetic::Format1 };
                    let transaction = TransactionRef::decode(encoded)?;
                    stage_records(self, &transaction, arithmetic)?;
                    self.record_receipt(&transaction.header)?;
                    self.unfrozen_log_bytes += encoded.len();
                }
            }
            self.progress.position = position;
        }
        if self.progress.position > checkpoint {
            self.stage_progress()?;
        }
        self.publish_staged_rows();
        Ok(())
    }

    /// Lets views see everything staged. The log must be synced.
    pub(super) fn publish_staged_rows(&mut self) {
        self.writer.set_mark(self.journal.buffer.sequence().0);
    }

    /// Discards the rows of the commits whose sync has failed.
    pub fn roll_back_to_durable(&mut self) {
        let durable = Sequence(self.log().durable_mark());
        self.journal.buffer.roll_back(durable);
    }

    /// Reads the progress from the rows again, and empties the receipt cache.
    pub fn reload(&mut self, node: &str) -> Result<()> {
        self.receipts = ReceiptCache::default();
        let rows = &self.journal.buffer;
        self.progress = Progress::load(rows)?;
        // The directory may have been lost, and references must then fail to load.
        if Cursor::forward(Keyspace::ValueOwners.full_range())
            .with_expected_rows(1)
            .next(rows)?
            .is_some()
        {
            self.values.mark_as_used();
        }
        if self.values.is_used() {
            self.values.request_orphan_sweep();
            let open_segment = self.writer.log().segment_positions().pop().unwrap_or_default();
            self.segment_value_bytes = LoggedValueBytes::sum_from(rows, open_segment.start)?;
        }
        if self.progress.replicated_versions == ReplicatedVersions::Unknown {
            self.progress.replicated_versions =
                ReplicatedVersions::derive(rows, node, self.progress.highest_version)?;
        }
        Ok(())
    }
}
