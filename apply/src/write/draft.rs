//! Building a transaction inside the commit, where it can read the store.

mod indexes;
mod residencies;
mod staged_values;

use std::borrow::Borrow;
use std::fmt;
use std::time::Duration;

use applyonce_audit::{
    AsFields, Header, Identity, Limits, LogKey, Op, Patch, PatchRef, Provenance, RequestToken,
    Residency, Transaction, TransactionRef, Version, Write,
};
use applyonce_engine::Rows;
use xxhash_rust::xxh3::xxh3_128;

use super::version_assigner::VersionAssigner;
use crate::commit::{Committer, Savepoint};
use crate::error::{Error, Result};
use crate::hook::get_hook_row;
use crate::merge::Row;
use crate::model::Versions;
use crate::record::{Record, Revision, Scan};
use crate::storage::{
    Key, Keyspace, MetadataRow, NewValue, ReadOnlyOperands, build_metadata_row, keys, read_row,
    truncate_row,
};

/// A client's request that may be repeated on another replica.
struct Request {
    key_hash: u128,
    /// How long a repeat is recognized, in version units.
    lifetime: u64,
    patch_count: u128,
}

impl Request {
    /// The request's next patch, with a token on each add and merge.
    fn add_tokens(&mut self, patch: PatchRef, version: Version) -> Patch {
        // Two patches of one request may add to the same field, so each has a hash of its own.
        self.patch_count += 1;
        let token = Some(RequestToken {
            hash: self.key_hash.wrapping_add(self.patch_count).to_be_bytes(),
            until: Version(version.0.saturating_add(self.lifetime).min(Limits::HIGHEST_NUMBER)),
        });
        patch.iter().map(|(field, edit)| (field, edit.with_token(token))).collect()
    }
}

/// A transaction being built while no other commit can run. Its reads see its own writes.
///
/// ```
/// # use applyonce::{Draft, Error, fields};
/// # let directory = tempfile::tempdir()?;
/// # let store = applyonce::Store::builder(&directory).open()?;
/// store.write(|tx| tx.put("stock", "kettle", fields! { "left": 1 }))?;
///
/// let sell = |tx: &mut Draft| {
///     tx.add("stock", "kettle", "left", -1)?;
///     let left = tx.get("stock", "kettle")?.field("left").and_then(|value| value.as_int());
///     if left < Some(0) { Err(Error::abort("sold out")) } else { Ok(()) }
/// };
/// assert!(store.write(sell).is_ok());
/// assert!(store.write(sell).is_err());
/// assert_eq!(store.get("stock", "kettle")?.field("left"), Some(0.into()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Draft<'a> {
    committer: &'a mut Committer,
    /// `None` for an ordered source, whose writes keep their versions.
    assigner: Option<VersionAssigner>,
    /// The writes that are staged so that the draft's reads see them. They are rolled back before
    /// the commit.
    previewed: Transaction,
    /// The writes since the last preview.
    unpreviewed: Transaction,
    preview_count: u64,
    metadata: Vec<MetadataRow>,
    /// The files that its writes refer to.
    staged_values: Vec<NewValue>,
    permits: Vec<String>,
    savepoint: Savepoint,
    /// The version of the latest write.
    version: Version,
    request: Option<Request>,
    has_truncated: bool,
    /// Whether the identity that the host has set has a receipt.
    is_duplicate: bool,
    /// The row keys of the writes to indexed tables, and how many have their entries previewed.
    indexed_keys: Vec<Key>,
    previewed_key_count: usize,
}

impl<'a> Draft<'a> {
    pub(crate) fn new(
        committer: &'a mut Committer,
        header: &Header,
        assigner: Option<VersionAssigner>,
    ) -> Self {
        Self {
            assigner,
            previewed: Transaction::with_header(header),
            unpreviewed: Transaction::with_header(header),
            preview_count: 0,
            metadata: Vec::new(),
            staged_values: Vec::new(),
            permits: Vec::new(),
            savepoint: committer.savepoint(),
            version: header.version.unwrap_or(Version(header.log_key.0)),
            request: None,
            has_truncated: false,
            is_duplicate: false,
            indexed_keys: Vec::new(),
            previewed_key_count: 0,
            committer,
        }
    }

    /// Adds any write, such as one with a residency.
    ///
    /// In a local transaction the store gives it a version above those on its key. A write that has
    /// its own version keeps it, and so can be superseded like a replicated one.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] past a limit. [`Error::BelowHorizon`] or [`Error::VersionAhead`] if a
    /// local write's own version is at or below the promised horizon, or far ahead of the clock.
    pub fn write(&mut self, write: Write) -> Result<()> {
        self.committer.settings().limits.check_write(&write)?;
        self.push_checked_write(write)
    }

