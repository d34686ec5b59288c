//! Writing a snapshot, a backup or the forget markers, from one view and in bounded memory.

use std::fmt;
use std::io::Write;
use std::sync::Arc;

use applyonce_audit::log::Entry;
use applyonce_audit::{Position, log};
use applyonce_engine::{Cursor, KeyRange};

use super::large_values::push_row;
use super::stream::{Item, Kind, StreamHeader, StreamWriter};
use crate::erasure::CopyKind;
use crate::error::{Error, Result};
use crate::hook::list_live_ranges;
use crate::inner::{StoreInner, TransferGuard};
use crate::maintenance::Maintenance;
use crate::merge::{Merge, Operand, Row, Rules, Slot, StampRange, StoredOperand};
use crate::read::View;
use crate::storage::{
    Horizon, Keyspace, Meta, PendingLogEntry, Progress, ReadOnlyOperands, StoredTables,
    for_each_row, keys, redact_entry,
};

/// A snapshot whose contents are fixed, but which is not yet written. It lets a host read what the
/// snapshot will hold, such as its own position, and it expires as its [`View`] does.
///
/// ```
/// # use applyonce::{InstallMode, Store};
/// # let directory = tempfile::tempdir()?;
/// # let store = applyonce::Store::builder(&directory).open()?;
/// # let other = tempfile::tempdir()?;
/// # let replica = Store::builder(&other).open()?;
/// store.write(|tx| tx.set_metadata("epoch", Some(b"1")))?;
/// let snapshot = store.prepare_snapshot();
/// store.write(|tx| tx.set_metadata("epoch", Some(b"2")))?;
///
/// let epoch = snapshot.view().metadata("epoch")?;
/// let mut bytes = Vec::new();
/// snapshot.write("for the replica", &mut bytes)?;
/// replica.install(bytes.as_slice(), InstallMode::Replace)?;
/// assert_eq!(replica.view().metadata("epoch")?, epoch);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct PreparedSnapshot {
    maintenance: Arc<Maintenance>,
    view: View,
    /// The node that it is for.
    recipient: Option<Box<str>>,
}

impl fmt::Debug for PreparedSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("PreparedSnapshot").field("view", &self.view).finish_non_exhaustive()
    }
}
impl PreparedSnapshot {
    #[track_caller]
    pub(crate) fn new(maintenance: &Arc<Maintenance>) -> Self {
        Self {
            maintenance: Arc::clone(maintenance),
            view: View::new(maintenance.inner()),
            recipient: None,
        }
    }

    /// Makes it a [snapshot for `node`](crate::Store::snapshot_for).
    #[must_use]
    pub fn for_node(self, node: &str) -> Self {
        Self { recipient: Some(node.into()), ..self }
    }

    /// The state that it holds.
    pub fn view(&self) -> &View {
        &self.view
    }

    /// Writes it, as [`snapshot`](crate::Store::snapshot) would have when it was prepared.
    ///
    /// # Errors
    ///
    /// As [`Store::snapshot`](crate::Store::snapshot), and if its view has expired.
    pub fn write(self, label: &str, out: impl Write) -> Result<()> {
        let transfer = self.maintenance.start_transfer()?;
        self.write_during(transfer, label, out)
    }

    fn write_during(&self, transfer: TransferGuard, label: &str, out: impl Write) -> Result<()> {
        self.maintenance.copies().record_copy(CopyKind::Snapshot, label, &self.view)?;
        let mut export = Export::begin(
            self.maintenance.inner(),
            Kind::Snapshot,
            || self.view.clone(),
            transfer.track(out),
        )?;
        export.write_replicated_state(self.recipient.as_deref())?;
        export.finish(&transfer)
    }
}

struct Export<W> {
    view: View,
    first_position: Position,
    stream: StreamWriter<W>,
}

impl<W: Write> Export<W> {
    fn begin(inner: &StoreInner, kind: Kind, take_view: impl Fn() -> View, out: W) -> Result<Self> {
        let first_position = inner.log.positions().start;
        let mut view = take_view();
        // A backup's rows must not be ahead of its log.
        while kind == Kind::Backup && PendingLogEntry::load(&view.rows)?.0.is_some() {
            inner.with_commit_lock_synced(|_| Ok(()))?;
            view = take_view();
        }
        let progress = Progress::load(&view.rows)?;
        let header = StreamHeader {
            kind,
            node: inner.settings.node.to_string(),
            engine: inner.directory.engine_name().into(),
            horizon: Horizon::load(&view.rows)?.effective,
            highest_version: progress.highest_version,
            first_position,
        };
        Ok(Self { view, first_position, stream: StreamWriter::new(out, &header)? })
    }

    fn write_replicated_state(&mut self, recipient: Option<&str>) -> Result<()> {
        let _span = tracing::info_span!("export").entered();
        for keyspace in [Keyspace::Markers, Keyspace::Receipts, Keyspace::Metadata] {
            self.write_rows(keyspace.full_range())?;
        }
        // Before the records, since applying a marker to one depends on its table's options.
        self.write_rows(KeyRange::prefix(&StoredTables::key()))?;
        let tables = self.view.load_tables()?;
        let mut cursor = Cursor::forward(Keyspace::Records.full_range());
        while let Some((key, stored)) = cursor.next(&self.view.rows)? {
            let row = Row::decode(Some(stored))?;
            let rules = tables.get(key).rules();
            if recipient.is_some_and(|node| !row.retained().residency.includes(node))
                && row.holds_body(&rules)
            {
                self.write_without_body(key, row, rules)?;
                continue;
            }
            // Export only the operands that count: the others may include forgotten ones. They
            // precede their record, so that the loader can apply a marker to it.
            for (slot, counted_above) in row.folds() {
                let stamps = StampRange::above(counted_above);
                self.write_rows(keys::build_slot_range(Keyspace::Operands, key, slot, stamps))?;
            }
            let unfilled = row.fill.map(|_| Row { fill: None, ..row }.encode());
            push_row(
                &mut self.stream,
                &self.view.node.values,
                key,
                unfilled.as_deref().unwrap_or(stored),
            )?;
        }
        Ok(())
    }

