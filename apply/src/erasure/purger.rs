//! Physical erasure. After a checkpoint, the forgotten bytes can only be in full log segments and
//! in the engine's dead space; a purge rewrites both. Every step can be repeated, and the purge is
//! recorded last, so after a crash it simply runs again.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use applyonce_audit::{Position, Version, codec};
use applyonce_engine::{Cursor, Rows};
use foldhash::HashMap;

use super::change_images::erase_change_images;
use super::copies::CopyRecorder;
use super::dropped_bodies::{DroppedBodies, project_entry};
use super::large_values::erase_values;
use super::purge::Purge;
use crate::commit::catch_panic;
use crate::error::{Error, Result};
use crate::inner::StoreInner;
use crate::read::View;
use crate::storage::{
    ForgetBacklog, IoContext, Key, Keyspace, LockedDirectory, LoggedValueBytes, Meta,
    OldestDroppedBody, OperandKey, StoredForget, erase_covered, keys,
};

/// One purge holds its forgets' keys in memory, up to this size.
const MAX_BATCH_BYTES: usize = 48 << 20;
/// The engine is copied in chunks of up to this size. A checkpoint waits for at most one.
const CHUNK_BYTES: usize = 8 << 20;
/// A purge fails if it would leave less free space than this for commits.
const RESERVE_BYTES: u64 = 1 << 20;
/// After a failure, a purge backs off for this many times as long as it ran.
const BACKOFF_FACTOR: u32 = 4;
const MIN_BACKOFF: Duration = Duration::from_secs(30);
/// The highest version to erase for each record.
pub(super) type Batch = HashMap<Key, Version>;

/// Decides when a purge is due, and runs it.
pub struct Purger {
    inner: Arc<StoreInner>,
    copies: Arc<CopyRecorder>,
    /// How many forgets had been purged when this process first saw the next one pending, and when
    /// that was.
    waiting_forget: Option<(u64, Instant)>,
    /// When a purge that has failed may be retried.
    retry_at: Option<Instant>,
}

impl Purger {
    pub fn new(inner: Arc<StoreInner>, copies: Arc<CopyRecorder>) -> Self {
        Self { inner, copies, waiting_forget: None, retry_at: None }
    }

    /// Lets a purge that has failed be retried at once.
    pub fn clear_backoff(&mut self) {
        self.retry_at = None;
    }

    /// Purges if one is due. Long jobs call this between their steps, since they hold the jobs'
    /// lock.
    pub fn purge_if_due(&mut self) -> Result<()> {
        if self.is_purge_due()? { self.try_purge() } else { Ok(()) }
    }

    /// Purges now, or leaves a request if a transfer is running.
    pub fn try_purge(&mut self) -> Result<()> {
        let Some(_rewrite) = self.inner.transfers.try_start_rewrite() else { return Ok(()) };
        let started = Instant::now();
        let result = catch_panic(|| self.purge());
        let backoff = MIN_BACKOFF.max(started.elapsed() * BACKOFF_FACTOR);
        if result.is_ok() {
            self.waiting_forget = None;
        }
        self.retry_at = result.is_err().then(|| Instant::now() + backoff);
        result.map(drop)
    }

    pub fn is_purge_due(&mut self) -> Result<bool> {
        if self.retry_at > Some(Instant::now()) {
            return Ok(false);
        }
        let (backlog, oldest) = self.inner.read(|rows| {
            let backlog = ForgetBacklog::load(rows)?;
            let times = [backlog.read_oldest_time(rows)?, OldestDroppedBody::load(rows)?.0];
            Ok((backlog, times.into_iter().flatten().min()))
        })?;
        let Some(requested_at) = oldest else {
            self.waiting_forget = None;
            return Ok(false);
        };
        self.waiting_forget.take_if(|(purged, _)| *purged != backlog.purged);
        let (_, first_seen_at) =
            self.waiting_forget.get_or_insert((backlog.purged, Instant::now()));
        // The monotonic clock bounds the delay if the wall clock stops or is set back.
        let elapsed_micros = self.inner.now().0.checked_sub(requested_at.0);
        let wall_clock_age = elapsed_micros.map_or(Duration::MAX, Duration::from_micros);
        Ok(wall_clock_age.max(first_seen_at.elapsed()) >= self.inner.settings.purge_delay)
    }

