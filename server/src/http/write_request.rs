//! A client's write with its preconditions, and the result of committing it.

use std::num::NonZeroUsize;

use applyonce::{Commit, Draft, Identity, Patch, StagedValue, Transaction, Version, WriteOutcome};
use applyonce_mesh::Quorum;
use serde::Serialize;

use super::conditions::Conditions;
use super::error::{ApiError, Result};
use super::lease::PresentedLease;

/// The response body of a write.
#[derive(Serialize)]
pub struct WriteResult {
    #[serde(flatten)]
    pub quorum: Quorum,
    #[serde(flatten)]
    pub identity: Identity,
    pub version: Version,
    /// Whether an earlier request with this idempotency key made the write.
    pub replayed: bool,
    /// The patches on update-only tables that found no record; `None` in a replay, and for none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub no_record_writes: Option<NonZeroUsize>,
}

/// A client's writes and their preconditions.
pub struct WriteRequest {
    pub transaction: Transaction,
    /// The name and value of a streamed field. `transaction` is then an empty patch of its record.
    pub staged_field: Option<(String, StagedValue)>,
    pub lease: PresentedLease,
    /// Only routes that write a single record accept any.
    pub conditions: Conditions,
}

impl WriteRequest {
    pub fn from_staged(
        table: &str,
        key: &[u8],
        field: (String, StagedValue),
        lease: PresentedLease,
        conditions: Conditions,
    ) -> Self {
        let transaction = Transaction::new("", 0).patch(table, key, Patch::new());
        Self { transaction, staged_field: Some(field), lease, conditions }
    }

    /// The writes as the log's readers get them. It loads a streamed field.
    pub fn into_transaction(self) -> applyonce::Result<Transaction> {
        let Some(((field, value), write)) = self.staged_field.zip(self.transaction.writes().next())
        else {
            return Ok(self.transaction);
        };
        let patch = Patch::new().set(&field, value.into_value()?);
        Ok(Transaction::new("", 0).patch(write.table, write.key, patch))
    }

    pub fn add_to(mut self, draft: &mut Draft) -> applyonce::Result<()> {
        let provenance = self.transaction.header().provenance;
        if provenance != Default::default() {
            draft.provenance(provenance);
        }
        for write in self.transaction.writes() {
            self.conditions.check_in_draft(draft, write.table, write.key)?;
            match self.staged_field.take() {
                Some((field, value)) => draft.set_staged(write.table, write.key, &field, value)?,
                None => draft.write(write)?,
            }
        }
        self.lease.admit(draft)
    }
}

impl WriteResult {
    pub fn new(
        identity: Option<Identity>,
        commit: Option<&Commit>,
        version: Version,
        quorum: Option<Quorum>,
    ) -> Result<Self> {
        let (Some(identity), Some(quorum)) = (identity, quorum) else {
            return Err(ApiError::internal("the write was not logged"));
        };
        let outcomes = commit.into_iter().flat_map(Commit::writes);
        let no_record_count =
            outcomes.filter(|outcome| **outcome == WriteOutcome::NoRecord).count();
        let no_record_writes = NonZeroUsize::new(no_record_count);
        Ok(Self { quorum, identity, version, replayed: false, no_record_writes })
    }
}
