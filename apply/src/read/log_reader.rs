//! Reading and selecting the log's transactions.

use std::sync::Arc;

use applyonce_audit::log::{Entry, Reader};
use applyonce_audit::{
    Header, Position, Receipts, Transaction, TransactionRef, log, split_outcomes,
};

use super::driver::FeedReader;
use super::logged::Logged;
use super::projection::Projector;
use crate::error::{Error, Result};
use crate::inner::StoreInner;
use crate::storage::{ImportGaps, Meta, Progress, redact_entry};

/// The blocking part of a [`Feed`](super::Feed). Its positions are internal.
pub struct LogReader {
    inner: Arc<StoreInner>,
    reader: Reader,
    selection: Selection,
    /// The log's durable mark when the store was last found to have no forget marker.
    marker_free_at: Option<u64>,
    table_filter: Option<TableFilter>,
    /// The node for which transactions are projected.
    pub recipient: Option<Box<str>>,
    /// Whether references to value files are replaced with the values.
    pub resolves_large_values: bool,
}

/// The one table that a feed yields.
struct TableFilter {
    table: String,
    /// The store's `complete_from` when it was last checked, and the table's own at that time.
    checked: Option<(Position, Position)>,
}

impl TableFilter {
    /// The position from which the log holds every change to the table, given `store_position`,
    /// which is that for all tables.
    fn get_complete_from(
        &mut self,
        inner: &StoreInner,
        store_position: Position,
    ) -> Result<Position> {
        if let Some((checked, table_position)) = self.checked
            && checked == store_position
        {
            return Ok(table_position);
        }
        // Under the commit lock, since the import that raised `store_position` may still be
        // running.
        let table_position = inner.with_committer(|committer| {
            ImportGaps::get_complete_from(committer.rows(), &self.table)
        })?;
        self.checked = Some((store_position, table_position));
        Ok(table_position)
    }
}

/// Which transactions a feed yields, and which gaps in the log make it fail.
pub enum Selection {
    /// All transactions. It fails where records changed without being logged.
    Complete,
    /// All transactions that the log holds, regardless of gaps.
    Retained,
    /// Those that write to one key.
    Key { table: String, key: Vec<u8> },
    /// Those that are not in `received`. The log must supply all of `expected` by `last_position`.
    Missing { received: Receipts, expected: Receipts, last_position: Position },
    /// None, because the public position `requested` is not one of this log.
    Rejected { requested: Position },
}

impl Selection {
    fn matches(&self, mut encoded: &[u8]) -> Result<bool> {
        Ok(match self {
            Self::Complete | Self::Retained => true,
            Self::Rejected { .. } => false,
            Self::Key { table, key } => {
                let transaction = TransactionRef::decode(split_outcomes(encoded).0)?;
                transaction.writes.iter().any(|write| write.reaches(table, key))
            }
            Self::Missing { received, .. } => {
                let header = Header::take(&mut encoded)?;
                !received.contains(header.origin, header.log_key)
            }
        })
    }

    fn mark_as_read(&mut self, mut encoded: &[u8]) {
        if let Self::Missing { expected, .. } = self
            && !expected.is_empty()
            && let Ok(header) = Header::take(&mut encoded)
        {
            expected.remove(header.origin, header.covers_from()..=header.log_key);
        }
    }

    /// Whether a feed that is about to read `next` has skipped changes that the log does not hold.
    fn has_gap(&self, next: Position, complete_from: Position) -> bool {
        match self {
            Self::Complete => next < complete_from,
            Self::Retained | Self::Key { .. } => false,
            Self::Rejected { .. } => true,
            Self::Missing { expected, last_position, .. } => {
                (next > *last_position && !expected.is_empty())
                    || last_position.next() < complete_from
            }
        }
    }
}

impl LogReader {
    pub fn new(inner: &Arc<StoreInner>, from: Position, selection: Selection) -> Self {
        Self {
            reader: inner.log.read_from(from),
            inner: Arc::clone(inner),
            selection,
            marker_free_at: None,
            table_filter: None,
            recipient: None,
            resolves_large_values: true,
        }
    }

