//! The methods of [`Store`] that export or replace its state as a whole.

use std::io::{Read, Write};

use super::Store;
use crate::error::Result;
use crate::snapshot::{
    InstallMode, LateWrites, PreparedSnapshot, install_snapshot, write_backup, write_markers,
    write_snapshot,
};

impl Store {
    /// Writes the replicated state, for another store to [`install`](Self::install): records with
    /// their stamps, tombstones, forget markers, receipts and host metadata. Commits continue.
    ///
    /// Certificates of later forgets list the snapshot under `label`, as not erased. A
    /// [`purge`](Self::purge) waits for it.
    ///
    /// # Errors
    ///
    /// [`Error::Io`](crate::Error::Io) if `out` fails; the engine's `ViewExpired` if a purge has
    /// stopped waiting for it; or a write error.
    pub fn snapshot(&self, label: &str, out: impl Write) -> Result<()> {
        write_snapshot(self.maintenance(), label, None, out)
    }

    /// Fixes the contents of a [`snapshot`](Self::snapshot) without writing it. It costs as much as
    /// a view.
    #[track_caller]
    pub fn prepare_snapshot(&self) -> PreparedSnapshot {
        PreparedSnapshot::new(self.maintenance())
    }

    /// Writes all that a [`restore`](crate::Builder::restore) needs: a snapshot, and this node's
    /// log, hook rows, cursors and record of forgets. Commits continue. `label` is as for a
    /// snapshot.
    ///
    /// # Errors
    ///
    /// As [`snapshot`](Self::snapshot), but it succeeds while writes fail;
    /// [`Error::NeedsSnapshot`](crate::Error::NeedsSnapshot) if retention reaches its cap and
    /// prunes the log meanwhile.
    pub fn backup(&self, label: &str, out: impl Write) -> Result<()> {
        write_backup(self.maintenance(), label, out)
    }

    /// Writes the forget markers, which hold keys and versions but no payload. A restore takes
    /// them, so that what was forgotten after a backup does not come back with it.
    ///
    /// # Errors
    ///
    /// [`Error::Io`](crate::Error::Io) if `out` fails, or a storage error.
    pub fn export_markers(&self, out: impl Write) -> Result<()> {
        write_markers(self.maintenance(), out)
    }

    /// Installs a [`snapshot`](Self::snapshot) or a [`backup`](Self::backup) of any store, on any
    /// engine: atomically and in bounded memory. Hooks run for each record that changes.
    ///
    /// Reads continue throughout, and commits continue while `input` is being read. Earlier views
    /// expire, and earlier feeds fail with `NeedsSnapshot`. It needs disk space for a second copy
    /// of the records.
    ///
    /// A [`purge`](Self::purge) waits for it. If it is still reading when the purge has waited for
    /// a whole [`purge_delay`](crate::Builder::purge_delay), it fails with `InstallGaveWay`.
    ///
    /// # Errors
    ///
    /// `BadStream`, `Format`, `UnsharedBelowHorizon`, `InstallGaveWay`, `Hook`, `MissingHook` or a
    /// write error. Nothing is then installed; but after `OutcomeUnknown`, a crash before the next
    /// commit may recover the store with the whole install.
    pub fn install(&self, input: impl Read, mode: InstallMode) -> Result<()> {
        install_snapshot(self.maintenance(), input, mode, LateWrites::Fail).map(drop)
    }
}
