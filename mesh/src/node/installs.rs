//! Installing a peer's snapshot.
//!
//! A snapshot does not distinguish writes from before a forget from those that re-create the key.
//! An install therefore begins only when this node has merged the source's forgets, and the source
//! has passed the barrier of every pending one. A later forget cannot complete before the install
//! ends, and raises its tombstone above the installed records.

use std::collections::BTreeSet;
use std::time::Duration;

use applyonce::{Identity, InstallMode};

use super::{Event, Node, RequestId, log_failure};
use crate::job::Task;
use crate::peer::Peer;
use crate::{Error, Result};

/// How long a resync waits for its source, as a multiple of `peer_timeout`.
const SOURCE_TIMEOUT_IN_PEER_TIMEOUTS: u32 = 10;

#[derive(Default)]
pub struct Installs {
    current: Option<Install>,
    /// Snapshot offers are ignored before this time.
    retry_at: Duration,
    pub discarded_count: u64,
}

struct Install {
    from: String,
    mode: InstallMode,
    request: Option<RequestId>,
    /// When it was requested; `None` once its job has started.
    requested_at: Option<Duration>,
}

impl Installs {
    pub fn get_source(&self) -> Option<&str> {
        self.current.as_ref().map(|install| install.from.as_str())
    }

    pub fn record_discarded(&mut self, discarded: &BTreeSet<Identity>) {
        for identity in discarded {
            tracing::error!(
                %identity,
                "discarded a transaction's writes at or below the horizon; its member was rolled \
                 back, or only a backup held it"
            );
            self.discarded_count += 1;
            metrics::counter!("applyonce_mesh_discarded_total").increment(1);
        }
    }

    pub fn is_replacing(&self) -> bool {
        self.current.as_ref().is_some_and(|install| install.mode == InstallMode::Replace)
    }

    pub fn is_running(&self) -> bool {
        self.current.as_ref().is_some_and(|install| install.requested_at.is_none())
    }
}

impl Node {
    /// Installs a snapshot of `from`; [`Event::Resynced`] follows. `Merge` adds what this member
    /// lacks. `Replace` repairs a diverged store, and discards the writes that only it has; the
    /// event has [`Error::Refused`] if `from` has not caught up, or [`Error::OnlyCopy`] if this
    /// member may hold the only copy of a body.
    ///
    /// The members first exchange their forgets. If that takes ten times
    /// [`peer_timeout`](crate::Config::peer_timeout), the event has [`Error::SourceTimeout`].
    ///
    /// # Errors
    /// [`Error::NotAMember`] or [`Error::Removed`] for either member, or [`Error::Refused`] if
    /// `from` is this member or an install is in progress.
    pub fn resync(&mut self, from: &str, mode: InstallMode) -> Result<RequestId> {
        self.membership.check_member(&self.node_name)?;
        self.membership.check_member(from)?;
        if from == self.node_name {
            return Err(Error::Refused("a member cannot be re-seeded from itself"));
        }
        if self.installs.current.is_some() {
            return Err(Error::Refused("a snapshot is already being installed"));
        }
        let id = self.allocate_request_id();
        self.installs.retry_at = self.now;
        self.request_install(from, mode, Some(id));
        Ok(id)
    }

    /// Does nothing during an install, or before `retry_at`.
    pub(super) fn request_install(
        &mut self,
        from: &str,
        mode: InstallMode,
        request: Option<RequestId>,
    ) {
        if self.installs.current.is_none() && self.now >= self.installs.retry_at {
            let requested_at = Some(self.now);
            self.installs.current =
                Some(Install { from: from.into(), mode, request, requested_at });
        }
    }

    pub(super) fn advance_resync(&mut self) {
        let Some(Install { from, mode, request, requested_at: Some(since) }) =
            &self.installs.current
        else {
            return;
        };
        // A status from before the request may predate a partition.
        let has_synced_forgets =
            |peer: &Peer| peer.responded_at > Some(*since) && peer.has_merged_latest_forgets();
        let source = self.peers.get(from).filter(|peer| has_synced_forgets(peer));
        if *mode == InstallMode::Replace && source.is_some_and(|peer| !peer.is_joined()) {
            self.end_install(Err(Error::Refused(
                "the source has not caught up with the mesh, so it cannot replace another store",
            )));
        } else if self.may_accept_data()
            && !self.store_access.is_applying
            && source.is_some()
            && self.has_passed_barriers(from)
        {
            self.begin_install(from.clone(), *mode, *request);
        } else if self.now - *since >= self.config.peer_timeout * SOURCE_TIMEOUT_IN_PEER_TIMEOUTS {
            self.end_install(Err(Error::SourceTimeout(from.clone())));
        }
    }

    pub(super) fn handle_snapshot_offer(&mut self, from: &str, required_forgets_revision: u64) {
        if self
            .peers
            .get(from)
            .is_some_and(|peer| peer.has_merged_forgets(required_forgets_revision))
            && self.has_passed_barriers(from)
            && self.may_accept_data()
            && self.installs.current.is_none()
            && self.now >= self.installs.retry_at
        {
            self.begin_install(from.into(), InstallMode::Merge, None);
        }
    }

    fn has_passed_barriers(&self, member: &str) -> bool {
        self.requests.list_pending().all(|request| request.passed.contains(member))
    }

    fn begin_install(&mut self, from: String, mode: InstallMode, request: Option<RequestId>) {
        debug_assert!(!self.installs.is_running());
        tracing::info!(from, ?mode, "installing a peer's snapshot");
        let check = (mode == InstallMode::Replace)
            .then(|| Box::new(self.prepare_last_copy_check(&self.node_name)));
        let is_resync = request.is_some();
        self.jobs.push(Task::Install { from: from.clone(), mode, is_resync, check });
        self.installs.current = Some(Install { from, mode, request, requested_at: None });
    }

    pub(super) fn handle_install_result(
        &mut self,
        from: &str,
        mode: InstallMode,
        result: Result<()>,
    ) {
        // Offers that were sent during the install may still be in transit.
        let delay =
            if result.is_ok() { self.config.peer_timeout } else { self.config.retry_interval };
        self.installs.retry_at = self.now + delay;
        let incarnation = self.incarnation;
        log_failure("reading receipts", self.refresh_receipts());
        // The store may now hold less than its peers believe, as after a restore.
        if mode == InstallMode::Replace && self.incarnation == incarnation {
            self.start_new_incarnation();
        }
        if result.is_ok() {
            log_failure("covering installed writes", self.raise_tombstones_above_installed(from));
        }
        self.end_install(result);
        self.forgets.is_dirty = true;
        self.bodies.transfers.schedule_pass();
        self.schedule_statuses();
    }

    fn end_install(&mut self, result: Result<()>) {
        let request = self.installs.current.take().and_then(|install| install.request);
        self.events.extend(request.map(|id| Event::Resynced(id, result)));
    }
}
