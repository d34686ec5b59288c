//! Following a log that is already in order, such as a database's WAL or a Raft log.

use std::fmt;
use std::sync::Arc;

use applyonce_audit::log::Ticket;
use applyonce_audit::{Header, Identity, Limits, LogKey, Origin, Transaction, Version};
use applyonce_engine::Rows;

use super::draft::Draft;
use super::unsynced::GROUP_COMMIT_DELAY;
use crate::commit::Committer;
use crate::error::{Error, Result};
use crate::hook::Cause;
use crate::inner::StoreInner;
use crate::model::Outcome;
use crate::storage::{MetadataRow, keys, metadata};

/// Applies one origin's transactions in their order, without waiting for each sync.
///
/// It sets `prev`, so the receipts stay one interval however sparse the log keys are. The first
/// failure is permanent, since continuing would skip a transaction: create a new source, and resume
/// after its [`watermark`](Self::watermark). An outcome is final once the watermark reaches its log
/// key.
pub struct Source {
    inner: Arc<StoreInner>,
    origin: Origin,
    version_rule: VersionRule,
    /// The highest log key submitted, and the ticket for it.
    last_submitted: Option<(LogKey, Ticket)>,
    /// The log key that it applied last.
    last_applied: LogKey,
    failure: Option<Error>,
}

/// What a source's earlier transactions imply about its future versions.
#[derive(Clone, Copy, PartialEq)]
enum VersionRule {
    /// Versions equal log keys, until a transaction has another version.
    LogKeys,
    /// No transaction has a lower version than an earlier one.
    NonDecreasing,
    /// Nothing is known, so the source does not advance the horizon.
    Unknown,
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Source").field("origin", &self.origin).finish_non_exhaustive()
    }
}
impl Source {
    pub(crate) fn new(inner: &Arc<StoreInner>, origin: &str) -> Result<Self> {
        Limits::check_name("origin", origin)?;
        inner.with_committer(|committer| {
            committer.sources_mut().add_source(origin);
            Ok(())
        })?;
        Ok(Self {
            inner: Arc::clone(inner),
            origin: origin.into(),
            version_rule: VersionRule::LogKeys,
            last_submitted: None,
            last_applied: LogKey(0),
            failure: None,
        })
    }

    /// Advances the horizon also when transactions have versions of their own, because no write
    /// has a lower one than a write of an earlier transaction.
    #[must_use]
    pub fn with_rising_versions(mut self) -> Self {
        self.version_rule = VersionRule::NonDecreasing;
        self
    }

    /// Leaves the horizon to the host, as is needed if other origins may join later.
    #[must_use]
    pub fn without_horizon(mut self) -> Self {
        self.version_rule = VersionRule::Unknown;
        self
    }

    /// Applies the source's next transaction. Its `prev` is replaced.
    ///
    /// # Errors
    ///
    /// As [`Store::apply`](crate::Store::apply); [`Error::Mismatch`] for another origin;
    /// [`Error::SourceAhead`] after an install has removed what it applied. Every later call
    /// returns the same error.
    pub fn submit(&mut self, transaction: &Transaction) -> Result<Outcome> {
        let mut outcome = Outcome::Duplicate;
        self.submit_each(std::slice::from_ref(transaction), |result| outcome = result)?;
        Ok(outcome)
    }

    /// As [`submit`](Self::submit) for each transaction, but it takes the commit lock once.
    ///
    /// # Errors
    ///
    /// As [`submit`](Self::submit). The transactions before the one that failed stay applied.
    pub fn submit_batch(&mut self, transactions: &[Transaction]) -> Result<Vec<Outcome>> {
        let mut outcomes = Vec::with_capacity(transactions.len());
        self.submit_each(transactions, |outcome| outcomes.push(outcome))?;
        Ok(outcomes)
    }

    fn submit_each(
        &mut self,
        transactions: &[Transaction],
        mut report: impl FnMut(Outcome),
    ) -> Result<()> {
        self.with_commit_lock(|source| {
            for transaction in transactions {
                let header = transaction.header();
                if header.origin != source.origin {
                    let remembered = source.origin.into();
                    let given = header.origin.into();
                    return Err(Error::Mismatch { what: "ordered source", remembered, given });
                }
                let prev = source.find_prev(header.log_key)?;
                report(source.commit(&transaction.under(&Header { prev, ..header }), &[])?);
            }
            Ok(())
        })
    }

    /// Applies the transaction that `build` makes from what it reads, unless `log_key` has been
    /// seen: then `build` does not run. The transaction may stay empty.
    ///
    /// # Errors
    ///
    /// The error of `build`, or as [`submit`](Self::submit).
    pub fn submit_with(
        &mut self,
        log_key: impl Into<LogKey>,
        build: impl FnOnce(&mut Draft) -> Result<()>,
    ) -> Result<Outcome> {
        let log_key = log_key.into();
        self.with_commit_lock(|source| {
            let header = Header {
                origin: source.origin,
                log_key,
                prev: source.find_prev(log_key)?,
                ..Header::default()
            };
            if header.prev.is_none() && log_key > LogKey(0) {
                return source.committer.report_duplicate(&header);
            }
            let mut draft = Draft::new(source.committer, &header, None);
            build(&mut draft)?;
            let (transaction, metadata, staged_values) = draft.finish();
            source.committer.add_staged_values(staged_values);
            source.commit(&transaction, &metadata)
        })
    }

