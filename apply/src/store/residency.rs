//! The methods of [`Store`] that move and drop bodies.

use std::io::Write;

use super::Store;
use crate::error::Result;
use crate::record::Record;
use crate::residency::{
    Body, BodyRequest, Confirmation, Transfer, evict_record, install_body, list_transfers,
    release_body,
};
use crate::snapshot::write_snapshot;
use crate::storage::{Meta, PartialReplica};

impl Store {
    /// Records that this store and its replicas send each other projections. Its
    /// [digest](crate::View::digest) then leaves out the bodies that have a residency, so that it
    /// equals theirs. Call it on every replica.
    ///
    /// # Errors
    ///
    /// On a write error.
    pub fn declare_partial_replica(&self) -> Result<()> {
        if self.inner.read(PartialReplica::load)?.0 {
            return Ok(());
        }
        self.inner.with_commit_lock_synced(|committer| {
            committer.commit_rows(|journal| journal.save(&PartialReplica(true)))
        })
    }

    /// As [`snapshot`](Self::snapshot), with only the stub fields of the records whose residency
    /// leaves out `node`.
    ///
    /// # Errors
    ///
    /// As [`snapshot`](Self::snapshot).
    pub fn snapshot_for(&self, node: &str, label: &str, out: impl Write) -> Result<()> {
        write_snapshot(self.maintenance(), label, Some(node), out)
    }

    /// Up to `limit` bodies that this node must fetch or release, in order of table and key,
    /// starting after the table and key `after`. See [`residency`](crate::residency).
    ///
    /// The first call after an upgrade, an install or a restore reads every record.
    ///
    /// # Errors
    ///
    /// On a write error.
    pub fn list_transfers(
        &self,
        after: Option<(&str, &[u8])>,
        limit: usize,
    ) -> Result<Vec<Transfer>> {
        self.inner.sync_deferred();
        list_transfers(&self.inner, after, limit)
    }

    /// Merges another node's copy of a record into this node's, if that lacks part of the body.
    /// Returns whether it now lacks nothing. If not, ask another holder, or the same one later.
    ///
    /// # Errors
    ///
    /// [`Error::BadBody`](crate::Error::BadBody), [`Error::Hook`](crate::Error::Hook) or a write
    /// error.
    pub fn install_body(&self, body: &Body) -> Result<bool> {
        self.inner.with_commit_lock_synced(|committer| install_body(committer, body))
    }

    /// Drops the body of a record whose residency leaves out this node. Pass the confirmations of
    /// all the residents that exist. Returns false if the record has moved again or gained a write
    /// since `request` was made. The bytes leave the files at the next purge.
    ///
    /// # Errors
    ///
    /// [`Error::LastCopy`](crate::Error::LastCopy) if no resident has confirmed `request`, or a
    /// write error.
    pub fn release_body(
        &self,
        request: &BodyRequest,
        confirmations: &[Confirmation],
    ) -> Result<bool> {
        self.inner
            .with_commit_lock_synced(|committer| release_body(committer, request, confirmations))
    }

    /// Drops the body of a record in a [cache](crate::TableOptions::cache) table on this node, and
    /// keeps its stamps and stub fields. In any table, it drops what [`fill`](Self::fill) has
    /// cached. Returns false if there is nothing to drop, or the record has changed since it was
    /// read.
    ///
    /// # Errors
    ///
    /// [`Error::LastCopy`](crate::Error::LastCopy) if the table is no cache,
    /// [`Error::Hook`](crate::Error::Hook) or a write error.
    pub fn evict(&self, record: &Record) -> Result<bool> {
        self.inner.with_commit_lock_synced(|committer| evict_record(committer, record))
    }
}
