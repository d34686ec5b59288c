//! Starting, replicating, purging and acknowledging cluster-wide forgets.

mod barrier;
mod tombstones;
mod waiters;

use std::collections::BTreeMap;
use std::time::Duration;

use applyonce::Version;

use self::waiters::Waiter;
use super::{Node, RequestId};
use crate::forget::{ForgetKey, ForgetRequest};
use crate::job::Task;
use crate::message::Message;
use crate::peer::Peer;
use crate::{ClusterForget, Error, MemberErasure, Result};

/// The delay after a purge of several requests, during which further ones accumulate.
const PURGE_BATCH_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Forgets {
    /// Whether a request may be able to advance.
    pub is_dirty: bool,
    /// Until when each request waits for all members to pass its barrier, before it is purged.
    drain_deadlines: BTreeMap<ForgetKey, Duration>,
    waiters: Vec<Waiter>,
    /// The requests that the running purge covers, each up to a version.
    purging: Option<Vec<(ForgetKey, Version)>>,
    /// The requests of a finished purge, which are not yet saved.
    purged: Vec<(ForgetKey, Version)>,
    /// Whether the files may contain payloads of a request that counts as purged, as after a
    /// restore.
    is_purge_required: bool,
    next_purge_at: Option<Duration>,
}

impl Forgets {
    pub fn get_deadline(&self) -> Option<Duration> {
        self.drain_deadlines.values().copied().chain(self.next_purge_at).min()
    }

    pub fn is_due(&self, now: Duration) -> bool {
        self.is_dirty || self.get_deadline().is_some_and(|deadline| deadline <= now)
    }

    pub fn has_waiters(&self) -> bool {
        !self.waiters.is_empty()
    }
}

impl Node {
    /// Forgets a key on every member. When this returns, the record is hidden on this member. The
    /// key is blocked for writes until the forget is acknowledged.
    ///
    /// [`Event::Forget`](crate::Event::Forget) follows when every member has purged, or after a
    /// timeout. In that case the forget is not acknowledged, and completes when the degraded
    /// members return or are removed. If they have meanwhile given a quorum to a higher write, it
    /// is [superseded](ClusterForget::superseded) instead. Repeating a forget is safe, and also
    /// erases what was written since.
    ///
    /// # Errors
    /// [`Error::NotReady`], [`Error::Removed`], or the store's error if the tombstone cannot be
    /// committed.
    pub fn forget(
        &mut self,
        now: Duration,
        table: &str,
        key: &[u8],
        requestor: &str,
        basis: &str,
    ) -> Result<RequestId> {
        self.now = self.now.max(now);
        self.membership.check_member(&self.node_name)?;
        if self.availability.is_joining {
            return Err(Error::NotReady);
        }
        // No local write may come between the tombstone and the barrier.
        let commit_lock = std::sync::Arc::clone(&self.writer.commit_lock);
        let _guard = commit_lock.lock();
        let counter_version = self.get_counter_version()?;
        let request_key = self.begin_request(table, key, requestor, basis)?;
        let id = self.allocate_request_id();
        self.forgets.waiters.push(Waiter::new(id, request_key, counter_version, self.now));
        Ok(id)
    }

    /// Lists the forgets of one table and key, or of all keys for `None`. Pending forgets come
    /// first.
    pub fn forgets(
        &self,
        record: Option<(&str, &[u8])>,
    ) -> impl Iterator<Item = Result<ClusterForget>> + Send + use<> {
        let pending: Vec<_> = match record {
            Some((table, key)) => self.requests.list_pending_for_key(table, key).collect(),
            None => self.requests.list_pending().collect(),
        };
        let reports = pending.iter().map(|request| Ok(request.create_report(&self.membership)));
        let complete = self.requests.list_complete_reports(record, self.membership.clone());
        Vec::from_iter(reports).into_iter().chain(complete)
    }

    pub(super) fn handle_forgets(
        &mut self,
        from: &str,
        after: u64,
        up_to: u64,
        requests: Vec<ForgetRequest>,
    ) -> Result<()> {
        if self.peers.get(from).is_none_or(|peer| !(after..up_to).contains(&peer.forgets_merged)) {
            return Ok(());
        }
        let has_completion = requests.iter().any(|request| request.is_complete);
        self.merge_requests(requests)?;
        if let Some(peer) = self.peers.get_mut(from) {
            peer.forgets_merged = up_to;
            // The peer's `poll_waiter` may be waiting for this node to unblock the key.
            peer.is_status_due |= has_completion;
        }
        Ok(())
    }

    pub(super) fn merge_requests(&mut self, requests: Vec<ForgetRequest>) -> Result<()> {
        let is_purged_here =
            |request: &ForgetRequest| request.is_complete || request.is_erased_on(&self.node_name);
        let mut changed = Vec::new();
        for theirs in requests {
            let known = self.requests.find_local_state(&theirs)?;
            let mut merged = known.clone().unwrap_or_else(|| theirs.clone());
            merged.merge(&theirs);
            self.forgets.is_purge_required |=
                is_purged_here(&merged) && !known.as_ref().is_some_and(is_purged_here);
            // Resend an evicted request to a peer that still has it as pending.
            let must_resend = !theirs.is_complete && self.requests.get(&theirs.get_key()).is_none();
            if known.as_ref() != Some(&merged) || must_resend {
                changed.push(merged);
            }
        }
        if changed.is_empty() { Ok(()) } else { self.pass_barriers(changed) }
    }