    fn with_commit_lock<T>(
        &mut self,
        work: impl FnOnce(&mut LockedSource) -> Result<T>,
    ) -> Result<T> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        let Self { inner, origin, version_rule, last_submitted, last_applied, .. } = self;
        let mut highest = last_submitted.as_ref().map(|(log_key, _)| *log_key).unwrap_or_default();
        let lock_result = inner.with_commit_lock(|committer| {
            committer.check_writable()?;
            // A failed sync has discarded the last submission, and `prev` must not skip it.
            if last_submitted.as_ref().is_some_and(|(_, ticket)| ticket.is_settled()) {
                wait_for_sync(origin, last_submitted)?;
            }
            Ok(work(&mut LockedSource {
                committer,
                origin,
                version_rule,
                highest: &mut highest,
                last_applied,
            }))
        });
        let result = lock_result.and_then(|(result, ticket)| {
            ticket.sync_within(GROUP_COMMIT_DELAY);
            *last_submitted = Some((highest, ticket));
            result
        });
        result.inspect_err(|error| self.failure = Some(error.clone()))
    }

    /// The log key up to which every transaction is durable: what to confirm to the sender, and
    /// where to resume. It is 0 at first, and stops at any gap in the origin's receipts, so an
    /// import's starting receipts should begin at 1.
    ///
    /// # Errors
    ///
    /// On a storage error.
    pub fn watermark(&self) -> Result<LogKey> {
        let first_interval = keys::build_receipt_key(&self.origin, LogKey(1));
        let row = self.inner.read(|rows| Ok(rows.get(&first_interval)?))?;
        row.map_or(Ok(LogKey(0)), |row| metadata::decode(&row, "receipt"))
    }

    /// Waits until everything that was accepted is durable, and returns the watermark.
    ///
    /// # Errors
    ///
    /// [`Error::OutcomeUnknown`] if the sync fails, or a storage error.
    pub fn flush(&mut self) -> Result<LogKey> {
        wait_for_sync(&self.origin, &self.last_submitted)
            .inspect_err(|error| self.failure = Some(error.clone()))?;
        self.watermark()
    }
}

fn wait_for_sync(origin: &Origin, last_submitted: &Option<(LogKey, Ticket)>) -> Result<()> {
    let Some((log_key, ticket)) = last_submitted else { return Ok(()) };
    let identity = || Identity { origin: origin.clone(), log_key: *log_key };
    ticket.wait().map_err(|cause| Error::outcome_unknown(Some(identity()), cause))
}

/// A source while it holds the commit lock.
struct LockedSource<'a> {
    committer: &'a mut Committer,
    origin: &'a str,
    version_rule: &'a mut VersionRule,
    highest: &'a mut LogKey,
    last_applied: &'a mut LogKey,
}

impl LockedSource<'_> {
    /// The log key received before `log_key`, or `None` if that one is itself received.
    fn find_prev(&mut self, log_key: LogKey) -> Result<Option<LogKey>> {
        let received = self.committer.received_up_to(self.origin, log_key)?.unwrap_or_default();
        if received < *self.last_applied && *self.last_applied < log_key {
            let lost = Identity { origin: self.origin.into(), log_key: *self.last_applied };
            return Err(Error::SourceAhead(lost.into()));
        }
        Ok((received < log_key).then_some(received))
    }

    fn commit(&mut self, transaction: &Transaction, metadata: &[MetadataRow]) -> Result<Outcome> {
        let outcome = self.committer.commit(transaction.as_bytes(), Cause::Replicated, metadata)?;
        let header = transaction.header();
        *self.highest = header.log_key.max(*self.highest);
        if outcome.is_applied() {
            *self.last_applied = header.log_key;
        }

        self.update_promise(transaction);
        Ok(outcome)
    }
    /// Raises the source's promise after `transaction`, or withdraws it if the versions no longer
    /// follow the rule.
    fn update_promise(&mut self, transaction: &Transaction) {
        let header = transaction.header();
        let key_version = Version(header.log_key.0);
        let versions = transaction.writes().map(|write| header.version_of(&write));
        let promise = match *self.version_rule {
            VersionRule::LogKeys => {
                if !versions.chain(header.version).all(|version| version == key_version) {
                    *self.version_rule = VersionRule::Unknown;
                }
                Some(key_version)
            }
            // The next transaction may share this one's version.
            VersionRule::NonDecreasing => {
                versions.max().and_then(|highest| highest.0.checked_sub(1)).map(Version)
            }
            VersionRule::Unknown => None,
        };
        if let Some(current) = self.committer.sources_mut().get_promise_mut(self.origin) {
            *current = if *self.version_rule == VersionRule::Unknown {
                None
            } else {
                promise.max(*current)
            };
        }
    }
}
