//! Advancing the horizon to the versions that ordered sources have promised.

use applyonce_audit::Version;
use applyonce_engine::Cursor;

use crate::commit::Committer;
use crate::error::Result;
use crate::inner::StoreInner;
use crate::model::is_local_origin;
use crate::storage::{Horizon, Keyspace, are_all_origins};

/// Declares that the store holds every write at or below `version`.
pub fn advance_horizon(committer: &mut Committer, version: Version) -> Result<()> {
    committer.raise_horizon(Horizon {
        promised: Some(version),
        effective: Some(version),
        collected: None,
    })
}

/// Advances the horizon to the lowest promise of the ordered sources, but only if every origin in
/// the receipts is one of them or this node: any other could still send an older write. So could an
/// unfinished import.
pub fn advance_horizon_for_sources(inner: &StoreInner) -> Result<()> {
    if inner.with_committer(|committer| Ok(get_new_promise(committer)))?.is_none() {
        return Ok(());
    }
    inner.with_commit_lock_synced(|committer| {
        let Some(version) = get_new_promise(committer) else { return Ok(()) };
        let is_accounted_for = |origin: &str| {
            committer.sources().is_source(origin) || is_local_origin(origin, &inner.settings.node)
        };
        if !is_importing(committer)? && are_all_origins(committer.rows(), is_accounted_for)? {
            advance_horizon(committer, version)?;
        }
        Ok(())
    })
}

/// The lowest promise of the sources, if that is above the horizon.
fn get_new_promise(committer: &Committer) -> Option<Version> {
    let lowest = committer.sources().get_lowest_promise()?;
    (Some(lowest) > committer.horizon().effective).then_some(lowest)
}

/// Whether an import is running, or has left a mark to resume from.
fn is_importing(committer: &Committer) -> Result<bool> {
    let mut marks = Cursor::forward(Keyspace::Imports.full_range());
    Ok(committer.sources().has_running_import() || marks.next(committer.rows())?.is_some())
}