    /// Purges every forget committed so far. The caller holds a `RewriteGuard`.
    pub fn purge(&self) -> Result<Vec<Purge>> {
        self.purge_backlog().map_err(|error| self.attribute_to_full_disk(error))
    }

    /// Copies the live rows to a new engine. The caller holds a `RewriteGuard`.
    pub fn compact_engine(&self) -> Result<()> {
        let rewritten = self.inner.checkpoint().and_then(|()| self.rewrite_engine(|_| true));
        rewritten.map(drop).map_err(|error| self.attribute_to_full_disk(error))
    }

    /// On a disk that is already full, any step may be the first to fail.
    fn attribute_to_full_disk(&self, error: Error) -> Error {
        match self.check_free_space(0) {
            Err(disk_full @ Error::NoRoomToPurge { .. }) if error.is_retryable() => disk_full,
            _ => error,
        }
    }

    fn purge_backlog(&self) -> Result<Vec<Purge>> {
        self.copies.record_deferred_copies()?;
        let ForgetBacklog { requested, mut purged } = self
            .inner
            .with_commit_lock_synced(|committer| ForgetBacklog::load(committer.rows()))?;
        // The forgets up to `requested` have not reached the rows that were orphaned before them.
        self.inner.delete_orphans()?;
        let mut purges = Vec::new();
        let mut dropped = self.inner.read(DroppedBodies::read)?;
        while purged < requested || !dropped.is_empty() {
            let purge = self.purge_batch(purged + 1, requested, &dropped)?;
            if purged < requested {
                purged = purge.last_forget;
                purges.push(purge);
            }
            let has_more = dropped.has_more;
            dropped =
                if has_more { self.inner.read(DroppedBodies::read)? } else { Default::default() };
        }
        Ok(purges)
    }

    fn purge_batch(
        &self,
        first_forget: u64,
        requested: u64,
        dropped: &DroppedBodies,
    ) -> Result<Purge> {
        let (batch, last_forget) =
            self.inner.read(|rows| read_batch(rows, first_forget, requested))?;
        let _span = tracing::info_span!("purge", first_forget, last_forget).entered();
        let started = Instant::now();
        let started_at = self.inner.now();
        let mut purge = Purge {
            first_forget,
            last_forget,
            started_at,
            finished_at: started_at,
            segments_checked: 0,
            segments_rewritten: 0,
            counter_rows_dropped: 0,
            engine: self.inner.directory.engine_name().into(),
            engine_bytes_copied: 0,
        };

        erase_change_images(&self.inner, &batch, dropped)?;

        // Only full segments can be rewritten, and only once recovery no longer needs them.
        let (end, _) = self.inner.with_commit_lock(|committer| {
            committer.purge_scratch()?;
            committer.end_frame()?;
            committer.log_writer().roll()?;
            Ok(committer.last_position().next())
        })?;
        self.inner.checkpoint()?;
        self.purge_log(&batch, dropped, end, &mut purge)?;
        self.purge_engine(&batch, &mut purge)?;
        let is_purged = |record: &[u8]| batch.contains_key(record) || dropped.contains(record);
        erase_values(&self.inner, is_purged, end)?;

        purge.finished_at = self.inner.now();
        self.inner.with_commit_lock_synced(|committer| {
            if !dropped.is_empty() {
                dropped.finish(committer)?;
            }
            if first_forget > requested {
                return Ok(());
            }
            committer.commit_rows(|journal| {
                let key = Keyspace::Purges.build_numbered_key(last_forget);
                journal.set(&key, Some(&codec::encode(&purge)))?;
                let backlog = ForgetBacklog::load(&journal.buffer)?;
                journal.save(&ForgetBacklog { purged: last_forget, ..backlog })
            })
        })?;
        metrics::histogram!("applyonce_purge_seconds").record(started.elapsed());
        Ok(purge)
    }

