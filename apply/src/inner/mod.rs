//! The state that all handles of one open store share: the commit lock, the write buffer and the
//! log.

mod backfill;
mod job_queue;
mod large_values;
mod positions;
mod reentrancy;
mod transfer_gate;

pub use job_queue::{JobHandle, JobQueue};
pub use large_values::STEP_VALUES;
pub use transfer_gate::{POLL_INTERVAL, RewriteGuard, TransferGuard};

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use applyonce_audit::Version;
use applyonce_audit::log::{Log, Ticket};
use applyonce_engine::{BufferView, Sequence, WriteBuffer};
use parking_lot::{Condvar, Mutex};

use self::reentrancy::ReentrancyGuard;
use self::transfer_gate::TransferGate;
use crate::commit::{Committer, RecentForgets};
use crate::error::{Error, Result};
use crate::model::{Durability, RecentReads, Settings, Time};
use crate::record::{ExpiryBound, LocalNode};
use crate::storage::{Keyspace, LogBounds, Meta, StoreDirectory};

/// Lock order: `hook_changes`, the maintenance jobs, deferred copies, `committer`, and then the locks of
/// `transfers`, the buffer, the directory and the log.
pub struct StoreInner {
    /// `None` once the store is closed.
    committer: Mutex<Option<Committer>>,
    pub buffer: WriteBuffer,
    pub log: Log,
    pub directory: StoreDirectory,
    pub settings: Settings,
    pub node: Arc<LocalNode>,
    pub transfers: TransferGate,
    /// The commits that were submitted without blocking.
    pub write_queue: JobQueue,
    /// Held while a hook is added or retired, so that one backfill runs at a time.
    pub hook_changes: Mutex<()>,
    pub recent_forgets: Arc<RecentForgets>,
    pub recent_reads: Arc<RecentReads>,
    /// [`LogBounds::complete_from`], for feeds to check at every step.
    log_complete_from: AtomicU64,
    /// The committer's position offset, for feeds.
    position_offset: AtomicU64,
    /// The effective horizon, or 0, for reads of records that have an expiry.
    horizon_version: Arc<AtomicU64>,
    is_closing: Mutex<bool>,
    closing: Condvar,
}

impl StoreInner {
    pub fn new(
        committer: Committer,
        buffer: WriteBuffer,
        directory: StoreDirectory,
    ) -> Result<Self> {
        Ok(Self {
            buffer,
            log: committer.log().clone(),
            directory,
            settings: committer.settings().clone(),
            node: Arc::clone(committer.node()),
            transfers: TransferGate::new(committer.settings().purge_delay),
            write_queue: JobQueue::new("applyonce-commit"),
            hook_changes: Mutex::default(),
            recent_forgets: Arc::clone(committer.recent_forgets()),
            recent_reads: Arc::clone(committer.recent_reads()),
            log_complete_from: LogBounds::load(committer.rows())?.complete_from.0.into(),
            position_offset: committer.position_offset().0.into(),
            horizon_version: committer.share_horizon_version(),
            is_closing: false.into(),
            closing: Condvar::new(),
            committer: Some(committer).into(),
        })
    }

    pub fn now(&self) -> Time {
        Time(self.settings.clock.now_micros())
    }

    /// The version up to which reads find records expired: the later of the clock and the horizon.
    pub fn get_expiry_version(&self) -> Version {
        let clock = self.settings.versions.unwrap_or_default().version_at(self.now());
        clock.unwrap_or_default().max(Version(self.horizon_version.load(Ordering::Acquire)))
    }

    /// Fails in a hook or write closure of this store, where waiting for it would deadlock.
    pub fn check_not_reentered(&self) -> Result<()> {
        ReentrancyGuard::new(self).map(drop)
    }

    /// Blocks until the commits that were submitted so far have been made. In a hook or write
    /// closure, where that would deadlock, it returns at once.
    pub fn wait_for_submitted_commits(&self) {
        if self.check_not_reentered().is_ok() {
            self.write_queue.wait_for_pushed_jobs();
        }
    }

    /// Fails once the store is closing. Long-running work calls this often, so that it does not
    /// delay the close.
    pub fn check_open(&self) -> Result<()> {
        if *self.is_closing.lock() { Err(Error::Closed) } else { Ok(()) }
    }

    /// Sleeps, and returns whether the store is still open.
    pub fn sleep_unless_closing(&self, duration: Duration) -> bool {
        let mut is_closing = self.is_closing.lock();
        self.closing.wait_while_for(&mut is_closing, |is_closing| !*is_closing, duration);
        !*is_closing
    }

    /// Runs `inspect` under the commit lock without recovering first, so it also works while writes
    /// fail. `inspect` must not commit.
    pub fn with_committer<T>(
        &self,
        inspect: impl FnOnce(&mut Committer) -> Result<T>,
    ) -> Result<T> {
        let _guard = ReentrancyGuard::new(self)?;
        // A blocking call must not overtake the commits that were submitted before it.
        self.write_queue.wait_for_pushed_jobs();
        inspect(self.committer.lock().as_mut().ok_or(Error::Closed)?)
    }

