//! Loading existing data without logging it.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use applyonce_audit::{Limits, Op, Receipts, Transaction};

use super::packed::PackedTransactions;
use crate::error::{Error, Result};
use crate::inner::StoreInner;
use crate::storage::{ImportGaps, Key, Keyspace, LogBounds, Meta, MetadataRow, build_metadata_row};

const MAX_BATCH_BYTES: usize = 24 << 20;
/// Loads a host's existing records straight into the engine, with the stamps the host gives them.
///
/// Records merge by their stamps, so importing one twice changes nothing, and commits may continue
/// meanwhile. Hooks run. Nothing is logged, so feeds fail with `NeedsSnapshot`, unless they are
/// [limited to another table](crate::Feed::only_table).
/// Ordered sources do not advance the horizon until the import is finished.
/// What has not been [flushed](Self::flush) when it is dropped is not imported.
pub struct Import {
    inner: Arc<StoreInner>,
    /// The key of the row that holds the last durable mark.
    key: Key,
    /// The transactions that have not been flushed.
    batch: PackedTransactions,
    /// The tables that `batch` writes to.
    tables: BTreeSet<String>,
    mark: Option<Vec<u8>>,
    metadata: Vec<MetadataRow>,
    _guard: Arc<()>,
}

impl fmt::Debug for Import {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Import")
            .field("unflushed_bytes", &self.batch.size_bytes())
            .finish_non_exhaustive()
    }
}
impl Import {
    pub(crate) fn new(inner: &Arc<StoreInner>, name: &str) -> Result<Self> {
        Limits::check_name("import name", name)?;
        let _guard = inner.with_committer(|committer| {
            committer.check_writable()?;
            Ok(committer.sources_mut().start_import())
        })?;
        Ok(Self {
            inner: Arc::clone(inner),
            key: Keyspace::Imports.build_key(name, &[]),
            batch: PackedTransactions::default(),
            tables: BTreeSet::new(),
            mark: None,
            metadata: Vec::new(),
            _guard,
        })
    }

    /// The last [`mark`](Self::mark) that became durable, if this import is unfinished.
    ///
    /// # Errors
    ///
    /// On a storage error.
    pub fn resume_from(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.inner.buffer.get_checkpointed(&self.key)?)
    }

    /// Adds the writes of `stamped`. Its origin, log key and version only give them their stamps:
    /// it gets no receipt, and many may share an identity. A patch, publish or truncate is
    /// rejected.
    ///
    /// # Errors
    ///
    /// [`Error::NotImportable`]; [`Error::Invalid`] if `stamped` exceeds the limits; or as
    /// [`flush`](Self::flush), which it calls when its batch is full.
    pub fn add(&mut self, stamped: &Transaction) -> Result<()> {
        let decoded = self.inner.settings.limits.validate(stamped.as_bytes())?;
        let is_event = |op: &Op| matches!(op, Op::Patch(_) | Op::Publish(_) | Op::Truncate);
        if let Some(op) = decoded.writes.iter().map(|write| write.op).find(is_event) {
            return Err(Error::NotImportable(op.name()));
        }
        if self.batch.size_bytes() >= MAX_BATCH_BYTES.min(self.inner.settings.buffer_bytes / 4) {
            self.flush()?;
        }
        for write in &decoded.writes {
            if !self.tables.contains(write.table) {
                self.tables.insert(write.table.into());
            }
        }
        self.batch.extend(&[stamped]);
        Ok(())
    }

    /// Records the host's `progress` through its own data. It becomes durable together with
    /// everything added before it.
    pub fn mark(&mut self, progress: &[u8]) {
        self.mark = Some(progress.to_vec());
    }

    /// Sets or removes a value of [host metadata](crate::Draft::set_metadata), such as a
    /// description of what was imported. It becomes durable together with everything added before
    /// it.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `name` or `value` exceeds the limits.
    pub fn set_metadata(&mut self, name: &str, value: Option<&[u8]>) -> Result<()> {
        self.metadata.push(build_metadata_row(&self.inner.settings.limits, name, value)?);
        Ok(())
    }

    /// Makes everything added so far durable. Commits wait meanwhile.
    ///
    /// Readers see the records slightly earlier, possibly even if this fails. Retrying is safe.
    ///
    /// # Errors
    ///
    /// [`Error::BelowHorizon`], [`Error::VersionAhead`], [`Error::Hook`], or a write error.
    pub fn flush(&mut self) -> Result<()> {
        let mark_row = self.mark.clone().map(|mark| (self.key.clone(), Some(mark)));
        self.flush_with(&Receipts::default(), mark_row)
    }

    /// Flushes, and ends the import. `receipts` are the transactions that the data already
    /// reflects, which are duplicates from now on. They should cover the imported stamps, so that
    /// [`read_missing`](crate::Store::read_missing) can detect a replica that lacks the data.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if a receipt exceeds the limits; otherwise as [`flush`](Self::flush).
    pub fn finish(mut self, receipts: &Receipts) -> Result<()> {
        for (origin, keys) in receipts.iter() {
            for log_key in [keys.start(), keys.end()] {
                let transaction = Transaction::new(origin, *log_key);
                self.inner.settings.limits.validate(transaction.as_bytes())?;
            }
        }
        self.flush_with(receipts, Some((self.key.clone(), None)))
    }

    /// Flushes, atomically with `receipts` and with the change to the row of the mark.
    fn flush_with(&mut self, receipts: &Receipts, mark_row: Option<MetadataRow>) -> Result<()> {
        let Self { inner, batch, tables, metadata, .. } = self;
        let rows: Vec<_> = metadata.iter().cloned().chain(mark_row).collect();
        inner.with_commit_lock_synced(|committer| {
            let mut gaps = ImportGaps::load_current(committer.rows())?;
            inner.run_unlogged_change(committer, |committer| {
                committer.import(batch.iter(), receipts, &rows)
            })?;
            let complete_from = LogBounds::load(committer.rows())?.complete_from;
            gaps.record_import(tables.iter().cloned(), complete_from);
            committer.commit_rows(|journal| journal.save(&gaps))
        })?;
        // A purge whose switch failed meanwhile may have left the manifest naming another engine.
        inner.directory.rewrite_manifest()?;
        self.batch.clear();
        self.tables.clear();
        self.metadata.clear();
        self.mark = None;
        Ok(())
    }
}
