//! Dropping a body: on a node outside its residency once the residents hold it, or from a cache.

use applyonce_audit::{Stamp, codec};
use applyonce_engine::Rows;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use super::request::BodyRequest;
use crate::commit::{Committer, drop_body};
use crate::error::{Error, Result};
use crate::merge::Row;
use crate::model::is_randomized;
use crate::read::View;
use crate::record::Record;
use crate::storage::{Horizon, Keyspace, Meta, RecordCopy, TransferKind, has_received};

/// A resident's statement that it durably holds all of a body that a [`BodyRequest`] lists.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confirmation {
    node: String,
    request_hash: u128,
}

impl Confirmation {
    /// The resident.
    pub fn node(&self) -> &str {
        &self.node
    }
}

fn hash_request(request: &BodyRequest) -> u128 {
    xxh3_128(&codec::encode(request))
}

impl View {
    /// Confirms that this node is a resident with the whole body, including every write that the
    /// sender of `request` holds. Returns `None` until that is so.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get).
    pub fn confirm_body(&self, request: &BodyRequest) -> Result<Option<Confirmation>> {
        let record = request.build_record_key()?;
        let stored = self.rows.get(&record)?;
        let row = Row::decode(stored.as_deref())?;
        // An evicted body was held, and a cache may lose it.
        let is_cache = self.load_tables()?.get(&record).is_cache;
        let is_whole = row.gaps().is_empty() || is_cache;
        let horizon = Horizon::load(&self.rows)?.effective;
        if !is_whole
            || !row.retained().residency.includes(&self.node.name)
            || horizon < request.exact_above
        {
            return Ok(None);
        }
        // With `placed_by`, this node cannot later rely on the sender's copy without the sender
        // having seen a newer residency, which cancels its release.
        let mut operand_stamps = None;
        for stamp in request.held.iter().chain(&request.placed_by).map(Stamp::as_ref) {
            // An imported write has no receipt.
            if Some(stamp.version) <= horizon || row.stamps().any(|held| held == stamp) {
                continue;
            }
            // A receipt may be for another branch. If the write is superseded here, the sender
            // will receive its successor, and then no longer lists it.
            let is_held = if is_randomized(stamp.origin, stamp.log_key) && !is_cache {
                let stamps = match &operand_stamps {
                    Some(stamps) => stamps,
                    None => {
                        let copy = RecordCopy::read(&self.rows, &record, row, horizon)?;
                        operand_stamps.insert(copy.list_operand_stamps(|_| true)?)
                    }
                };
                stamps.contains(&stamp.into())
            } else {
                has_received(&self.rows, stamp)?
            };
            if !is_held {
                return Ok(None);
            }
        }
        Ok(Some(Confirmation {
            node: self.node.name.to_string(),
            request_hash: hash_request(request),
        }))
    }
}

/// Drops a body that `confirmations` show to be elsewhere. Returns whether it did.
pub fn release_body(
    committer: &mut Committer,
    request: &BodyRequest,
    confirmations: &[Confirmation],
) -> Result<bool> {
    let record = &request.build_record_key()?;
    let node = committer.settings().node.clone();
    let request_hash = hash_request(request);
    let is_confirmed = confirmations.iter().any(|confirmation| {
        confirmation.request_hash == request_hash && request.residents.contains(&confirmation.node)
    });
    if !is_confirmed {
        return Err(Error::LastCopy { table: request.table.as_str().into() });
    }
    committer.change_body(record, |journal, row, rules| {
        let current = BodyRequest::new(&journal.buffer, (&request.table, &request.key), &rules)?;
        // If the horizon has advanced, `held` omits a write that has arrived and been collected.
        let is_covered = current.placed_by == request.placed_by
            && (current.exact_above <= request.exact_above
                || current.fields_hash == request.fields_hash)
            && current.held.is_subset(&request.held);
        if !is_covered || TransferKind::find(&row, &rules, &node) != Some(TransferKind::Release) {
            return Ok(None);
        }
        drop_body(journal, record, row, rules).map(Some)
    })
}

/// Drops the body of `read`, or only its fill if its table is no cache. Returns whether it did.
pub fn evict_record(committer: &mut Committer, read: &Record) -> Result<bool> {
    let record = &Keyspace::Records.build_key(read.table(), read.key());
    let now = committer.get_expiry_version();
    let current = Record::read(committer.rows(), committer.node(), read.table(), read.key(), &now)?;
    if current.revision() != read.revision() {
        return Ok(false);
    }
    let (row, rules) = (current.row(), committer.tables().get(record).rules());
    if !rules.is_cache && row.fill.is_none() && row.holds_body(&rules) {
        return Err(Error::LastCopy { table: read.table().into() });
    }
    committer.evict_body(record)
}
