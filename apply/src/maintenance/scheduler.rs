//! Running the maintenance jobs, one at a time.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::budgets::apply_budgets;
use super::change_pruner::ChangePruner;
use super::collector::Collector;
use super::expirer::{EXPIRY_INTERVAL, report_expiries};
use super::horizon::advance_horizon_for_sources;
use super::retention::LogPruner;
use super::status::report_gauges;
use super::value_collector::ValueCollector;
use super::views::expire_views;
use crate::commit::catch_panic;
use crate::erasure::{CopyRecorder, Purge, Purger};
use crate::error::{Error, Result};
use crate::inner::{JobQueue, POLL_INTERVAL, RewriteGuard, StoreInner, TransferGuard};
use crate::storage::{ForgetBacklog, IoContext, Meta, OldestDroppedBody};

const INTERVAL: Duration = Duration::from_secs(1);
/// How long index builds run before the other jobs get their next round.
const BACKFILL_SLICE: Duration = Duration::from_millis(200);

/// A store's maintenance jobs, and the threads that run them.
pub struct Maintenance {
    inner: Arc<StoreInner>,
    jobs: Mutex<ExclusiveJobs>,
    pruner: LogPruner,
    copies: Arc<CopyRecorder>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

/// The jobs that must not overlap. Whatever replaces the engine or changes full log segments holds
/// their lock.
pub struct ExclusiveJobs {
    pub purger: Purger,
    collector: Collector,
    change_pruner: ChangePruner,
    value_collector: ValueCollector,
}

impl Maintenance {
    /// Starts the threads, unless the host calls [`run_now`](Self::run_now) itself.
    pub fn start(inner: &Arc<StoreInner>) -> Result<Arc<Self>> {
        let copies = Arc::new(CopyRecorder::new(Arc::clone(inner)));
        if let Err(error) = copies.import_copies_file() {
            tracing::warn!(%error, "cannot record the copies made while the store could not write");
        }
        let purger = Purger::new(Arc::clone(inner), Arc::clone(&copies));
        let collector = Collector::new(Arc::clone(inner));
        let change_pruner = ChangePruner::new(Arc::clone(inner));
        let value_collector = ValueCollector::new(Arc::clone(inner));
        let maintenance = Arc::new(Self {
            inner: Arc::clone(inner),
            jobs: Mutex::new(ExclusiveJobs { purger, collector, change_pruner, value_collector }),
            pruner: LogPruner::new(Arc::clone(inner)),
            copies,
            threads: Mutex::default(),
        });
        if inner.settings.has_maintenance_thread {
            maintenance.spawn("applyonce-maintenance", Self::run_until_closed)?;
            // A purge or a collection would delay expiry for too long.
            let expirer = maintenance.spawn("applyonce-expirer", Self::expire_until_closed);
            expirer.inspect_err(|_| inner.begin_closing())?;
        }
        Ok(maintenance)
    }

    fn spawn(self: &Arc<Self>, name: &str, run: fn(&Self)) -> Result<()> {
        let maintenance = Arc::clone(self);
        let spawned = std::thread::Builder::new().name(name.into()).spawn(move || {
            JobQueue::mark_background_thread();
            run(&maintenance);
        });
        self.threads.lock().push(spawned.with_operation("start a maintenance thread")?);
        Ok(())
    }

    pub fn inner(&self) -> &Arc<StoreInner> {
        &self.inner
    }

    pub fn pruner(&self) -> &LogPruner {
        &self.pruner
    }

    pub fn copies(&self) -> &CopyRecorder {
        &self.copies
    }

    /// Waits for any running job, and keeps the others from starting.
    pub fn lock_jobs(&self) -> Result<MutexGuard<'_, ExclusiveJobs>> {
        self.inner.check_not_reentered()?;
        let jobs = self.jobs.lock();
        self.inner.check_open()?;
        Ok(jobs)
    }

    /// Runs every job that is due, without regard to their backoff.
    pub fn run_now(&self) -> Result<()> {
        let mut jobs = self.lock_jobs()?;
        jobs.purger.clear_backoff();
        jobs.collector.clear_backoff();
        jobs.value_collector.request_full_sweep();
        expire_views(&self.inner);
        let expired = catch_panic(|| report_expiries(&self.inner));
        let result = self.run_due_jobs(&mut jobs);
        drop(jobs);
        result.and(expired).and(self.resume_backfills(None).map(drop))
    }

