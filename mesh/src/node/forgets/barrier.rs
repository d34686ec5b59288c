//! The drain barrier, which finds every write that any member made before it received a forget,
//! regardless of clocks.

use applyonce::integration::Marker;
use applyonce::{Transaction, Version};

use crate::forget::{ForgetKey, ForgetRequest, ForgetRequestExtension};
use crate::{Node, Result};

impl Node {
    /// Commits the first tombstone, and passes the barrier.
    pub(super) fn begin_request(
        &mut self,
        table: &str,
        key: &[u8],
        requestor: &str,
        basis: &str,
    ) -> Result<ForgetKey> {
        let (tombstone, tombstone_prev) =
            self.commit_first_tombstone(table, key, requestor, basis)?;
        let request = ForgetRequest {
            id: tombstone.1.clone(),
            table: table.into(),
            key: key.into(),
            requestor: requestor.into(),
            basis: basis.into(),
            requested_at: self.store.now(),
            tombstone,
            passed: Default::default(),
            awaited: self.membership.names().map(Into::into).collect(),
            purged: Default::default(),
            is_complete: false,
            extension: ForgetRequestExtension {
                is_keyed_by_time: true,
                tombstone_prev,
                ..Default::default()
            },
        };
        let request_key = request.get_key();
        self.pass_barriers(vec![request])?;
        Ok(request_key)
    }

    /// Blocks the keys of `requests`, applies their tombstones, adds this member to `passed` and
    /// saves them.
    pub(super) fn pass_barriers(&mut self, mut requests: Vec<ForgetRequest>) -> Result<()> {
        self.block_writes(&requests);
        let applied = self.apply_tombstones(&mut requests).and_then(|()| {
            requests.iter_mut().try_for_each(|request| self.cover_reported_writes(request))
        });
        match applied {
            Ok(()) => self.save_requests(requests),
            Err(error) => {
                self.update_blocked_keys(requests.iter().map(ForgetRequest::get_record_key));
                Err(error)
            }
        }
    }

    /// Blocks local writes to the keys of the pending ones among `requests`.
    fn block_writes(&self, requests: &[ForgetRequest]) {
        let pending = requests.iter().filter(|request| !request.is_complete);
        self.writer.gate.write().blocked_keys.extend(pending.map(ForgetRequest::get_record_key));
    }

    /// Durably saves `requests`, which `send_forgets` then replicates.
    pub(super) fn save_requests(&mut self, requests: Vec<ForgetRequest>) -> Result<()> {
        let mut has_new_tombstone = false;
        for request in &requests {
            let known = self.requests.find_local_state(request).ok().flatten();
            let is_superseded = |request: &ForgetRequest| request.extension.coverage.is_superseded;
            if is_superseded(request) && !known.as_ref().is_some_and(is_superseded) {
                tracing::warn!(id = %request.id, "a forget is superseded by a write; repeat it");
                metrics::counter!("applyonce_mesh_forgets_superseded_total").increment(1);
            }
            if known.is_none_or(|known| known.tombstone != request.tombstone) {
                self.invalidate_claims(request);
                has_new_tombstone = true;
            }
        }
        let records: Vec<_> = requests.iter().map(ForgetRequest::get_record_key).collect();
        self.forgets.is_dirty |= !requests.is_empty();
        let saved = self.requests.save(requests);
        self.update_blocked_keys(records);
        saved?;
        // Increment the generation, so that a copy of the store without the tombstone is detected.
        if has_new_tombstone { self.save_state() } else { Ok(()) }
    }

    /// Blocks each of `records` if it has a pending request, and unblocks it otherwise.
    fn update_blocked_keys(&mut self, records: impl IntoIterator<Item = (String, Vec<u8>)>) {
        let blocked_keys = &mut self.writer.gate.write().blocked_keys;
        for record in records {
            if self.requests.list_pending_for_key(&record.0, &record.1).next().is_some() {
                blocked_keys.insert(record);
            } else {
                blocked_keys.remove(&record);
            }
        }
    }

