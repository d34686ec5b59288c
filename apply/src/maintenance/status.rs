//! The store's status and its gauges.

use applyonce_audit::{Position, Receipts, Version};
use serde::{Deserialize, Serialize};

use super::retention::{Hold, LogPruner, RetentionStatus};
use crate::changes::ChangeStatus;
use crate::error::Result;
use crate::index::{IndexCatalog, IndexStatus};
use crate::inner::StoreInner;
use crate::model::{Counts, Time};
use crate::residency::{CacheStatus, read_cache_statuses};
use crate::storage::{
    ForgetBacklog, HookVersions, Horizon, LogBounds, Meta, PositionOffset, Progress, read_cursors,
};

/// A store at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// This node's name.
    pub node: String,
    /// The engine's name.
    pub engine: String,
    /// The [name](crate::Versions::name) of its versions' unit.
    #[serde(default)]
    pub version_unit: String,
    /// The time by the store's clock.
    pub time: Time,
    /// The first position that the log holds.
    pub first_position: Position,
    /// The last durable position.
    pub last_position: Position,
    /// The highest version of any write.
    pub highest_version: Version,
    /// The identities received.
    pub receipts: Receipts,
    /// The name and version of each hook that the store has rows for.
    pub hooks: Vec<(String, u32)>,
    /// The declared indexes.
    #[serde(default)]
    pub indexes: Vec<IndexStatus>,
    /// The tables that have a budget.
    #[serde(default)]
    pub caches: Vec<CacheStatus>,
    /// Why this program cannot write, if it cannot.
    pub read_only: Option<String>,
    /// The failure of the log or of a checkpoint, until the store has recovered from it.
    #[serde(default)]
    pub write_failure: Option<String>,
    /// The memory taken by changes that no checkpoint has begun to write.
    pub buffered_bytes: usize,
    /// The size of the log, and what prevents it from being pruned.
    pub retention: RetentionStatus,
    /// The first position from which the log holds every change.
    pub complete_from: Position,
    /// Each cursor's name, and the next position that it will read.
    pub cursors: Vec<(String, Position)>,
    /// The change feed, if a table has ever had change capture.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changes: Option<ChangeStatus>,
    /// The horizon.
    pub horizon: Horizon,
    /// Where the views that a checkpoint has outdated were taken, and how many seconds ago that
    /// was.
    pub outdated_views: Vec<(String, u64)>,
    /// How many forgets await their purge.
    pub pending_forgets: u64,
    /// When the oldest of them was committed.
    pub oldest_pending_forget: Option<Time>,
    /// Whether a purge or compaction is waiting for a backup, snapshot or install to end.
    #[serde(default)]
    pub purge_waits_for_transfer: bool,
    /// The counts of outcomes since the store was opened.
    pub counts: Counts,
}

/// The store's status, with `receipts` as given, since reading them all can be slow.
pub fn read_status(inner: &StoreInner, pruner: &LogPruner, receipts: Receipts) -> Result<Status> {
    let (read_only, write_failure, buffered_bytes, counts) = inner.with_committer(|committer| {
        let read_only = committer.check_writable().err().map(|error| error.to_string());
        let write_failure = inner.get_write_failure(committer).map(|error| error.to_string());
        let buffered_bytes = committer.rows().size_bytes();
        Ok((read_only, write_failure, buffered_bytes, committer.counts()))
    })?;
    let outdated_views = inner.buffer.list_outdated_views().into_iter().flat_map(|views| {
        views.taken_at.into_iter().map(move |location| (location.to_string(), views.age.as_secs()))
    });
    let outdated_views: Vec<_> = outdated_views.collect();
    let retention = pruner.read_retention_status()?;
    let first_position = inner.log.positions().start;
    let status = inner.read(|rows| {
        let progress = Progress::load(rows)?;
        let backlog = ForgetBacklog::load(rows)?;
        let hooks = HookVersions::load(rows)?.0;
        let offset = PositionOffset::load(rows)?;
        let complete_from = LogBounds::load(rows)?.complete_from.max(first_position);
        let mut cursors = read_cursors(rows)?;
        for (_, next) in &mut cursors {
            *next = offset.to_public(*next);
        }
        Ok(Status {
            node: inner.settings.node.to_string(),
            engine: inner.directory.engine_name().into(),
            version_unit: inner.settings.versions.unwrap_or_default().name().into(),
            time: inner.now(),
            first_position: offset.to_public(first_position),
            last_position: offset.to_public(progress.position),
            highest_version: progress.highest_version,
            receipts: Receipts::default(),
            hooks: hooks.into_iter().map(|(name, version)| (name.into(), version)).collect(),
            indexes: IndexCatalog::load(rows)?.into_statuses(),
            caches: read_cache_statuses(rows)?,
            read_only: read_only.clone(),
            write_failure: write_failure.clone(),
            buffered_bytes,
            retention: retention.clone(),
            complete_from: offset.to_public(complete_from),
            cursors,
            changes: ChangeStatus::load(rows)?,
            horizon: Horizon::load(rows)?,
            outdated_views: outdated_views.clone(),
            pending_forgets: backlog.requested.saturating_sub(backlog.purged),
            oldest_pending_forget: backlog.read_oldest_time(rows)?,
            purge_waits_for_transfer: inner.transfers.is_rewrite_blocked(),
            counts,
        })
    })?;
    Ok(Status { receipts, ..status })
}

pub fn report_gauges(inner: &StoreInner, pruner: &LogPruner) -> Result<()> {
    let status = read_status(inner, pruner, Receipts::default())?;
    metrics::gauge!("applyonce_buffered_bytes").set(status.buffered_bytes as f64);
    metrics::gauge!("applyonce_log_bytes").set(status.retention.log_bytes as f64);
    metrics::gauge!("applyonce_outdated_views").set(status.outdated_views.len() as f64);
    metrics::gauge!("applyonce_pending_forgets").set(status.pending_forgets as f64);
    for (name, next) in status.cursors {
        let lag = status.last_position.next().0.saturating_sub(next.0);
        metrics::gauge!("applyonce_cursor_lag", "cursor" => name).set(lag as f64);
    }
    if let Some(changes) = status.changes {
        metrics::gauge!("applyonce_change_bytes").set(changes.retained_bytes as f64);
        for (name, position) in changes.cursors {
            let lag = changes.next_position.number.saturating_sub(position.number);
            metrics::gauge!("applyonce_change_cursor_lag", "cursor" => name).set(lag as f64);
        }
    }
    let held_by = status.retention.held_by.map(|hold| match hold {
        Hold::Cursor(_) => "cursor",
        Hold::Backup => "backup",
        Hold::Checkpoint => "checkpoint",
    });
    for reason in ["cursor", "backup", "checkpoint"] {
        metrics::gauge!("applyonce_retention_held", "by" => reason)
            .set(u8::from(held_by == Some(reason)));
    }
    Ok(())
}
