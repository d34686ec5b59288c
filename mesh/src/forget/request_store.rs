//! Storage of a node's forget requests. All are in the store; those that are pending, or that a
//! peer has not yet merged, are also in memory. Each change increments a revision, so that a peer
//! is sent only later changes.

use std::collections::{BTreeMap, BTreeSet};

use applyonce::Store;
use applyonce::integration::codec;

use super::{ForgetKey, ForgetRequest, ForgetRequestExtension, MAX_PAGE_BYTES};
use crate::hash::hash_value;
use crate::membership::Membership;
use crate::{ClusterForget, Error, Result};

/// Pending and complete requests are stored separately, so that startup reads only the pending
/// ones.
const PENDING_STATE_NAME: &str = "mesh pending forgets";
const COMPLETE_STATE_NAME: &str = "mesh forgets";

pub struct ForgetRequestStore {
    store: Store,
    requests: BTreeMap<ForgetKey, (ForgetRequest, u64)>,
    by_revision: BTreeMap<u64, ForgetKey>,
    /// The unfinished requests of each table and key.
    pending: BTreeMap<(String, Vec<u8>), BTreeSet<ForgetKey>>,
    revision: u64,
}

impl ForgetRequestStore {
    pub fn load(store: &Store) -> Result<Self> {
        let mut loaded = Self {
            store: store.clone(),
            requests: BTreeMap::new(),
            by_revision: BTreeMap::new(),
            pending: BTreeMap::new(),
            revision: 0,
        };
        for row in store.view().node_state(PENDING_STATE_NAME) {
            let request = decode(&row?.1)?;
            // After a crash between the two writes of `save`, a request is in both maps.
            loaded.cache_request(loaded.read(COMPLETE_STATE_NAME, &request)?.unwrap_or(request));
        }
        Ok(loaded)
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// Returns this node's state of the same forget as `request`.
    pub fn find_local_state(&self, request: &ForgetRequest) -> Result<Option<ForgetRequest>> {
        match self.get(&request.get_key()) {
            Some(cached) => Ok(Some(cached.clone())),
            None => self.read(COMPLETE_STATE_NAME, request),
        }
    }

    pub fn get(&self, id: &ForgetKey) -> Option<&ForgetRequest> {
        self.requests.get(id).map(|(request, _)| request)
    }

    pub fn list_pending(&self) -> impl Iterator<Item = &ForgetRequest> {
        self.pending.values().flatten().filter_map(|id| self.get(id))
    }

    pub fn list_pending_for_key(
        &self,
        table: &str,
        key: &[u8],
    ) -> impl Iterator<Item = &ForgetRequest> + use<'_> {
        self.pending
            .get(&(table.into(), key.into()))
            .into_iter()
            .flatten()
            .filter_map(|id| self.get(id))
    }

    /// How many keys have an unfinished request.
    pub fn pending_key_count(&self) -> usize {
        self.pending.len()
    }

    /// The complete requests for one key, or for all.
    pub fn list_complete(
        &self,
        record: Option<(&str, &[u8])>,
    ) -> impl Iterator<Item = Result<ForgetRequest>> + use<> {
        list_complete(&self.store, record)
    }

    /// Lists the reports of [`list_complete`](Self::list_complete). A superseded request is
    /// reported as the later forget that has erased all that it left, if there is one.
    pub fn list_complete_reports(
        &self,
        record: Option<(&str, &[u8])>,
        membership: Membership,
    ) -> impl Iterator<Item = Result<ClusterForget>> + use<> {
        let store = self.store.clone();
        self.list_complete(record).map(move |request| {
            let request = request?;
            let report = request.create_report(&membership);
            if !report.superseded {
                return Ok(report);
            }
            for other in list_complete(&store, Some((&request.table, &request.key))) {
                let other = other?.create_report(&membership);
                let required_version = request.extension.coverage.required_version;
                if other.acknowledged && other.version >= required_version {
                    let ClusterForget { id, requestor, basis, requested_at, .. } = report;
                    return Ok(ClusterForget { id, requestor, basis, requested_at, ..other });
                }
            }
            Ok(report)
        })
    }