    fn apply_tombstones(&mut self, requests: &mut [ForgetRequest]) -> Result<()> {
        let node_name = self.node_name.clone();
        let is_new =
            |request: &ForgetRequest| !request.is_complete && !request.passed.contains(&node_name);
        let tombstones: Vec<_> =
            requests.iter().map(ForgetRequest::create_tombstone_transaction).collect();
        for outcome in self.store.submit_admitted_batch(&tombstones).wait() {
            if !matches!(outcome, Err(applyonce::Error::IdentityConflict { .. })) {
                outcome?;
            }
        }
        // A tombstone has had no effect if the receipts of another branch of its origin overlap it.
        let create_marker = |request: &ForgetRequest| {
            let (table, key) = request.get_record_key();
            Marker { table, key, version: request.tombstone.0 }
        };
        self.raise_markers(&requests.iter().map(create_marker).collect::<Vec<_>>())?;

        let mut new: Vec<_> = requests.iter_mut().filter(|request| is_new(request)).collect();
        let records: Vec<_> =
            new.iter().map(|request| (request.table.as_str(), request.key.as_slice())).collect();
        if records.is_empty() {
            return Ok(());
        }
        let highest = self.store.find_highest_unforgotten(&records)?;
        for (request, highest) in new.iter_mut().zip(highest) {
            if !request.is_drained() {
                // A write that a higher local marker hides may still be in transit to a member
                // without that marker.
                let marker = self.store.view().forgotten_at(&request.table, &request.key)?;
                if let Some(marker) = marker.filter(|marker| *marker > request.tombstone.0) {
                    self.raise_tombstone(request, marker)?;
                }
                let required_version = highest.map(Version::next).unwrap_or_default();
                request.extension.coverage.require_version(required_version);
                // A joining member may have lost a write that met its quorum.
                if !self.availability.is_joining {
                    request.extension.coverage.record_member(&node_name, required_version);
                }
                request.awaited.extend(self.membership.names().map(Into::into));
            }
            request.passed.insert(node_name.clone());
            let deadline = self.now + self.config.barrier_timeout;
            self.forgets.drain_deadlines.entry(request.get_key()).or_insert(deadline);
        }
        Ok(())
    }

    /// At startup, blocks the keys of the pending requests and resumes their purges.
    pub(in crate::node) fn resume_forgets(&mut self) -> Result<()> {
        let deadline = self.now + self.config.barrier_timeout;
        self.forgets.drain_deadlines =
            self.requests.list_pending().map(|request| (request.get_key(), deadline)).collect();
        self.writer.gate.write().blocked_keys =
            self.requests.list_pending().map(ForgetRequest::get_record_key).collect();
        self.forgets.is_purge_required = self.store.view().pending_forgets()?.next().is_some();
        Ok(())
    }

    /// Allows the purge of each request whose barrier all members have passed, or that has timed
    /// out.
    pub(super) fn end_drains(&mut self) {
        self.forgets.drain_deadlines.retain(|key, deadline| {
            let Some(request) = self.requests.get(key) else { return false };
            let have_all_passed = self.membership.names().all(|name| request.passed.contains(name));
            self.now < *deadline && !request.is_complete && !have_all_passed
        });
    }

    /// Reports the writes in `encoded` that precede a forget, and if possible raises the tombstones
    /// so that the store rejects them. `from` would do so when it passes, but may fail before that.
    pub(in crate::node) fn raise_tombstones_above_transaction(
        &mut self,
        from: &str,
        encoded: &[u8],
    ) -> Result<()> {
        if self.requests.pending_key_count() == 0 {
            return Ok(());
        }
        // The store reports the decoding error when the batch is applied.
        let Ok(transaction) = Transaction::decode(encoded.into()) else { return Ok(()) };
        let header = transaction.header();
        for write in transaction.writes().filter(|write| !write.op.forgets()) {
            self.raise_tombstones_above(write.table, write.key, from, header.version_of(&write))?;
        }
        Ok(())
    }

    /// Raises the tombstones above the records that a snapshot of `from` has installed.
    pub(in crate::node) fn raise_tombstones_above_installed(&mut self, from: &str) -> Result<()> {
        for (table, key) in
            self.requests.list_pending().map(ForgetRequest::get_record_key).collect::<Vec<_>>()
        {
            if let Some(stamp) =
                self.store.get(&table, &key)?.stamp().filter(|stamp| !stamp.is_forget)
            {
                self.raise_tombstones_above(&table, &key, from, stamp.version)?;
            }
        }
        Ok(())
    }

    /// Reports a write at `version` to the key's requests whose barriers `sender` has not passed. A
    /// member reports passing before it accepts or sends any later write, so every write from one
    /// that has not passed precedes its barrier, whatever the write's origin.
    fn raise_tombstones_above(
        &mut self,
        table: &str,
        key: &[u8],
        sender: &str,
        version: Version,
    ) -> Result<()> {
        // No barrier waits for a removed member, whose snapshot may still have been arriving.
        let is_removed = self.membership.check_member(sender).is_err();
        let is_too_low = |request: &&ForgetRequest| {
            version > request.tombstone.0
                && version >= request.extension.coverage.required_version
                && (is_removed || !request.is_drained())
                && !request.passed.contains(sender)
        };
        let mut requests: Vec<_> =
            self.requests.list_pending_for_key(table, key).filter(is_too_low).cloned().collect();
        if requests.is_empty() {
            return Ok(());
        }
        for request in &mut requests {
            request.extension.coverage.require_version(version.next());
            self.cover_reported_writes(request)?;
        }
        self.save_requests(requests)
    }
}
