//! Opening feeds, and looking up single transactions in the log.

use std::sync::Arc;

use applyonce_audit::{Header, LogKey, Position, Receipts, log};

use super::feed::Feed;
use super::log_reader::Selection;
use crate::error::Result;
use crate::inner::StoreInner;
use crate::storage::{Meta, Progress, read_receipts, redact_entry};

/// A feed from the public `position`, which fails at its first read if the log does not cover that.
pub fn open_feed_at(inner: &Arc<StoreInner>, position: Position) -> Feed {
    inner.sync_deferred();
    match inner.get_position_offset().to_internal(position) {
        Some(internal) if is_within_log(inner, internal) => {
            Feed::new(inner, internal, Selection::Complete)
        }
        _ => open_rejected_feed(inner, position),
    }
}

fn is_within_log(inner: &StoreInner, internal: Position) -> bool {
    if internal <= inner.log.positions().end {
        return true;
    }
    // An oversized truncate is visible in views shortly before it is in the log.
    let progress = inner.read(Progress::load);
    progress.is_ok_and(|progress| internal <= progress.position.next())
}

/// A feed that only fails with `NeedsSnapshot`.
pub fn open_rejected_feed(inner: &Arc<StoreInner>, requested: Position) -> Feed {
    Feed::new(inner, Position(1), Selection::Rejected { requested })
}

/// A feed of every transaction that the log still holds.
pub fn open_retained_feed(inner: &Arc<StoreInner>) -> Feed {
    Feed::new(inner, inner.log.positions().start, Selection::Retained)
}

/// A feed of the transactions that a store with `receipts` lacks.
pub fn open_missing_feed(inner: &Arc<StoreInner>, receipts: &Receipts) -> Result<Feed> {
    let (own_receipts, progress) =
        inner.read(|rows| Ok((read_receipts(rows)?, Progress::load(rows)?)))?;
    let missing = own_receipts.without(receipts);
    let mut start = progress.position.next();
    if !missing.is_empty() {
        let found = inner.with_committer(|committer| {
            find_first_missing(committer.log_writer(), receipts, &missing)
        })?;
        start = start.min(found.ok_or_else(|| inner.build_needs_snapshot_error())?);
    }
    let selection = Selection::Missing {
        received: receipts.clone(),
        expected: missing,
        last_position: progress.position,
    };
    Ok(Feed::new(inner, start, selection))
}

/// The position from which to read the transactions that `received` lacks, or `None` if the log no
/// longer holds them. Retention prunes oldest first, so checking each origin's first missing log
/// key detects that in nearly all cases; the feed detects the others.
fn find_first_missing(
    writer: &mut log::Writer,
    received: &Receipts,
    missing: &Receipts,
) -> Result<Option<Position>> {
    let mut previous_origin = None;
    for (origin, keys) in missing.iter() {
        if previous_origin == Some(origin) {
            continue;
        }
        previous_origin = Some(origin);
        let Some(index_entry) = writer.find_lowest(origin, *keys.start(), LogKey(u64::MAX))? else {
            return Ok(None);
        };
        let logged = writer.read(&index_entry)?;
        let header = Header::take(&mut logged.as_slice())?;
        // The feed skips a transaction whose log key `received` has, as for another branch.
        if header.covers_from() > *keys.start() || received.contains(origin, header.log_key) {
            return Ok(None);
        }
    }
    Ok(Some(
        writer
            .find_start_position(|origin, first, last| !received.covers(origin, &(first..=last)))?,
    ))
}

/// The encoding of the logged transaction with this identity, without its forgotten payloads.
pub fn find_logged(inner: &StoreInner, origin: &str, log_key: LogKey) -> Result<Option<Vec<u8>>> {
    let logged = inner.with_committer(|committer| {
        let writer = committer.log_writer();
        let Some(index_entry) = writer.find_lowest(origin, log_key, log_key)? else {
            return Ok(None);
        };
        let logged = writer.read(&index_entry)?;
        // Under the lock, so that the entry is neither pruned nor purged meanwhile.
        Ok(Some(inner.node.values.resolve_entry(&logged)?.unwrap_or(logged)))
    })?;
    let Some(logged) = logged else { return Ok(None) };
    inner.sync_deferred();
    let redacted =
        inner.read(|rows| redact_entry(rows, Progress::load(rows)?.highest_marker, &logged))?;
    Ok(Some(redacted.unwrap_or(logged)))
}
