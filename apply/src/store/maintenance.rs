//! The methods of [`Store`] for the horizon, purges, compaction and verification.

use applyonce_audit::{Receipts, Version};

use super::Store;
use crate::erasure::Purge;
use crate::error::Result;
use crate::integrity::{Verification, verify_store};
use crate::maintenance::{Compaction, advance_horizon};
use crate::storage::{Horizon, read_receipts};

impl Store {
    /// Runs all maintenance that is due. The store does this every second, unless it was opened
    /// with [`manual_maintenance`](crate::Builder::manual_maintenance).
    ///
    /// # Errors
    ///
    /// The error of the first job that failed, such as
    /// [`Error::NoRoomToPurge`](crate::Error::NoRoomToPurge) or a write error. The other jobs still
    /// run.
    pub fn maintain(&self) -> Result<()> {
        self.maintenance().run_now()
    }

    /// Durably promises that this store makes no more writes at or below `version`, and returns its
    /// receipts. Once every member has promised, and this store holds the receipts that each
    /// returned, it is safe to [`advance_horizon`](Self::advance_horizon).
    ///
    /// # Errors
    ///
    /// [`Error::VersionAhead`](crate::Error::VersionAhead) or
    /// [`Error::Invalid`](crate::Error::Invalid) if `version` is too high, or a write error.
    pub fn promise_horizon(&self, version: Version) -> Result<Receipts> {
        self.inner.with_commit_lock_synced(|committer| {
            committer.raise_horizon(Horizon { promised: Some(version), ..Horizon::default() })
        })?;
        self.inner.read(read_receipts)
    }

    /// Declares that this store already has every write at or below `version` that it will ever be
    /// given. It then rejects any other with `BelowHorizon`, and collects in the background.
    ///
    /// The horizon never decreases. Without one, tombstones are kept indefinitely.
    ///
    /// # Errors
    ///
    /// As [`promise_horizon`](Self::promise_horizon).
    pub fn advance_horizon(&self, version: Version) -> Result<()> {
        self.inner.with_commit_lock_synced(|committer| advance_horizon(committer, version))
    }

    /// Completes the physical erasure of every forget so far, and returns the purges that ran:
    /// usually one, and none if nothing was pending. Commits and reads continue meanwhile, but
    /// earlier views expire. It needs disk space for a second copy of the live records.
    ///
    /// It first waits for running backups, snapshots and installs: for each, one
    /// [`purge_delay`](crate::Builder::purge_delay), and two in all. One that takes longer fails.
    /// The store also purges by itself once that delay has passed.
    ///
    /// # Errors
    ///
    /// `NoRoomToPurge`, or any failure to write. The forgets stay pending.
    pub fn purge(&self) -> Result<Vec<Purge>> {
        self.maintenance().purge()
    }

    /// Whether a purge or compaction is waiting for a backup, snapshot or install to end.
    pub fn is_purge_waiting(&self) -> bool {
        self.inner.transfers.is_rewrite_blocked()
    }

    /// Returns unused space to the file system: collects up to the horizon, copies the live rows
    /// to a new engine, and prunes the log to its [retention](crate::Builder::retention). Pending
    /// forgets are purged on the way.
    ///
    /// Like a [`purge`](Self::purge), it waits for running backups, snapshots and installs, lets
    /// commits and reads continue, and expires earlier views.
    ///
    /// # Errors
    ///
    /// `NoRoomToPurge` if the disk cannot hold a second copy of the live rows, or any failure to
    /// write. Nothing is lost.
    pub fn compact(&self) -> Result<Compaction> {
        self.maintenance().compact()
    }

    /// Checks the store while commits continue, in bounded memory: the checksums of the log, that
    /// every row decodes, that counters match their adds and indexes their records, and that the
    /// rows reflect the log.
    ///
    /// # Errors
    ///
    /// If the verification itself cannot continue. Damage is not an error: it is in the report.
    pub fn verify(&self) -> Result<Verification> {
        self.verify_with_progress(|_| {})
    }

    /// As [`verify`](Self::verify), and calls `progress` with the report so far.
    ///
    /// # Errors
    ///
    /// As [`verify`](Self::verify).
    pub fn verify_with_progress(
        &self,
        progress: impl FnMut(&Verification),
    ) -> Result<Verification> {
        verify_store(&self.inner, progress)
    }
}
