//! Deciding when a call to [`Node::forget`] gets its event: on completion, or after a timeout.

use std::time::Duration;

use applyonce::Version;

use crate::forget::{ForgetKey, ForgetRequest};
use crate::peer::Peer;
use crate::{ClusterForget, Event, Node, RequestId};

pub(super) struct Waiter {
    id: RequestId,
    pub request_key: ForgetKey,
    /// The store's counter at the request, if versions follow one.
    pub counter_version: Option<Version>,
    started_at: Duration,
    /// The revision, time and certificate with which the request completed.
    completion: Option<(u64, Duration, ClusterForget)>,
}

impl Waiter {
    pub fn new(
        id: RequestId,
        request_key: ForgetKey,
        counter_version: Option<Version>,
        started_at: Duration,
    ) -> Self {
        Self { id, request_key, counter_version, started_at, completion: None }
    }
}

impl Node {
    pub(in crate::node) fn resolve_forget_waiters(&mut self) {
        let mut waiters = std::mem::take(&mut self.forgets.waiters);
        waiters.retain_mut(|waiter| {
            let Some(report) = self.poll_waiter(waiter) else { return true };
            self.events.push_back(Event::Forget(waiter.id, Box::new(report)));
            false
        });
        self.forgets.waiters = waiters;
    }

    fn poll_waiter(&self, waiter: &mut Waiter) -> Option<ClusterForget> {
        if waiter.completion.is_none() {
            let request = self.requests.get(&waiter.request_key)?;
            if !request.is_complete {
                let has_timed_out =
                    !self.should_keep_waiting(request, self.now - waiter.started_at);
                return has_timed_out.then(|| request.create_report(&self.membership));
            }
            let report = request.create_report(&self.membership);
            waiter.completion = Some((self.requests.revision(), self.now, report));
        }
        // Wait until the peers have unblocked the key, because the client may rewrite it at any
        // member.
        let (revision, completed_at, report) = waiter.completion.as_ref()?;
        let has_merged = |peer: &Peer| {
            peer.get_echo(self.incarnation).is_some_and(|echo| echo.forgets_merged >= *revision)
        };
        let is_known = self.peers.values().all(|peer| !peer.is_reachable || has_merged(peer));
        (is_known || self.now - *completed_at >= self.config.barrier_timeout)
            .then(|| report.clone())
    }

    fn should_keep_waiting(&self, request: &ForgetRequest, elapsed: Duration) -> bool {
        if elapsed < self.config.barrier_timeout {
            return true;
        }
        // Purges wait for a re-seed, which can take hours.
        let is_catching_up = |peer: &Peer| {
            let status = peer.get_status_if_reachable();
            status.is_some_and(|status| status.is_installing || !status.is_joined)
        };
        if self.installs.is_running() || self.peers.values().any(is_catching_up) {
            return false;
        }
        // A reachable member is purging, or will pass the barrier after its long commit.
        let is_progressing = |member: &str| {
            let peer = self.peers.get(member);
            let status = peer.and_then(|peer| peer.status.as_ref());
            let is_committing = status.is_some_and(|status| status.is_committing);
            peer.is_none_or(|peer| peer.is_reachable)
                && (is_committing || request.passed.contains(member))
                && !request.is_erased_on(member)
        };
        elapsed < self.config.purge_timeout && self.membership.names().any(is_progressing)
    }
}