    /// Returns whether no index build, deletion of orphaned rows or change of a budget is left.
    fn resume_backfills(&self, deadline: Option<Instant>) -> Result<bool> {
        if self.inner.directory.locked.is_read_only() {
            return Ok(true);
        }
        let are_built = catch_panic(|| self.inner.resume_backfills(deadline));
        let are_applied = catch_panic(|| apply_budgets(&self.inner, deadline));
        Ok(are_built? & are_applied?)
    }

    fn expire_until_closed(&self) {
        let mut interval = EXPIRY_INTERVAL;
        while self.inner.sleep_unless_closing(interval) {
            let result = catch_panic(|| report_expiries(&self.inner));
            interval = if result.is_ok() { EXPIRY_INTERVAL } else { INTERVAL };
            log_failure(result.map(drop));
        }
    }

    fn run_until_closed(&self) {
        let mut interval = INTERVAL;
        while self.inner.sleep_unless_closing(interval) {
            log_failure(catch_panic(|| {
                expire_views(&self.inner);
                Ok(())
            }));
            log_failure(catch_panic(|| match self.jobs.try_lock() {
                Some(mut jobs) => self.run_due_jobs(&mut jobs),
                None => self.retry_failed_writes(),
            }));
            let is_finished = self.resume_backfills(Some(Instant::now() + BACKFILL_SLICE));
            interval = if matches!(is_finished, Ok(false)) { Duration::ZERO } else { INTERVAL };
            log_failure(is_finished.map(drop));
        }
    }

    /// A job that fails or panics does not stop the others: pruning may be what frees the disk.
    fn run_due_jobs(&self, jobs: &mut ExclusiveJobs) -> Result<()> {
        if self.inner.directory.locked.is_read_only() {
            return report_gauges(&self.inner, &self.pruner);
        }
        let mut results = vec![
            catch_panic(|| self.pruner.prune()),
            catch_panic(|| self.retry_failed_writes()),
            catch_panic(|| advance_horizon_for_sources(&self.inner)),
            catch_panic(|| jobs.purger.purge_if_due()),
            catch_panic(|| jobs.change_pruner.prune()),
        ];
        if jobs.collector.is_due() {
            results.push(catch_panic(|| self.run_collection(jobs)));
        }
        results.push(catch_panic(|| jobs.value_collector.collect()));
        results.push(catch_panic(|| report_gauges(&self.inner, &self.pruner)));
        results.into_iter().collect()
    }

    fn retry_failed_writes(&self) -> Result<()> {
        if self.inner.directory.locked.is_read_only() {
            return Ok(());
        }
        self.inner.retry_failed_log()?;
        self.copies.record_deferred_copies()
    }

    /// Collects, and between its steps runs the jobs that have a deadline.
    fn run_collection(&self, jobs: &mut ExclusiveJobs) -> Result<()> {
        let mut purge_result = Ok(());
        let mut short_jobs_ran_at = Instant::now();
        jobs.collector.collect(&mut || {
            if let Err(error) = jobs.purger.purge_if_due() {
                purge_result = Err(error);
            }
            if short_jobs_ran_at.elapsed() >= INTERVAL {
                expire_views(&self.inner);
                // A failure repeats in the next round of maintenance, which reports it.
                let _ = self.pruner.prune();
                let _ = jobs.value_collector.collect();
                let _ = jobs.change_pruner.prune();
                let _ = report_gauges(&self.inner, &self.pruner);
                short_jobs_ran_at = Instant::now();
            }
        })?;
        purge_result
    }

    /// Purges every forget so far, once running transfers allow it.
    pub fn purge(&self) -> Result<Vec<Purge>> {
        let backlog =
            self.inner.with_committer(|committer| ForgetBacklog::load(committer.rows()))?;
        let dropped_at = self.inner.read(OldestDroppedBody::load)?.0;
        let is_needed = || {
            let has_dropped_bodies =
                dropped_at.is_some() && self.inner.read(OldestDroppedBody::load)?.0 == dropped_at;
            Ok(has_dropped_bodies
                || self.inner.read(ForgetBacklog::load)?.purged < backlog.requested)
        };
        match self.lock_for_rewrite(is_needed)? {
            Some(lock) => lock.jobs.purger.purge(),
            None => Ok(Vec::new()),
        }
    }

