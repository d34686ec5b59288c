//! Log retention: pruning the oldest segments.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use applyonce_audit::Position;
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::inner::StoreInner;
use crate::storage::{LoggedValueBytes, Meta, Progress, Retention, read_cursors};

/// What keeps the log above its retention size.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Hold {
    /// The cursor of this name has not passed the oldest segment.
    Cursor(String),
    /// A backup is reading the log.
    Backup,
    /// The engine does not yet hold the oldest segment's changes.
    Checkpoint,
}

/// The size of the log, compared with its retention setting.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RetentionStatus {
    /// The setting.
    pub setting: Retention,
    /// The size of the log's segments, with the large values that they refer to.
    pub log_bytes: u64,
    /// What prevents the oldest segment from being pruned, if the log is above its size.
    pub held_by: Option<Hold>,
    /// Everything before this position can be pruned now.
    #[serde(skip)]
    keep_from: Position,
}

/// Deletes the oldest log segments, as the store's [`Retention`] says.
pub struct LogPruner {
    inner: Arc<StoreInner>,
    running_backups: AtomicUsize,
}

/// Holds the log for a running backup, until it is dropped.
pub struct BackupGuard<'a>(&'a AtomicUsize);

impl Drop for BackupGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

impl LogPruner {
    pub fn new(inner: Arc<StoreInner>) -> Self {
        Self { inner, running_backups: AtomicUsize::new(0) }
    }

    pub fn hold_for_backup(&self) -> BackupGuard<'_> {
        self.running_backups.fetch_add(1, Ordering::SeqCst);
        BackupGuard(&self.running_backups)
    }

    pub fn read_retention_status(&self) -> Result<RetentionStatus> {
        let (setting, cursors) =
            self.inner.read(|rows| Ok((Retention::load(rows)?, read_cursors(rows)?)))?;
        let checkpoint = self.inner.buffer.get_checkpointed(&Progress::key())?;
        let checkpoint = Progress::decode(checkpoint)?.position;
        let mut segments = self.inner.log.segments()?;
        if self.inner.node.values.is_used() {
            for segment in &mut segments {
                segment.bytes += self
                    .inner
                    .read(|rows| LoggedValueBytes::sum_range(rows, &segment.positions))?;
            }
        }
        let log_bytes = segments.iter().map(|segment| segment.bytes).sum();

        let mut status =
            RetentionStatus { setting, log_bytes, held_by: None, keep_from: Position(0) };
        let mut kept_bytes = log_bytes;
        for segment in &segments[..segments.len().saturating_sub(1)] {
            if kept_bytes <= setting.bytes {
                break;
            }
            // A cursor that is already before the start of the log needs a snapshot, and holds
            // nothing.
            let cursor = cursors.iter().find(|(_, next)| segment.positions.contains(next));
            let backup = (self.running_backups.load(Ordering::SeqCst) > 0).then_some(Hold::Backup);
            let reader_hold = cursor.map(|(name, _)| Hold::Cursor(name.clone())).or(backup);
            let checkpoint_hold =
                (segment.positions.end > checkpoint.next()).then_some(Hold::Checkpoint);
            // Above the cap, readers no longer delay pruning.
            status.held_by = if kept_bytes <= setting.cap_bytes {
                reader_hold.or(checkpoint_hold)
            } else {
                checkpoint_hold
            };
            if status.held_by.is_some() {
                break;
            }
            kept_bytes -= segment.bytes;
            status.keep_from = segment.positions.end;
        }
        Ok(status)
    }

    pub fn prune(&self) -> Result<()> {
        if self.prune_unheld_segments()? == Some(Hold::Checkpoint) {
            self.inner.checkpoint()?;
            self.prune_unheld_segments()?;
        }
        Ok(())
    }

    /// Retention deletes only full segments, so this first ends the open one if the log is too
    /// large.
    pub fn prune_including_open_segment(&self) -> Result<()> {
        self.prune()?;
        let status = self.read_retention_status()?;
        if status.log_bytes > status.setting.bytes && status.held_by.is_none() {
            self.inner.with_commit_lock(|committer| {
                committer.end_frame()?;
                Ok(committer.log_writer().roll()?)
            })?;
            self.prune()?;
        }
        Ok(())
    }

    fn prune_unheld_segments(&self) -> Result<Option<Hold>> {
        let RetentionStatus { keep_from, held_by, .. } = self.read_retention_status()?;
        if keep_from > self.inner.log.positions().start {
            let _span = tracing::debug_span!("prune", before = keep_from.0).entered();
            self.inner.directory.rewrite_manifest()?;
            // Not `with_commit_lock`: recovery may need disk space, and pruning must work on a full
            // disk.
            self.inner.with_committer(|committer| {
                committer.log_writer().prune(keep_from);
                Ok(())
            })?;
        }
        // Also what an earlier attempt failed to delete.
        self.inner.log.delete_pruned()?;
        Ok(held_by)
    }
}