    /// Rewrites the segments before `end`, which the checkpoint has made unnecessary for recovery.
    fn purge_log(
        &self,
        batch: &Batch,
        dropped: &DroppedBodies,
        end: Position,
        purge: &mut Purge,
    ) -> Result<()> {
        let node = &self.inner.settings.node;
        let view = View::new(&self.inner);
        let dropped = dropped.select_records(&view.rows, &view.load_tables()?, node)?;
        let redact = |entry: &[u8]| {
            let erased = erase_covered(entry, |record, _| Ok(batch.get(record).copied()))?;
            if dropped.is_empty() {
                return Ok(erased);
            }
            let entry = erased.as_deref().unwrap_or(entry);
            Ok(self.inner.read(|rows| project_entry(rows, node, &dropped, entry))?.or(erased))
        };
        drop(view);
        self.inner.log.delete_pruned()?;
        let segment_bytes = self.inner.settings.segment_bytes;
        let get_value_bytes = |positions: &Range<Position>| {
            // After an error the segments are not merged, which is always safe.
            let result = self.inner.read(|rows| LoggedValueBytes::sum_range(rows, positions));
            result.unwrap_or(segment_bytes)
        };
        for segment in self.inner.log.plan_rewrites(end, segment_bytes, get_value_bytes)? {
            self.check_free_space(segment.bytes)?;
            let mut failure = None;
            let replacement = self.inner.log.redact(segment.positions, |encoded| {
                redact(encoded).unwrap_or_else(|error| {
                    failure = Some(error);
                    None
                })
            })?;
            if let Some(error) = failure {
                return Err(error);
            }
            purge.segments_checked += 1;
            if let Some(mut replacement) = replacement {
                self.inner.with_committer(|committer| {
                    Ok(committer.log_writer().replace(&mut replacement)?)
                })?;
                self.inner.log.delete_pruned()?;
                purge.segments_rewritten += 1;
            }
        }
        self.inner.log.revoke_files(end);
        Ok(self.inner.log.sync_directory()?)
    }

    fn purge_engine(&self, batch: &Batch, purge: &mut Purge) -> Result<()> {
        let keep = |key: &[u8]| {
            // A partial result above the marker may have been computed from a covered value.
            if Keyspace::PartialResults.contains_key(key) {
                return !OperandKey::parse(key).is_ok_and(|key| batch.contains_key(key.record));
            }
            let is_forgotten = |key: OperandKey| batch.get(key.record) >= Some(&key.stamp.version);
            let is_dropped = Keyspace::Operands.contains_key(key)
                && OperandKey::parse(key).is_ok_and(is_forgotten);
            purge.counter_rows_dropped += u64::from(is_dropped);
            !is_dropped
        };
        purge.engine_bytes_copied = self.rewrite_engine(keep)?;
        Ok(())
    }

    /// Replaces the engine by one with the rows whose key `keep` selects, and returns their size.
    fn rewrite_engine(&self, mut keep: impl FnMut(&[u8]) -> bool) -> Result<u64> {
        self.inner.directory.with_staging_engine(|staging_engine| {
            let mut rewrite = self.inner.buffer.begin_rewrite(staging_engine.open()?)?;
            let mut copied_bytes = 0;
            loop {
                // Chunks grow with the copy, so that a small store needs little free space.
                let chunk_bytes = copied_bytes.clamp(CHUNK_BYTES / 64, CHUNK_BYTES);
                self.check_free_space(3 * chunk_bytes as u64)?;
                let Some(bytes) = rewrite.copy(chunk_bytes, &mut keep)? else { break };
                copied_bytes += bytes;
            }
            rewrite.finish(|| staging_engine.commit())?;
            Ok(copied_bytes as u64)
        })
    }

    fn check_free_space(&self, bytes: u64) -> Result<()> {
        self.inner.check_open()?;
        let LockedDirectory { fs, path, .. } = &self.inner.directory.locked;
        let free_bytes = fs.free_bytes(path).with_path("get the free space of", path)?;
        if free_bytes < bytes + RESERVE_BYTES {
            Err(Error::NoRoomToPurge { free_bytes })
        } else {
            Ok(())
        }
    }
}

/// The forgets from `first` on, and the number of the last one taken.
fn read_batch(rows: &impl Rows, first: u64, last: u64) -> Result<(Batch, u64)> {
    let from = Keyspace::Forgets.build_numbered_key(first);
    let to = Keyspace::Forgets.build_numbered_key(last);
    let mut cursor = Cursor::forward(Keyspace::Forgets.full_range().at_least(&from).at_most(&to));
    let mut batch = Batch::default();
    let mut bytes = 0;
    while let Some((key, row)) = cursor.next(rows)? {
        let StoredForget { record, stamp, .. } = StoredForget::decode(row)?;
        let version = batch.entry(Key::from(record)).or_default();
        *version = stamp.version.max(*version);
        bytes += record.len() + 2 * size_of::<(Key, Version)>();
        if bytes >= MAX_BATCH_BYTES {
            return Ok((batch, keys::parse_number(key)?));
        }
    }
    Ok((batch, last))
}
