//! Creating and installing Raft snapshots.
//!
//! The store is durable, so it is its own latest snapshot. No snapshot file is kept: one would cost
//! a scan of all records at each log compaction, and contain payloads that no purge could erase.

use std::fmt;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use applyonce::{InstallMode, PreparedSnapshot, Store, engine};
use openraft::type_config::alias::{SnapshotMetaOf, SnapshotOf};
use openraft::{LogIdOptionExt, RaftSnapshotBuilder, RaftTypeConfig};

use crate::{Error, Result, position};

/// The `SnapshotData` of a [`StateMachine`](crate::StateMachine), and so of the host's network.
///
/// The sender calls [`into_file`](Self::into_file) and sends the file's bytes. The receiver writes
/// all of them to a file, and makes a snapshot of that with [`From`].
pub struct Snapshot(SnapshotContent);

enum SnapshotContent {
    Prepared { prepared: PreparedSnapshot, header: SnapshotHeader, scratch_directory: Arc<Path> },
    File(File),
}

/// Identifies the snapshot in a file, for comparison with openraft's metadata.
pub(crate) struct SnapshotHeader {
    /// The file's first line: its last log id.
    line: String,
    /// Names the snapshot in certificates and errors.
    label: String,
}

impl SnapshotHeader {
    pub(crate) fn new<C: RaftTypeConfig>(meta: &SnapshotMetaOf<C>) -> Result<Self> {
        let line = serde_json::to_string(&meta.last_log_id)? + "\n";
        let label = format!("Raft entries before index {}", meta.last_log_id.next_index());
        Ok(Self { line, label })
    }
}

/// Creates an unnamed file in `directory`.
pub(crate) fn create_scratch_file(directory: &Path) -> Result<File> {
    tempfile::tempfile_in(directory)
        .map_err(|source| Error::ScratchDirectory { directory: directory.into(), source })
}

impl Snapshot {
    /// Takes a snapshot of the store's current state, without reading any record.
    pub(crate) fn take<C: RaftTypeConfig>(
        store: &Store,
        scratch_directory: &Arc<Path>,
    ) -> Result<SnapshotOf<C, Self>> {
        loop {
            let prepared = store.prepare_snapshot();
            let meta = match position::read_snapshot_meta::<C>(prepared.view()) {
                // A purge has expired the view, so retry. `status` fails if the store is closed.
                Err(Error::Store(applyonce::Error::Engine(engine::Error::ViewExpired))) => {
                    store.status()?;
                    continue;
                }
                meta => meta?,
            };
            let header = SnapshotHeader::new::<C>(&meta)?;
            let scratch_directory = Arc::clone(scratch_directory);
            let snapshot = Self(SnapshotContent::Prepared { prepared, header, scratch_directory });
            return Ok(openraft::Snapshot { meta, snapshot });
        }
    }

    /// Writes the snapshot to a file, and returns the file positioned at its start. The file is
    /// unnamed, so it is removed when it is closed or the process exits.
    ///
    /// This blocks for a scan of all records, in bounded memory, and the certificates of later
    /// forgets list the copy. So call it only once the peer is known to be reachable.
    ///
    /// # Errors
    ///
    /// If the file cannot be written, or a purge completes first. Report either to openraft as a
    /// network error, and it requests a new snapshot.
    pub fn into_file(self) -> Result<File> {
        let mut file = match self.0 {
            SnapshotContent::File(file) => file,
            SnapshotContent::Prepared { prepared, header, scratch_directory } => {
                let mut file = create_scratch_file(&scratch_directory)?;
                file.write_all(header.line.as_bytes())?;
                prepared.write(&header.label, &file)?;
                file
            }
        };
        file.rewind()?;
        Ok(file)
    }

    pub(crate) fn install(self, store: &Store, expected: SnapshotHeader) -> Result<()> {
        let mut file = self.into_file()?;
        loop {
            let mut line = Vec::new();
            (&file).take(expected.line.len() as u64).read_to_end(&mut line)?;
            if line != expected.line.as_bytes() {
                return Err(Error::WrongSnapshot(expected.label));
            }
            match store.install(&file, InstallMode::Replace) {
                // A purge was due. The retry runs it first, and no entry can add a forget meanwhile.
                Err(applyonce::Error::InstallGaveWay) => file.rewind()?,
                installed => return Ok(installed?),
            }
        }
    }
}

/// Wraps a completely received snapshot. Use an unnamed file, as from `tempfile::tempfile_in`,
/// because no purge erases a file that a crash leaves behind.
impl From<File> for Snapshot {
    fn from(file: File) -> Self {
        Self(SnapshotContent::File(file))
    }
}

/// Tells openraft how much of its log it may purge. It writes nothing.
pub struct SnapshotBuilder<C: RaftTypeConfig>(pub(crate) Option<Result<SnapshotOf<C, Snapshot>>>);

impl<C: RaftTypeConfig> RaftSnapshotBuilder<C> for SnapshotBuilder<C> {
    type SnapshotData = Snapshot;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<C, Snapshot>> {
        Ok(self
            .0
            .take()
            .ok_or_else(|| io::Error::other("build_snapshot was called twice on one builder"))??)
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Snapshot").finish_non_exhaustive()
    }
}

impl<C: RaftTypeConfig> fmt::Debug for SnapshotBuilder<C> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("SnapshotBuilder").finish_non_exhaustive()
    }
}