    fn push_checked_write(&mut self, mut write: Write) -> Result<()> {
        let limits = self.committer.settings().limits;
        limits
            .check_size(self.previewed.as_bytes().len().max(self.unpreviewed.as_bytes().len()))?;

        if let Some(assigner) = &mut self.assigner {
            let version = assigner.assign(self.committer, &write)?;
            write.version = (version != assigner.base()).then_some(version);
        }
        self.version = self.unpreviewed.header().version_of(&write);
        self.has_truncated |= write.op == Op::Truncate;
        self.track_indexed_write(&write);
        match (&mut self.request, write.op) {
            (Some(request), Op::Patch(patch)) => {
                let patch = request.add_tokens(patch, self.version);
                self.unpreviewed.push(Write { op: Op::Patch(patch.as_ref()), ..write });
            }
            _ => self.unpreviewed.push(write),
        }
        Ok(())
    }

    /// Makes the adds and merges that follow count once, even if the same request is also committed on a
    /// replica that has not yet received this transaction.
    ///
    /// Of those on one field with the same `key` and with versions less than `lifetime` apart,
    /// only the last in stamp order counts. Other writes are idempotent already. If versions are a
    /// sequence, `lifetime` is converted as if they were microseconds.
    pub fn deduplicate(&mut self, key: &[u8], lifetime: Duration) {
        let unit = self.committer.settings().versions.unwrap_or_default();
        let span = unit.count_in(lifetime).or(Versions::Clock.count_in(lifetime));
        self.request = Some(Request {
            key_hash: xxh3_128(key),
            lifetime: span.unwrap_or_default(),
            patch_count: 0,
        });
    }

    applyonce_audit::write_shorthands!(&mut Self => Result<()>);

    /// Lets this transaction write to a [fenced](crate::Store::set_fenced) shard. This is for the
    /// fencing layer, once it has checked the writer's lease.
    pub fn permit(&mut self, shard: &str) {
        self.permits.push(shard.into());
    }

    pub(crate) fn check_fences(&self) -> Result<()> {
        self.committer.shards().ranges().check(self.writes(), &self.permits)
    }

