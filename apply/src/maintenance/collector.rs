//! Garbage collection at or below the horizon: expired records, operands, request tokens, field
//! stamps and tombstones.
//!
//! A sweep finds garbage in a view, and takes the commit lock to remove it in small steps. Commits
//! keep no list of garbage, so a store without a horizon has no overhead.

use std::sync::Arc;
use std::time::Instant;

use applyonce_engine::{BufferView, Cursor, KeyRange};

use super::expirer::report_expiries;
use super::garbage::{
    OperandSelector, absorb_operands, apply_final_tombstone, collect_record, collect_token_uses,
    find_final_tombstone, find_record_garbage,
};
use crate::commit::Committer;
use crate::error::Result;
use crate::inner::StoreInner;
use crate::merge::{Collected, Row};
use crate::model::Counts;
use crate::storage::{
    ExpiryWatermark, Horizon, Keyspace, Meta, Progress, TokenUses, build_expiry_key, has_row,
};

/// A step may change this many rows per write committed during the previous step, so that
/// collection keeps up with any writer.
const QUOTA_PER_WRITE: u64 = 4;
const MIN_QUOTA: u64 = 1024;
const MAX_QUOTA: u64 = 1 << 17;
/// A step also ends after this many reads for each row of its quota, or this many bytes of keys.
const READS_PER_CHANGE: u64 = 16;
const MAX_STEP_BYTES: usize = 4 << 20;
/// How many rows a collection has read, and how many of them held garbage.
#[derive(Default)]
struct SweepCounts {
    read: u64,
    found: u64,
}

impl SweepCounts {
    /// The fraction of the rows read that held no garbage.
    pub fn get_wasted_fraction(&self) -> f64 {
        1.0 - self.found as f64 / self.read.max(1) as f64
    }
}

/// After a collection, the collector backs off for this multiple of the time spent on rows without
/// garbage.
const BACKOFF_FACTOR: u32 = 4;

/// Removes the rows and stamps that no write above the horizon can need.
pub struct Collector {
    inner: Arc<StoreInner>,
    next_run_at: Option<Instant>,
}

impl Collector {
    pub fn new(inner: Arc<StoreInner>) -> Self {
        Self { inner, next_run_at: None }
    }

    pub fn is_due(&self) -> bool {
        self.next_run_at.is_none_or(|time| time <= Instant::now())
    }

    pub fn clear_backoff(&mut self) {
        self.next_run_at = None;
    }

    /// Collects up to the horizon. That can take long, so it calls `between_steps` for the jobs
    /// that cannot wait.
    pub fn collect(&mut self, between_steps: &mut dyn FnMut()) -> Result<()> {
        let started_at = Instant::now();
        let mut counts = SweepCounts::default();
        let result = self.sweep_all(&mut counts, between_steps);
        // Backing off after useful work too would let garbage grow faster than it is collected.
        let backoff = started_at.elapsed().mul_f64(counts.get_wasted_fraction()) * BACKOFF_FACTOR;
        self.next_run_at = Some(Instant::now() + backoff);
        result
    }