    /// Takes the commit lock, recovers from any failure, runs `work` and submits the frame. The
    /// ticket covers everything that `work` committed or read.
    pub fn with_commit_lock<T>(
        &self,
        work: impl FnOnce(&mut Committer) -> Result<T>,
    ) -> Result<(T, Ticket)> {
        let (result, ticket) = self.with_committer(|committer| {
            self.directory.locked.check_writable()?;
            self.directory.rewrite_manifest()?;
            committer.begin()?;
            let result = work(committer);
            committer.enforce_budgets();
            Ok((result, committer.submit_frame()))
        })?;
        // An error from `work` may depend on unsynced rows, so wait for `ticket` before returning
        // it.
        if result.is_err() {
            let _ = ticket.wait();
        }
        Ok((result?, ticket))
    }

    /// As [`with_commit_lock`](Self::with_commit_lock), and waits for the sync.
    pub fn with_commit_lock_synced<T>(
        &self,
        work: impl FnOnce(&mut Committer) -> Result<T>,
    ) -> Result<T> {
        let (value, ticket) = self.with_commit_lock(work)?;
        ticket.wait().map_err(|cause| Error::outcome_unknown(None, cause))?;
        Ok(value)
    }

    pub fn get_durable_view(&self) -> BufferView {
        self.buffer.view(Sequence(self.log.durable_mark()))
    }

    /// Runs a short `read` on the durable rows. It is retried if a purge or install expires the
    /// view meanwhile.
    pub fn read<T>(&self, read: impl Fn(&BufferView) -> Result<T>) -> Result<T> {
        loop {
            match read(&self.get_durable_view()) {
                Err(Error::Engine(applyonce_engine::Error::ViewExpired)) => self.check_open()?,
                result => return result,
            }
        }
    }

    /// With deferred durability, waits for the sync, so that readers see every commit that has
    /// returned.
    pub fn sync_deferred(&self) {
        if self.settings.durability == Durability::Deferred {
            // If the sync fails, those commits are lost and must not be visible.
            let _ = self.log.ticket().wait();
        }
    }

    pub fn checkpoint(&self) -> Result<()> {
        // Waiting first keeps commits going while an earlier checkpoint runs.
        self.buffer.wait_for_checkpoint()?;
        self.with_commit_lock(Committer::freeze)?;
        Ok(self.buffer.wait_for_checkpoint()?)
    }

    /// Makes background work and waiting calls fail with [`Error::Closed`].
    pub fn begin_closing(&self) {
        *self.is_closing.lock() = true;
        self.closing.notify_all();
    }

    /// Writes a last checkpoint and releases the store's files. No maintenance job may be running.
    pub fn close(&self) -> Result<()> {
        let _guard = ReentrancyGuard::new(self)?;
        let mut slot = self.committer.lock();
        let Some(mut committer) = slot.take() else { return Ok(()) };
        let checkpointed = self.write_final_checkpoint(&mut committer);
        drop(committer);
        self.buffer.close();
        self.directory.unlock();
        checkpointed
    }

    fn write_final_checkpoint(&self, committer: &mut Committer) -> Result<()> {
        if self.directory.locked.is_read_only() {
            return Ok(());
        }
        self.directory.rewrite_manifest()?;
        committer.begin()?;
        committer.freeze()?;
        Ok(self.buffer.wait_for_checkpoint()?)
    }

    /// Why writes fail, if they do. It does no I/O.
    pub fn get_write_failure(&self, committer: &mut Committer) -> Option<Error> {
        if self.directory.needs_manifest_rewrite() {
            let directory = self.directory.locked.path.display();
            let message = format!("could not save store.json in {directory}; it will be retried");
            return Some(std::io::Error::other(message).into());
        }
        let log_failure = committer.get_log_failure();
        log_failure.or_else(|| self.buffer.get_checkpoint_failure().map(Error::from))
    }

    /// Runs any pending recovery, and probes a failed log by appending one small entry.
    pub fn retry_failed_log(&self) -> Result<()> {
        let (has_appended, ticket) = self.with_commit_lock(|committer| {
            if committer.get_log_failure().is_none() {
                return Ok(false);
            }
            let absent_row = Keyspace::Meta.build_key("probe", &[]);
            committer.commit_rows(|journal| journal.set(&absent_row, None))?;
            Ok(true)
        })?;
        // Otherwise the ticket is for the commits of other threads, who wait for it themselves.
        if has_appended {
            ticket.wait()?;
        }
        Ok(())
    }
}

impl ExpiryBound for StoreInner {
    fn has_reached(&self, expires_at: Version, _: &[u8]) -> Result<bool> {
        Ok(expires_at <= self.get_expiry_version())
    }
}