    /// Hashes the row keys of the complete requests.
    pub fn hash_complete(&self) -> Result<u128> {
        let mut sum = 0u128;
        for row in self.store.view().node_state(COMPLETE_STATE_NAME) {
            sum = sum.wrapping_add(hash_value(&row?.0));
        }
        Ok(sum)
    }

    /// Durably stores `requests`, each under a new revision.
    pub fn save(&mut self, requests: Vec<ForgetRequest>) -> Result<()> {
        let mut complete_rows = Vec::new();
        let mut pending_rows = Vec::new();
        for request in &requests {
            let key = encode_row_key(request);
            let row = codec::encode(request);
            if request.is_complete {
                complete_rows.push((key.clone(), Some(row)));
                pending_rows.push((key, None));
            } else {
                pending_rows.push((key, Some(row)));
            }
        }
        for (name, rows) in
            [(COMPLETE_STATE_NAME, complete_rows), (PENDING_STATE_NAME, pending_rows)]
        {
            if !rows.is_empty() {
                self.store.set_node_state(name, &rows)?;
            }
        }
        requests.into_iter().for_each(|request| self.cache_request(request));
        Ok(())
    }

    fn cache_request(&mut self, request: ForgetRequest) {
        let id = request.get_key();
        let record = request.get_record_key();
        let pending = self.pending.entry(record.clone()).or_default();
        if request.is_complete {
            pending.remove(&id)
        } else {
            pending.insert(id.clone())
        };
        if pending.is_empty() {
            self.pending.remove(&record);
        }
        self.revision += 1;
        self.by_revision.insert(self.revision, id.clone());
        if let Some((_, outdated)) = self.requests.insert(id, (request, self.revision)) {
            self.by_revision.remove(&outdated);
        }
    }

    /// Returns one page of the requests that changed after `revision`, and the revision that the
    /// page reaches.
    pub fn list_changes_after(&self, revision: u64) -> (Vec<ForgetRequest>, u64) {
        let mut requests = Vec::new();
        let mut byte_count = 0;
        for (next_revision, key) in self.by_revision.range(revision + 1..) {
            if byte_count >= MAX_PAGE_BYTES {
                return (requests, next_revision - 1);
            }
            if let Some(request) = self.get(key) {
                byte_count += codec::encode(request).len();
                requests.push(request.clone());
            }
        }
        (requests, self.revision)
    }

    /// Removes from memory the complete requests up to `revision`, which every peer has merged.
    pub fn evict(&mut self, revision: u64) {
        let Self { requests, by_revision, .. } = self;
        let is_done = |_: &u64, id: &mut ForgetKey| {
            requests.get(id).is_some_and(|(request, _)| request.is_complete)
        };
        let done: Vec<_> = by_revision.extract_if(..=revision, is_done).collect();
        for (_, id) in done {
            requests.remove(&id);
        }
        debug_assert_eq!(requests.len(), by_revision.len());
    }

    fn read(&self, name: &str, request: &ForgetRequest) -> Result<Option<ForgetRequest>> {
        self.store.node_state(name, &encode_row_key(request))?.map(|row| decode(&row)).transpose()
    }
}

fn list_complete(
    store: &Store,
    record: Option<(&str, &[u8])>,
) -> impl Iterator<Item = Result<ForgetRequest>> + use<> {
    let prefix = record.map(|record| codec::encode(&record)).unwrap_or_default();
    store.view().node_state(COMPLETE_STATE_NAME).prefix(prefix).map(|row| decode(&row?.1))
}

fn encode_row_key(request: &ForgetRequest) -> Vec<u8> {
    let mut key = codec::encode(&(&request.table, &request.key, &request.id));
    if request.extension.is_keyed_by_time {
        codec::append(&mut key, &request.requested_at);
    }
    key
}

fn decode(row: &[u8]) -> Result<ForgetRequest> {
    codec::decode(row)
        .or_else(|| decode_without_extension(row))
        .ok_or_else(Error::create_corrupt_state_error)
}

/// Decodes a row of protocol version 1, in which a member raised the tombstone before it passed.
fn decode_without_extension(row: &[u8]) -> Option<ForgetRequest> {
    let extension = codec::encode(&ForgetRequestExtension::default());
    let mut request: ForgetRequest = codec::decode(&[row, &extension].concat())?;
    for member in &request.passed {
        request.extension.coverage.record_member(member, request.tombstone.0);
    }
    Some(request)
}
