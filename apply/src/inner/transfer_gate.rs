//! Scheduling transfers (backups, snapshots and installs) against rewrites of the engine (purges
//! and compactions), which would expire an export's view and cannot overlap an install.
//!
//! It is a reader-writer lock with a timeout. A requested rewrite waits for each transfer for one
//! `timeout`, counted from the request or from the transfer's start if that is later, and then
//! cancels it. New transfers start during the first `timeout` after the request, and later ones
//! queue behind the rewrite. So no transfer shorter than `timeout` is cancelled, and no rewrite
//! waits longer than twice that.

use std::collections::BTreeMap;
use std::io;
use std::io::Write;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// Waiters check for a timeout, and for the store closing, at this interval.
pub const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct TransferGate {
    state: Mutex<State>,
    changed: Condvar,
    timeout: Duration,
}

#[derive(Default)]
struct State {
    /// When each transfer started, or `None` while it is queued. A cancelled one has no entry.
    transfers: BTreeMap<u64, Option<Instant>>,
    next_transfer_id: u64,
    /// When a transfer last started to write a block.
    last_output_at: Option<Instant>,
    /// When the pending rewrite was first requested.
    requested_at: Option<Instant>,
    /// How many threads are blocked until they can run it.
    waiter_count: usize,
    is_rewriting: bool,
}

impl State {
    fn iter_start_times(&self) -> impl Iterator<Item = Instant> {
        self.transfers.values().flatten().copied()
    }

    /// Queued transfers start before the next rewrite can, so repeated purges do not starve them.
    fn clear_request(&mut self) {
        self.requested_at = None;
        for started_at in self.transfers.values_mut() {
            started_at.get_or_insert_with(Instant::now);
        }
    }

    /// Whether a rewrite is requested and has a running transfer to wait for.
    fn is_rewrite_blocked(&self, timeout: Duration) -> bool {
        let Some(requested_at) = self.requested_at else { return false };
        self.iter_start_times().any(|started_at| started_at.max(requested_at).elapsed() < timeout)
    }
}

/// A queued, running or cancelled transfer.
pub struct TransferGuard<'a> {
    gate: &'a TransferGate,
    id: u64,
}

/// A thread that is blocked until it can run a rewrite.
pub struct WaiterGuard<'a>(&'a TransferGate);

/// A running rewrite. Dropping it starts the queued transfers.
pub struct RewriteGuard<'a>(&'a TransferGate);

impl TransferGate {
    pub fn new(timeout: Duration) -> Self {
        Self { state: Mutex::default(), changed: Condvar::new(), timeout }
    }

    /// Registers a transfer. If it [is queued](TransferGuard::is_queued), it starts when the next
    /// rewrite ends, and the caller must run that rewrite unless it [has a
    /// waiter](Self::has_waiter).
    pub fn add_transfer(&self) -> TransferGuard<'_> {
        let mut state = self.state.lock();
        let is_overdue = |requested_at: Instant| requested_at.elapsed() >= self.timeout;
        let can_join =
            state.is_rewrite_blocked(self.timeout) && !state.requested_at.is_some_and(is_overdue);
        let can_start = !state.is_rewriting && (state.requested_at.is_none() || can_join);
        let id = state.next_transfer_id;
        state.next_transfer_id += 1;
        state.transfers.insert(id, can_start.then(Instant::now));
        TransferGuard { gate: self, id }
    }

    pub fn add_waiter(&self) -> WaiterGuard<'_> {
        self.state.lock().waiter_count += 1;
        WaiterGuard(self)
    }

    pub fn has_waiter(&self) -> bool {
        self.state.lock().waiter_count > 0
    }

    /// Starts the timeout of a rewrite, unless one is requested already.
    pub fn request_rewrite(&self) {
        self.state.lock().requested_at.get_or_insert_with(Instant::now);
    }

    /// Requests a rewrite, and starts it unless it has to wait. The caller holds the maintenance
    /// jobs' lock.
    pub fn try_start_rewrite(&self) -> Option<RewriteGuard<'_>> {
        let mut state = self.state.lock();
        state.requested_at.get_or_insert_with(Instant::now);
        if state.is_rewriting || state.is_rewrite_blocked(self.timeout) {
            return None;
        }
        state.transfers.retain(|_, started_at| started_at.is_none());
        state.is_rewriting = true;
        Some(RewriteGuard(self))
    }

    pub fn is_rewrite_blocked(&self) -> bool {
        self.state.lock().is_rewrite_blocked(self.timeout)
    }

    /// Whether a transfer is running, and one has produced output within `interval`.
    pub fn is_exporting(&self, interval: Duration) -> bool {
        let state = self.state.lock();
        let is_recent = |output_at: Instant| output_at.elapsed() < interval;
        !state.transfers.is_empty() && state.last_output_at.is_some_and(is_recent)
    }

    /// Blocks until a transfer or rewrite ends, or for the poll interval.
    pub fn wait_for_change(&self) {
        self.changed.wait_for(&mut self.state.lock(), POLL_INTERVAL);
    }
}

impl TransferGuard<'_> {
    /// Wraps the output of an export, so that its writes count for [`TransferGate::is_exporting`].
    pub fn track<W: Write>(&self, output: W) -> TrackedOutput<'_, W> {
        TrackedOutput { gate: self.gate, output }
    }

    pub fn is_queued(&self) -> bool {
        self.gate.state.lock().transfers.get(&self.id) == Some(&None)
    }

    /// Whether a rewrite has started in spite of this transfer.
    pub fn is_cancelled(&self) -> bool {
        !self.gate.state.lock().transfers.contains_key(&self.id)
    }

    /// Whether a rewrite has started in spite of this transfer, or is entitled to.
    pub fn has_timed_out(&self) -> bool {
        let state = self.gate.state.lock();
        let is_rewrite_ready =
            state.requested_at.is_some() && !state.is_rewrite_blocked(self.gate.timeout);
        is_rewrite_ready || !state.transfers.contains_key(&self.id)
    }
}

impl Drop for TransferGuard<'_> {
    fn drop(&mut self) {
        self.gate.state.lock().transfers.remove(&self.id);
        self.gate.changed.notify_all();
    }
}

impl Drop for RewriteGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.is_rewriting = false;
        state.clear_request();
        self.0.changed.notify_all();
    }
}

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.waiter_count -= 1;
        if state.waiter_count == 0 && !state.is_rewriting {
            state.clear_request();
            self.0.changed.notify_all();
        }
    }
}

pub struct TrackedOutput<'a, W> {
    gate: &'a TransferGate,
    output: W,
}

impl<W: Write> Write for TrackedOutput<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.gate.state.lock().last_output_at = Some(Instant::now());
        self.output.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}