    pub(super) fn send_forgets(&mut self) {
        for name in self.list_reachable_peers() {
            while let Some(peer) = self
                .peers
                .get_mut(&name)
                .filter(|peer| peer.forgets_sent < self.requests.revision())
            {
                let after = peer.forgets_sent;
                let (requests, up_to) = self.requests.list_changes_after(after);
                peer.forgets_sent = up_to;
                peer.status_number_before_forgets = self.sent_statuses.get_last_number();
                let membership = self.membership.clone();
                self.send(&name, Message::Forgets { after, up_to, requests, membership });
            }
        }
    }

    pub(super) fn advance_forgets(&mut self) -> Result<()> {
        if !self.forgets.is_due(self.now) {
            return Ok(());
        }
        self.end_drains();
        self.forgets.next_purge_at.take_if(|next_purge_at| *next_purge_at <= self.now);
        let saved = self.save_progress();
        self.forgets.is_dirty = false;
        self.start_purge();
        self.resolve_forget_waiters();
        let get_merged_revision =
            |peer: &Peer| peer.get_echo(self.incarnation).map_or(0, |echo| echo.forgets_merged);
        self.requests.evict(self.peers.values().map(get_merged_revision).min().unwrap_or(u64::MAX));
        saved
    }

    fn start_purge(&mut self) {
        // A running install can still add payloads, so no purge may count before it ends.
        if self.installs.is_running()
            || self.forgets.purging.is_some()
            || !self.forgets.purged.is_empty()
            || self.forgets.next_purge_at.is_some()
        {
            return;
        }
        // Wait for the barrier, because a higher tombstone would need another purge.
        let is_due = |request: &&ForgetRequest| {
            !self.availability.is_joining
                && !request.is_erased_on(&self.node_name)
                && !self.forgets.drain_deadlines.contains_key(&request.get_key())
        };
        let due = self.requests.list_pending().filter(is_due);
        let due: Vec<_> = due.map(|request| (request.get_key(), request.tombstone.0)).collect();
        if std::mem::take(&mut self.forgets.is_purge_required) || !due.is_empty() {
            self.forgets.purging = Some(due);
            self.jobs.push(Task::Purge);
        }
    }

    pub(super) fn handle_purge_result(&mut self, has_succeeded: bool) {
        let covered = self.forgets.purging.take().unwrap_or_default();
        if has_succeeded {
            self.forgets.next_purge_at = (covered.len() > 1).then(|| self.now + PURGE_BATCH_DELAY);
            self.forgets.purged = covered;
        } else {
            self.forgets.is_purge_required = true;
            self.forgets.next_purge_at = Some(self.now + self.config.retry_interval);
        }
        self.forgets.is_dirty = true;
    }

    /// Records this member's purges, and completes the requests that now hold on every member.
    fn save_progress(&mut self) -> Result<()> {
        let purged: BTreeMap<_, _> = self.forgets.purged.iter().cloned().collect();
        let is_done =
            |request: &ForgetRequest| request.list_degraded(&self.membership).next().is_none();
        let mut changed = Vec::new();
        for request in self.requests.list_pending() {
            let purged_version = purged.get(&request.get_key());
            let removals = request.list_unconfirmed_removals(&self.node_name, &self.membership);
            let removals: Vec<_> = removals.cloned().collect();
            let must_decline = self.must_decline(request);
            if purged_version.is_none() && removals.is_empty() && !must_decline && !is_done(request)
            {
                continue;
            }
            let mut request = request.clone();
            if must_decline {
                request.extension.coverage.declined.insert(self.node_name.clone());
            }
            if let Some(&version) = purged_version {
                self.record_erasure(&mut request, version)?;
            }
            if !removals.is_empty() {
                let confirmed = request.extension.confirmed_removals.entry(self.node_name.clone());
                confirmed.or_default().extend(removals);
            }
            request.add_copies(self.copies.copies());
            if is_done(&request) {
                request.is_complete = true;
                request.extension.coverage.is_superseded = request.has_uncovered_write();
                request.extension.removed.extend(self.membership.list_removed().map(Into::into));
            }
            changed.push(request);
        }
        self.save_requests(changed)?;
        self.forgets.purged.clear();
        Ok(())
    }

    /// Adds to `request` this member's purge up to `version`, and what that has not erased.
    fn record_erasure(&self, request: &mut ForgetRequest, version: Version) -> Result<()> {
        let mut erasure =
            MemberErasure { version, purged_at: self.store.now(), earlier_copies: Vec::new() };
        if let Some(certificate) = self.store.view().certificate(&request.table, &request.key)? {
            let forgets = certificate.forgets.into_iter();
            let mut covering = forgets.filter(|forget| forget.version >= version);
            if let Some(purge) = covering.find_map(|forget| forget.purge) {
                erasure.purged_at = purge.finished_at;
            }
            erasure.earlier_copies = certificate.earlier_copies;
            if !certificate.lagging_cursors.is_empty() {
                let cursors = request.extension.lagging_cursors.entry(self.node_name.clone());
                cursors.or_default().extend(certificate.lagging_cursors);
            }
        }
        request.purged.insert(self.node_name.clone(), erasure);
        Ok(())
    }
}