    /// Collects, rewrites the engine and prunes the log.
    pub fn compact(&self) -> Result<Compaction> {
        let _span = tracing::info_span!("compact").entered();
        let directory = &self.inner.directory;
        directory.locked.check_writable()?;
        let bytes_before = directory.measure_bytes()?;
        {
            let mut jobs = self.lock_jobs()?;
            self.pruner.prune()?;
            jobs.change_pruner.prune()?;
            advance_horizon_for_sources(&self.inner)?;
            self.run_collection(&mut jobs)?;
        }
        if let Some(mut lock) = self.lock_for_rewrite(|| Ok(true))? {
            if lock.jobs.purger.purge()?.is_empty() {
                lock.jobs.purger.compact_engine()?;
            }
            self.pruner.prune_including_open_segment()?;
            lock.jobs.value_collector.request_full_sweep();
            lock.jobs.value_collector.collect()?;
        }
        Ok(Compaction { bytes_before, bytes_after: directory.measure_bytes()? })
    }

    /// Starts a transfer, after any rewrite that has priority.
    pub fn start_transfer(&self) -> Result<TransferGuard<'_>> {
        self.inner.check_not_reentered()?;
        let transfer = self.inner.transfers.add_transfer();
        while transfer.is_queued() {
            self.inner.check_open()?;
            if self.inner.transfers.has_waiter() || self.inner.transfers.is_rewrite_blocked() {
                self.inner.transfers.wait_for_change();
                continue;
            }
            // Maintenance requested the purge, and its next round may be far off.
            let Some(mut jobs) = self.jobs.try_lock_for(POLL_INTERVAL) else { continue };
            if transfer.is_queued()
                && let Err(error) = jobs.purger.try_purge()
            {
                tracing::warn!(%error, "a purge failed and will be retried");
            }
        }
        Ok(transfer)
    }

    /// Waits until running transfers have ended or timed out. Returns `None` as soon as
    /// `is_needed` is false, as when another thread has done the work.
    fn lock_for_rewrite(
        &self,
        is_needed: impl Fn() -> Result<bool>,
    ) -> Result<Option<RewriteLock<'_>>> {
        self.inner.check_not_reentered()?;
        if !is_needed()? {
            return Ok(None);
        }
        self.inner.directory.locked.check_writable()?;
        let _waiter = self.inner.transfers.add_waiter();
        while is_needed()? {
            self.inner.check_open()?;
            self.inner.transfers.request_rewrite();
            if self.inner.transfers.is_rewrite_blocked() {
                self.inner.transfers.wait_for_change();
                continue;
            }
            // With a timeout, since an install that starts meanwhile holds the lock until it sees
            // a request.
            if let Some(jobs) = self.jobs.try_lock_for(POLL_INTERVAL)
                && let Some(rewrite) = self.inner.transfers.try_start_rewrite()
            {
                return Ok(Some(RewriteLock { _rewrite: rewrite, jobs }));
            }
        }
        Ok(None)
    }

    /// Stops the threads, waits for any running job, and closes the store.
    pub fn close_store(&self) -> Result<()> {
        self.inner.check_not_reentered()?;
        self.inner.wait_for_submitted_commits();
        if let Err(error) = self.copies.record_deferred_copies() {
            tracing::warn!(%error, "certificates may not list the backups made while writes failed");
        }
        self.inner.begin_closing();
        for thread in self.threads.lock().drain(..) {
            // The thread reports its own failures.
            let _ = thread.join();
        }
        let _jobs = self.jobs.lock();
        self.inner.close()
    }
}

fn log_failure(result: Result<()>) {
    match result {
        Ok(()) | Err(Error::Closed) => {}
        Err(error) => tracing::warn!(%error, "maintenance failed and will be retried"),
    }
}
/// The exclusive right to rewrite the engine.
struct RewriteLock<'a> {
    _rewrite: RewriteGuard<'a>,
    jobs: MutexGuard<'a, ExclusiveJobs>,
}

/// The size of a store's files around a [compaction](crate::Store::compact).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Compaction {
    /// The size before it.
    pub bytes_before: u64,
    /// The size after it.
    pub bytes_after: u64,
}