    pub fn select_table(&mut self, table: &str) {
        self.table_filter = Some(TableFilter { table: table.into(), checked: None });
    }

    fn decode_if_selected(
        inner: &StoreInner,
        selection: &Selection,
        marker_free_at: &mut Option<u64>,
        recipient: Option<&str>,
        resolves_large_values: bool,
        position: Position,
        encoded: &[u8],
    ) -> Result<Option<Logged>> {
        if !selection.matches(encoded)? {
            return Ok(None);
        }
        // A forget must hide payloads once it is acknowledged. By then it has advanced the durable
        // mark, so the markers are checked again.
        let mark = Some(inner.log.durable_mark());
        let mut redacted = None;
        if *marker_free_at != mark {
            let (highest_marker, redacted_entry) = inner.read(|rows| {
                let highest_marker = Progress::load(rows)?.highest_marker;
                Ok((highest_marker, redact_entry(rows, highest_marker, encoded)?))
            })?;
            redacted = redacted_entry;
            *marker_free_at = if highest_marker.is_none() { mark } else { None };
        }
        let position = inner.get_position_offset().to_public(position);
        let mut logged = Logged::decode(position, redacted.as_deref().unwrap_or(encoded))?;
        if let Some(node) = recipient
            && let Some(projected) =
                inner.read(|rows| Projector::new(rows, node)?.project_logged(&logged, |_| true))?
        {
            logged.transaction = projected;
        }
        if resolves_large_values
            && let Some(resolved) =
                inner.node.values.resolve_entry(logged.transaction.as_bytes())?
        {
            logged.transaction = Transaction::decode(resolved)?;
        }
        Ok(Some(logged))
    }
}

impl FeedReader for LogReader {
    type Item = Logged;
    type Position = Position;

    fn position(&self) -> Position {
        self.reader.position()
    }

    fn seek(&mut self, position: Position) {
        if position != self.reader.position() {
            self.reader = self.inner.log.read_from(position);
        }
    }

    fn read(&mut self) -> Result<Option<Logged>> {
        let mut retried_position = None;
        loop {
            let mut complete_from = self.inner.get_log_complete_from();
            if let (Some(filter), Selection::Complete) = (&mut self.table_filter, &self.selection)
                && self.reader.position() < complete_from
            {
                complete_from = filter.get_complete_from(&self.inner, complete_from)?;
            }
            if self.selection.has_gap(self.reader.position(), complete_from) {
                return Err(self.inner.build_needs_snapshot_error());
            }
            let (position, entry) = match self.reader.read() {
                Ok(Some(next)) => next,
                Ok(None) => return Ok(None),
                Err(log::Error::Pruned { .. }) => {
                    return Err(self.inner.build_needs_snapshot_error());
                }
                Err(error) => return Err(error.into()),
            };
            let Entry::Transaction(encoded) = entry else { continue };
            match Self::decode_if_selected(
                &self.inner,
                &self.selection,
                &mut self.marker_free_at,
                self.recipient.as_deref(),
                self.resolves_large_values,
                position,
                encoded,
            ) {
                Ok(selected) => {
                    self.selection.mark_as_read(encoded);
                    let Some(logged) = selected else { continue };
                    let Some(filter) = &self.table_filter else { return Ok(Some(logged)) };
                    let logged = logged.only(|write| write.table == filter.table);
                    if logged.writes().next().is_some() {
                        return Ok(Some(logged));
                    }
                }
                Err(error) => {
                    self.reader = self.inner.log.read_from(position);
                    // Retention or a purge may have removed the entry since it was read.
                    let is_first_attempt = retried_position.replace(position) != Some(position);
                    if !(is_first_attempt && matches!(error, Error::ValueUnavailable(_))) {
                        return Err(error);
                    }
                }
            }
        }
    }

    fn get_size_bytes(logged: &Logged) -> usize {
        logged.transaction.as_bytes().len()
    }

    fn list_keys(logged: &Logged) -> impl Iterator<Item = (&str, &[u8])> {
        logged.transaction.writes().map(|write| (write.table, write.key))
    }
}