    /// The writes so far.
    pub fn writes(&self) -> impl Iterator<Item = Write<'_>> {
        self.previewed.writes().chain(self.unpreviewed.writes())
    }

    /// Records who makes the transaction, and when.
    pub fn provenance(&mut self, provenance: Provenance) {
        for part in [&mut self.previewed, &mut self.unpreviewed] {
            *part = part.under(&Header { provenance, ..part.header() });
        }
    }

    /// Gives a local transaction an identity from the host's own log, in place of this node's next
    /// one, and returns whether that identity is new. If it is not, nothing is committed and the
    /// result [is a duplicate](crate::Committed::is_duplicate), so the host can replay its log.
    ///
    /// `prev` is the host's previous log key, if its log keys are sparse. No other store or source
    /// may make transactions for `origin`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] past a limit, [`Error::IdentityFixed`], or a storage error.
    pub fn set_identity(&mut self, origin: &str, log_key: u64, prev: Option<u64>) -> Result<bool> {
        if self.assigner.is_none() {
            return Err(Error::IdentityFixed);
        }
        let log_key = LogKey(log_key);
        let header = Header { origin, log_key, prev: prev.map(LogKey), ..self.previewed.header() };
        let mut transaction = Transaction::with_header(&header);
        self.committer.settings().limits.validate(transaction.as_bytes())?;
        self.is_duplicate = self.committer.received_up_to(origin, log_key)? >= Some(log_key);

        // The stamps of the previews contain the old identity, so those writes are previewed again.
        let empty = transaction.clone();
        self.writes().for_each(|write| transaction.push(write));
        self.previewed = empty;
        self.unpreviewed = transaction;
        self.previewed_key_count = 0;
        if std::mem::take(&mut self.preview_count) > 0 {
            self.committer.roll_back(self.savepoint);
        }
        Ok(!self.is_duplicate)
    }

    pub(crate) fn is_duplicate(&self) -> bool {
        self.is_duplicate
    }

    /// Sets or removes a value of the host's own, such as a Raft membership, atomically with the
    /// transaction. Snapshots carry metadata; the log's readers do not see it.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `name` or `value` exceeds the limits.
    pub fn set_metadata(&mut self, name: &str, value: Option<&[u8]>) -> Result<()> {
        self.metadata.push(build_metadata_row(&self.committer.settings().limits, name, value)?);
        Ok(())
    }

    /// A value of metadata, with what this transaction has set so far.
    ///
    /// # Errors
    ///
    /// On a storage error.
    pub fn metadata(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let key = Keyspace::Metadata.build_key(name, &[]);
        match self.metadata.iter().rfind(|(set, _)| *set == key) {
            Some((_, value)) => Ok(value.clone()),
            None => Ok(self.committer.rows().get(&key)?),
        }
    }

    /// One record, with this transaction's writes so far.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `table` or `key` exceeds the limits, or a storage error.
    pub fn get(&mut self, table: &str, key: impl AsRef<[u8]>) -> Result<Record> {
        self.preview()?;
        self.committer.recent_reads().record_read(table, key.as_ref());
        let key = keys::build_record_key(table, key.as_ref())?;
        let row = read_row(self.committer.rows(), &key)?;
        let decode = self.build_decoder();
        decode(&key, row)
    }

    /// The records of `table`, with this transaction's writes so far.
    ///
    /// # Errors
    ///
    /// On a storage error.
    pub fn scan(&mut self, table: &str) -> Result<Scan<'_, Record>> {
        self.preview()?;
        let rows = self.committer.rows();
        let read = self.build_decoder();
        Ok(Scan::new(rows, Keyspace::Records.build_key(table, &[]), move |key, row| {
            Ok(Some(read(key, Some(row.to_vec()))?).filter(Record::exists))
        }))
    }

    /// A function that decodes a row as a record. A previewed truncate stages only the table
    /// tombstone, so the function applies it.
    fn build_decoder(&self) -> impl Fn(&[u8], Option<Vec<u8>>) -> Result<Record> + Send + Sync {
        let rows = self.committer.rows();
        let node = self.committer.node();
        let tables = self.committer.tables();
        let now = self.committer.get_expiry_version();
        let has_truncated = self.has_truncated;
        move |key, mut row| {
            if has_truncated
                && let Some(stored) = &row
                && let Some(tombstone_row) = rows.get(keys::get_table_tombstone_key(key))?
                && let Some(tombstone) = Row::decode(Some(&tombstone_row))?.tombstone()
            {
                let operands = &mut ReadOnlyOperands { rows, record: key };
                row = truncate_row(stored, tombstone, tables.get(key).rules(), operands)?.or(row);
            }
            Record::new(node, key, row, &now)
        }
    }

    /// One of the rows that `hook` keeps. Hooks run after the closure, so it does not reflect this
    /// transaction.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownHook`], [`Error::Invalid`] if `key` is too long, or a storage error.
    pub fn hook_row(&self, hook: &str, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        if !self.committer.has_hook(hook) {
            return Err(Error::UnknownHook(hook.into()));
        }
        get_hook_row(self.committer.rows(), hook, key.as_ref())
    }

    /// Checks that the record had `revision` before this transaction.
    ///
    /// # Errors
    ///
    /// [`Error::Changed`] if it had another; otherwise as [`get`](Self::get).
    pub fn require_unchanged(
        &self,
        table: &str,
        key: impl AsRef<[u8]>,
        revision: Revision,
    ) -> Result<()> {
        let savepoint = self.committer.rows().view(self.savepoint.sequence);
        let node = self.committer.node();
        let now = self.committer.get_expiry_version();
        let record = Record::read(&savepoint, node, table, key.as_ref(), &now)?;
        if record.revision() == revision { Ok(()) } else { Err(Error::Changed) }
    }

    /// The identity that the transaction will have.
    pub fn identity(&self) -> Identity {
        self.unpreviewed.identity()
    }

    /// The header that the transaction will have.
    pub fn header(&self) -> Header<'_> {
        self.unpreviewed.header()
    }

    /// The version of the latest write.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The version that is `duration` ahead of the clock, for an expiry.
    ///
    /// # Errors
    ///
    /// [`Error::ExpiryWithoutClock`] if the store's versions are a sequence.
    pub fn version_after(&self, duration: Duration) -> Result<Version> {
        let unit = self.committer.settings().versions.unwrap_or_default();
        let now = self.committer.get_expiry_version();
        let version = unit.add_duration(now, duration).ok_or(Error::ExpiryWithoutClock)?;
        Ok(version.min(Version(Limits::HIGHEST_NUMBER)))
    }

    fn preview(&mut self) -> Result<()> {
        if self.unpreviewed.writes().next().is_none() {
            return Ok(());
        }
        let mut part = TransactionRef::decode(self.unpreviewed.as_bytes())?;
        // Each preview numbers its writes from 0, so an increasing log key keeps their stamps in
        // order.
        part.header.version.get_or_insert(Version(part.header.log_key.0));
        part.header.log_key = LogKey(part.header.log_key.0.saturating_add(self.preview_count));
        self.committer.preview(&part)?;
        self.preview_count += 1;
        for write in &part.writes {
            self.previewed.push(*write);
        }
        drop(part);
        self.unpreviewed = Transaction::with_header(&self.previewed.header());
        Ok(())
    }

    pub(crate) fn finish(mut self) -> (Transaction, Vec<MetadataRow>, Vec<NewValue>) {
        if self.preview_count > 0 {
            for write in self.unpreviewed.writes() {
                self.previewed.push(write);
            }
            std::mem::swap(&mut self.unpreviewed, &mut self.previewed);
        }
        let transaction = std::mem::replace(&mut self.unpreviewed, Transaction::new("", 0));
        (transaction, std::mem::take(&mut self.metadata), std::mem::take(&mut self.staged_values))
    }
}

impl fmt::Debug for Draft<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Draft").field("identity", &self.identity()).finish_non_exhaustive()
    }
}
/// Rolls back the previews, also when the closure fails or panics.
impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if self.preview_count > 0 {
            self.committer.roll_back(self.savepoint);
        }
    }
}
