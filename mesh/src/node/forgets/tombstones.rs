//! Choosing a forget's tombstones, so that none erases a write that meets its quorum after the
//! forget's caller has its result.

use applyonce::{Identity, LogKey, Op, Time, Version, Write};

use crate::forget::ForgetRequest;
use crate::{Error, Node, Result};

/// A tombstone's version and identity, and the `prev` of its transaction.
type CommittedTombstone = ((Version, Identity), Option<LogKey>);

/// September 2001. A store without a version unit would take a lower version for a counter's.
const EARLIEST_TIME: Time = Time(1_000_000_000_000_000);

impl Node {
    /// Commits a tombstone above the key's writes on this member.
    pub(super) fn commit_first_tombstone(
        &self,
        table: &str,
        key: &[u8],
        requestor: &str,
        basis: &str,
    ) -> Result<CommittedTombstone> {
        let forget = Write::new(table, key, Op::Forget { requestor, basis });
        let Some(limit) = self.get_first_version_limit(table)? else {
            return self.commit_tombstone(forget);
        };
        let view = self.store.view();
        let highest = self.store.find_highest_unforgotten(&[(table, key)])?.pop().flatten();
        let to_exceed = highest.max(view.forgotten_at(table, key)?).max(view.horizon()?.promised);
        self.commit_tombstone(forget.at(limit.max(to_exceed.unwrap_or_default().next())))
    }

    /// The version of the next local write, if versions follow a counter and not the clock.
    pub(super) fn get_counter_version(&self) -> Result<Option<Version>> {
        let clock_version = self.store.clock_version();
        let next_version = self.store.estimate_next_version()?;
        Ok(clock_version.is_none_or(|clock| next_version < clock).then_some(next_version))
    }

    /// Returns a lower version than the store would assign, if a peer that does not receive the
    /// request could give a later write a version below that.
    fn get_first_version_limit(&self, table: &str) -> Result<Option<Version>> {
        let versions = self.store.versions();
        let reachable_count = 1 + self.list_reachable_peers().len();
        let fence_size = self.get_fence_size(table, self.membership.names().count());
        let is_minority = reachable_count < fence_size;
        if self.get_counter_version()?.is_some() {
            // A peer's counter may be anywhere. The tombstone rises to this one's once it is fenced.
            return Ok((fence_size > 1).then(Version::default));
        }
        if is_minority && self.peers.values().any(|peer| peer.clock.is_none()) {
            return Ok(versions.version_at(EARLIEST_TIME));
        }
        let own_time = self.store.now();
        let samples = self.peers.values().filter_map(|peer| peer.clock);
        let offsets_ms = samples.map(|sample| sample.get_offset_ms(self.now, own_time));
        let Some(offset_ms) = offsets_ms.min() else { return Ok(None) };
        let slowest_time = Time(own_time.0.saturating_add_signed(offset_ms.saturating_mul(1000)));
        let Some(limit) = versions.version_at(slowest_time) else { return Ok(None) };
        // The caller gets no unacknowledged result before the barrier's timeout.
        let tolerance = self.config.barrier_timeout / 2;
        let is_ahead =
            self.store.estimate_next_version()? > self.store.project_version(limit, tolerance);
        Ok(is_ahead.then_some(limit))
    }

    /// Raises the tombstone above the reported writes, if this member may.
    pub(super) fn cover_reported_writes(&self, request: &mut ForgetRequest) -> Result<()> {
        // Only the waiting requester does this, so it precedes its purge and the completion.
        let request_key = request.get_key();
        let waiter = self.forgets.waiters.iter().find(|waiter| waiter.request_key == request_key);
        if let Some(version) = waiter.and_then(|waiter| waiter.counter_version)
            && version > request.tombstone.0
            && !request.is_complete
            && !request.purged.contains_key(&self.node_name)
            && self.is_fenced(request)
        {
            self.raise_tombstone(request, version)?;
        }
        if request.has_uncovered_write() && self.may_raise_tombstone(request) {
            self.raise_tombstone(request, request.extension.coverage.required_version)?;
        }
        Ok(())
    }

    /// Whether every member has reported, and the tombstone has still not been raised.
    pub(super) fn must_decline(&self, request: &ForgetRequest) -> bool {
        request.has_uncovered_write()
            && !request.extension.coverage.declined.contains(&self.node_name)
            && self.membership.names().all(|name| request.passed.contains(name))
    }

    fn may_raise_tombstone(&self, request: &ForgetRequest) -> bool {
        let coverage = &request.extension.coverage;
        if request.is_complete || coverage.declined.contains(&self.node_name) {
            return false;
        }
        // Every write that is reported while the caller waits precedes the caller's result.
        let request_key = request.get_key();
        self.forgets.waiters.iter().any(|waiter| waiter.request_key == request_key)
            || self.is_fenced(request)
    }

    /// Whether no write above the tombstone has met its quorum, or can meet it.
    fn is_fenced(&self, request: &ForgetRequest) -> bool {
        let coverage = &request.extension.coverage;
        // A removed member may have been part of a quorum, and is no fence for later ones.
        let names = self.membership.names();
        let added_count = names.clone().filter(|name| !request.awaited.contains(*name)).count();
        let fence_count = names.filter(|name| coverage.is_fence(name, request.tombstone.0)).count();
        fence_count >= self.get_fence_size(&request.table, request.awaited.len() + added_count)
    }

    /// The number of members that intersects every quorum of a write to `table`.
    fn get_fence_size(&self, table: &str, member_count: usize) -> usize {
        let configured = self.config.table_quorums.get(table).copied().or(self.config.write_quorum);
        let quorum = configured.unwrap_or(member_count / 2 + 1);
        member_count.saturating_sub(quorum) + 1
    }

    /// Commits a further tombstone at `version`.
    pub(super) fn raise_tombstone(
        &self,
        request: &mut ForgetRequest,
        version: Version,
    ) -> Result<()> {
        debug_assert!(!request.is_complete, "a complete request's tombstone is final");
        let ForgetRequest { table, key, requestor, basis, .. } = &*request;
        let forget = Write::new(table, key, Op::Forget { requestor, basis });
        let (tombstone, prev) = self.commit_tombstone(forget.at(version))?;
        request.raise_tombstone(tombstone, prev);
        Ok(())
    }

    fn commit_tombstone(&self, forget: Write) -> Result<CommittedTombstone> {
        let committed = self
            .store
            .write_unsynced(|draft| draft.write(forget).map(|()| draft.header().prev))
            .wait()?;
        let identity = committed.identity.ok_or(Error::Refused("the store logged no tombstone"))?;
        Ok(((forget.version.unwrap_or(committed.version), identity), committed.value))
    }
}
