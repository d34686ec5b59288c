//! The records whose body is not where their residency wants it, and the bodies to purge.

use applyonce_audit::codec;
use serde::{Deserialize, Serialize};

use super::journal::Journal;
use super::keys::{self, Keyspace};
use super::metadata::Meta;
use super::progress::Progress;
use super::table_filter::TableFilter;
use crate::error::Result;
use crate::merge::{Row, Rules};
use crate::model::Time;

/// What this node must do about one record's body.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum TransferKind {
    /// It is a resident and lacks part of the body, so it must get that from a holder.
    Fetch,
    /// It is no resident and holds part of the body, so it must drop that once the residents
    /// hold it.
    Release,
}

impl TransferKind {
    /// The transfer that `row` needs on `node`. An evicted body is not fetched until it is read.
    pub(crate) fn find(row: &Row, rules: &Rules, node: &str) -> Option<Self> {
        if row.retained().residency.includes(node) {
            (!rules.is_cache && !row.gaps().is_empty()).then_some(Self::Fetch)
        } else {
            row.holds_body(rules).then_some(Self::Release)
        }
    }
}

/// The search for transfers among records that no commit has listed: those of format 1, of a
/// snapshot or of a backup.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TransferScan {
    /// The key of the next record to read.
    #[serde(with = "serde_bytes")]
    pub resume_from: Vec<u8>,
    pub is_finished: bool,
    /// The tables in which it has found a residency.
    pub tables: TableFilter,
}

impl TransferScan {
    /// False only if no record in the table of `record` has a residency.
    pub fn may_have_residency(&self, progress: &Progress, record: &[u8]) -> bool {
        !self.is_finished
            || self.tables.may_contain(record)
            || progress.tables_with_residency.may_contain(record)
    }
}

impl Meta for TransferScan {
    const NAME: &str = "transfer scan";
}

/// Whether the store's replicas hold only the bodies that they are residents for.
#[derive(Default, Serialize, Deserialize)]
pub struct PartialReplica(pub bool);

impl Meta for PartialReplica {
    const NAME: &str = "partial replica";
}

/// When the oldest body that awaits a purge was dropped.
#[derive(Default, Serialize, Deserialize)]
pub struct OldestDroppedBody(pub Option<Time>);

impl Meta for OldestDroppedBody {
    const NAME: &str = "dropped bodies";
}

/// The row that lists a transfer. It is only ever added by a commit, so it may be outdated.
pub fn build_transfer_row(record: &[u8], kind: TransferKind) -> (keys::Key, Vec<u8>) {
    (keys::with_keyspace(record, Keyspace::Transfers), codec::encode(&kind))
}

/// The row that lists the transfer which the new `row` of `record` needs, if it needs one.
pub fn find_transfer_row(
    (record, row): (&[u8], &[u8]),
    rules: &Rules,
    node: &str,
) -> Result<Option<(keys::Key, Vec<u8>)>> {
    let kind = TransferKind::find(&Row::decode(Some(row))?, rules, node);
    Ok(kind.map(|kind| build_transfer_row(record, kind)))
}

/// Requests a purge of the copies of the body of `record` that the log and the engine's files hold.
pub fn request_body_purge(journal: &mut Journal, record: &[u8], now: Time) -> Result<()> {
    // A purge removes the request only if this value is still the one that it has read.
    let request = codec::encode(&(now, journal.buffer.sequence().0));
    journal.set(&keys::with_keyspace(record, Keyspace::DroppedBodies), Some(&request))?;
    if OldestDroppedBody::load(&journal.buffer)?.0.is_none() {
        journal.save(&OldestDroppedBody(Some(now)))?;
    }
    Ok(())
}