    fn write_without_body(&mut self, record: &[u8], row: Row, rules: Rules) -> Result<()> {
        for (slot, counted_above) in row.folds() {
            if !rules.is_body_slot(slot) && slot != Slot::Gap {
                let stamps = StampRange::above(counted_above);
                self.write_rows(keys::build_slot_range(Keyspace::Operands, record, slot, stamps))?;
            }
        }
        let mut merge = Merge::new(row, rules);
        let value = &StoredOperand { operand: Operand::Gap, is_cancelled: false }.encode();
        for stamp in merge.drop_body(&mut ReadOnlyOperands { rows: &self.view.rows, record })? {
            let key = &keys::build_slot_key(Keyspace::Operands, record, Slot::Gap, stamp.as_ref());
            self.stream.push(&Item::Row { key, value })?;
        }
        push_row(&mut self.stream, &self.view.node.values, record, &merge.into_row()?)
    }

    /// Writes the log up to the view's position. Local entries are written as a count, so that
    /// cursors stay valid in a restored store.
    fn write_log(&mut self, inner: &StoreInner) -> Result<()> {
        let rows = &self.view.rows;
        let Progress { position: last_position, highest_marker, .. } = Progress::load(rows)?;
        let mut reader = inner.log.read_from(self.first_position);
        let mut skipped_count = 0;
        while reader.position() <= last_position {
            let entry = match reader.read() {
                Err(log::Error::Pruned { .. }) => return Err(inner.build_needs_snapshot_error()),
                entry => entry?,
            };
            let (position, entry) = entry.ok_or_else(|| inner.build_needs_snapshot_error())?;
            let Entry::Transaction(encoded) = entry else {
                skipped_count += 1;
                continue;
            };
            self.stream.push_skipped(std::mem::take(&mut skipped_count))?;
            // Use the view's markers, so that the log is consistent with the rows.
            let redacted = redact_entry(rows, highest_marker, encoded)?;
            let entry = redacted.as_deref().unwrap_or(encoded);
            let resolved = match inner.node.values.resolve_entry(entry) {
                Err(Error::ValueUnavailable(_)) if position < inner.log.positions().start => {
                    return Err(inner.build_needs_snapshot_error());
                }
                resolved => resolved?,
            };
            self.stream.push(&Item::Logged(resolved.as_deref().unwrap_or(entry)))?;
        }
        self.stream.push_skipped(skipped_count)
    }

    fn finish(self, transfer: &TransferGuard) -> Result<()> {
        // A purge rewrites the log before it expires the view.
        if transfer.is_cancelled() {
            return Err(applyonce_engine::Error::ViewExpired.into());
        }
        self.stream.finish()
    }

    fn write_rows(&mut self, range: KeyRange) -> Result<()> {
        for_each_row(&self.view.rows, range, |key, value| {
            push_row(&mut self.stream, &self.view.node.values, key, value)
        })
    }
}

/// Writes a snapshot of the state at the start of its transfer.
pub fn write_snapshot(
    maintenance: &Arc<Maintenance>,
    label: &str,
    recipient: Option<&str>,
    out: impl Write,
) -> Result<()> {
    let transfer = maintenance.start_transfer()?;
    let recipient = recipient.map(Box::from);
    PreparedSnapshot { recipient, ..PreparedSnapshot::new(maintenance) }
        .write_during(transfer, label, out)
}

/// Writes a backup.
pub fn write_backup(maintenance: &Maintenance, label: &str, out: impl Write) -> Result<()> {
    let inner = maintenance.inner();
    let transfer = maintenance.start_transfer()?;
    maintenance.copies().record_copy(CopyKind::Backup, label, &View::new(inner))?;
    let _log_guard = maintenance.pruner().hold_for_backup();
    // Waits for any pruning that began before the guard was taken.
    drop(maintenance.lock_jobs()?);
    let mut export = Export::begin(inner, Kind::Backup, || View::new(inner), transfer.track(out))?;
    export.write_replicated_state(None)?;
    for keyspace in Keyspace::LOCAL {
        // Orphaned rows may hold forgotten payloads.
        for range in list_live_ranges(&export.view.rows, keyspace)? {
            export.write_rows(range)?;
        }
    }
    export.write_log(inner)?;
    export.finish(&transfer)
}

/// Writes the forget markers.
pub fn write_markers(maintenance: &Maintenance, out: impl Write) -> Result<()> {
    let inner = maintenance.inner();
    let transfer = maintenance.start_transfer()?;
    let mut export = Export::begin(inner, Kind::Markers, || View::new(inner), transfer.track(out))?;
    export.write_rows(Keyspace::Markers.full_range())?;
    export.finish(&transfer)
}