    fn sweep_all(&self, counts: &mut SweepCounts, between_steps: &mut dyn FnMut()) -> Result<()> {
        let (horizon, progress) =
            self.inner.read(|rows| Ok((Horizon::load(rows)?, Progress::load(rows)?)))?;
        let Some(version) = horizon.effective else { return Ok(()) };
        let expiries =
            Keyspace::Expiries.full_range().below(&build_expiry_key(version.next(), &[]));
        let has_expired = progress.has_extended_rows
            && self.inner.read(|rows| has_row(rows, expiries.clone()))?;
        if horizon.collected >= horizon.effective.min(progress.highest_collectable) && !has_expired
        {
            return Ok(());
        }
        let tables = self.inner.with_committer(|committer| Ok(committer.tables().clone()))?;
        // Hooks must see a record expire before it is removed.
        if tables.check_functions().is_err() || !report_expiries(&self.inner)? {
            return Ok(());
        }
        let _span = tracing::info_span!("collect", horizon = version.0).entered();
        // Expiries are swept first, since operands on both sides of one cannot be absorbed together.
        if progress.has_extended_rows {
            let ExpiryWatermark(watermark) = self.inner.read(ExpiryWatermark::load)?;
            self.sweep(
                Keyspace::Records.full_range(),
                counts,
                between_steps,
                |rows, key, row| {
                    let record = (key, Row::decode(Some(row))?);
                    Ok(find_final_tombstone(rows, &tables, record, version)?.is_some())
                },
                |committer, keys| {
                    keys.iter().try_for_each(|key| apply_final_tombstone(committer, key, version))
                },
            )?;
            self.sweep(
                expiries.below(&watermark),
                counts,
                between_steps,
                |_, _, _| Ok(true),
                |committer, keys| {
                    committer.commit_rows(|journal| {
                        keys.iter().try_for_each(|key| journal.set(key, None))
                    })
                },
            )?;
        }
        // Operands are next: one below a tombstone would count again once the tombstone is gone.
        let mut selector = OperandSelector::default();
        self.sweep(
            Keyspace::Operands.full_range(),
            counts,
            between_steps,
            |rows, key, row| selector.is_collectable(rows, (key, row), version),
            |committer, keys| absorb_operands(committer, keys, version),
        )?;
        self.sweep(
            Keyspace::TokenUses.full_range(),
            counts,
            between_steps,
            |_, _, row| Ok(TokenUses::decode(row)?.are_expired(version)),
            |committer, keys| {
                keys.iter().try_for_each(|key| collect_token_uses(committer, key, version))
            },
        )?;
        self.sweep(
            Keyspace::Records.full_range(),
            counts,
            between_steps,
            |rows, key, row| {
                let garbage =
                    find_record_garbage(rows, (&progress, &tables), (key, Some(row)), version)?;
                Ok(garbage != Collected::Nothing)
            },
            |committer, keys| {
                keys.iter().try_for_each(|key| collect_record(committer, key, version))
            },
        )?;
        let collected = Horizon { collected: Some(version), ..Horizon::default() };
        self.inner.with_commit_lock_synced(|committer| committer.raise_horizon(collected))
    }

    fn sweep(
        &self,
        mut unswept: KeyRange,
        counts: &mut SweepCounts,
        between_steps: &mut dyn FnMut(),
        mut has_garbage: impl FnMut(&BufferView, &[u8], &[u8]) -> Result<bool>,
        collect: impl Fn(&mut Committer, &[Vec<u8>]) -> Result<()>,
    ) -> Result<()> {
        let mut quota = MIN_QUOTA;
        let mut previous_write_count = None;
        while !unswept.is_empty() {
            self.inner.check_open()?;
            between_steps();
            // Each step takes a new view, so that a long sweep pins no memory.
            let rows = self.inner.get_durable_view();
            let mut cursor = Cursor::forward(unswept.clone());
            let mut found = Vec::new();
            let mut found_bytes = 0;
            for read in 1.. {
                let Some((key, row)) = cursor.next(&rows)? else {
                    unswept = unswept.below(&[]);
                    break;
                };
                counts.read += 1;
                if has_garbage(&rows, key, row)? {
                    found.push(key.to_vec());
                    found_bytes += key.len() + size_of::<Vec<u8>>();
                }
                if read == quota * READS_PER_CHANGE
                    || found.len() as u64 == quota
                    || found_bytes >= MAX_STEP_BYTES
                {
                    unswept = unswept.above(key);
                    break;
                }
            }
            drop(rows);
            if found.is_empty() {
                continue;
            }
            let write_count = self.inner.with_commit_lock_synced(|committer| {
                let Counts { writes_applied, writes_merged, .. } = committer.counts();
                collect(committer, &found)?;
                Ok(writes_applied + writes_merged)
            })?;
            let new_write_count = write_count - previous_write_count.unwrap_or(write_count);
            previous_write_count = Some(write_count);
            quota = (QUOTA_PER_WRITE * new_write_count).clamp(MIN_QUOTA, MAX_QUOTA);
            counts.found += found.len() as u64;
            metrics::counter!("applyonce_collected_rows_total").increment(found.len() as u64);
        }
        Ok(())
    }
}
