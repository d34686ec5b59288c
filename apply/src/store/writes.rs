//! The methods of [`Store`] that write.

use std::time::Duration;

use applyonce_audit::{Fields, Op, Write};

use super::Store;
use crate::error::{Error, Result};
use crate::hook::Cause;
use crate::inner::StoreInner;
use crate::merge::Row;
use crate::model::{Committed, Outcome, State};
use crate::record::Record;
use crate::storage::Keyspace;
use crate::write::{
    Batch, CommitGroup, Draft, GROUP_COMMIT_DELAY, Import, LocalCommit, PackedTransactions,
    Pending, Source, Unsynced, take_only_result,
};

impl Store {
    /// Commits a replicated transaction, unless it has been seen before.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`], [`Error::IdentityConflict`], [`Error::VersionAhead`],
    /// [`Error::BelowHorizon`], [`Error::Hook`], [`Error::MissingHook`], or a write error. Unless
    /// it is [`Error::OutcomeUnknown`], nothing was committed.
    pub fn apply(&self, transaction: impl AsRef<[u8]>) -> Result<Outcome> {
        take_only_result(self.apply_batch(&[transaction]))
    }

    /// Commits transactions in order with one sync. Each succeeds or fails by itself.
    pub fn apply_batch(&self, transactions: &[impl AsRef<[u8]>]) -> Vec<Result<Outcome>> {
        Batch::commit(&self.inner, transactions, Cause::Replicated, false)
            .wait(transactions, self.inner.settings.durability)
    }

    /// As [`apply`](Self::apply), but queues a copy of `transaction` and returns without blocking.
    pub fn submit(&self, transaction: impl AsRef<[u8]>) -> Pending<Result<Outcome>> {
        let transactions = [transaction.as_ref().to_vec()];
        let input_bytes = transactions[0].len();
        let commit = move |inner: &StoreInner| {
            Batch::commit(inner, &transactions, Cause::Replicated, false)
                .into_unsynced(&transactions, take_only_result)
                .schedule_sync(GROUP_COMMIT_DELAY)
        };
        Pending::submit(&self.inner, input_bytes, commit, Err)
    }

    /// As [`apply_batch`](Self::apply_batch), but queues a copy of `transactions` and returns
    /// without blocking.
    pub fn submit_batch(&self, transactions: &[impl AsRef<[u8]>]) -> Pending<Vec<Result<Outcome>>> {
        let transaction_count = transactions.len();
        let mut packed = PackedTransactions::default();
        packed.extend(transactions);
        let input_bytes = packed.size_bytes();
        let commit = move |inner: &StoreInner| {
            let transactions = Vec::from_iter(packed.iter());
            Batch::commit(inner, &transactions, Cause::Replicated, false)
                .into_unsynced(&transactions, |results| results)
                .schedule_sync(Duration::ZERO)
        };
        let map_error = move |error| vec![Err(error); transaction_count];
        Pending::submit(&self.inner, input_bytes, commit, map_error)
    }

    /// As [`apply_batch`](Self::apply_batch), for transactions that a trusted replica has already
    /// committed, and returns before the sync. No version is rejected for being ahead of the clock,
    /// since the replicas would then diverge.
    pub fn submit_admitted_batch(
        &self,
        transactions: &[impl AsRef<[u8]>],
    ) -> Unsynced<Vec<Result<Outcome>>> {
        Batch::commit(&self.inner, transactions, Cause::Admitted, false)
            .into_unsynced(transactions, |results| results)
            .schedule_sync(Duration::ZERO)
    }

    /// As [`apply_batch`](Self::apply_batch), but stops at the first failure, and returns before
    /// the sync. The flag says whether there was a failure, so that a pipelining caller can stop.
    pub fn submit_until_error(
        &self,
        transactions: &[impl AsRef<[u8]>],
    ) -> (Unsynced<Vec<Result<Outcome>>>, bool) {
        let batch = Batch::commit(&self.inner, transactions, Cause::Replicated, true);
        let has_failed = batch.has_failed();
        (
            batch.into_unsynced(transactions, |results| results).schedule_sync(Duration::ZERO),
            has_failed,
        )
    }

    /// Commits the writes that `build` makes as one transaction of this node.
    ///
    /// `build` runs under the commit lock, so its reads stay valid until its writes take effect;
    /// keep it short. Each write gets a higher version than the writes that it overwrites,
    /// regardless of the clock. To abort with an error of the host's, see
    /// [`AbortError`](crate::AbortError) and [`try_write`](Self::try_write).
    ///
    /// # Errors
    ///
    /// The error of `build`; [`Error::Follower`], [`Error::Fenced`] or [`Error::NotANumber`]; or as
    /// [`apply`](Self::apply).
    pub fn write<T>(&self, build: impl FnOnce(&mut Draft) -> Result<T>) -> Result<Committed<T>> {
        self.try_write(build)
    }

    /// As [`write`](Self::write), with the host's error type, which the caller gets back.
    ///
    /// ```
    /// # use applyonce::{BoxError, fields};
    /// # let directory = tempfile::tempdir()?;
    /// # let store = applyonce::Store::builder(&directory).open()?;
    /// let result = store.try_write(|tx| -> Result<(), BoxError> {
    ///     let quantity: u32 = "many".parse()?;
    ///     Ok(tx.put("orders", "7", fields! { "quantity": quantity })?)
    /// });
    /// assert!(result.unwrap_err().is::<std::num::ParseIntError>());
    /// # Ok::<(), BoxError>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The error of `build`, or one of [`write`](Self::write), converted to `E`.
    pub fn try_write<T, E: From<Error>>(
        &self,
        build: impl FnOnce(&mut Draft) -> Result<T, E>,
    ) -> Result<Committed<T>, E> {
        LocalCommit::commit(&self.inner, build).wait(self.inner.settings.durability)
    }

    /// As [`write`](Self::write), but returns before the sync. `build` runs on the calling thread,
    /// so it can borrow.
    pub fn write_unsynced<T: Send + Sync + 'static>(
        &self,
        build: impl FnOnce(&mut Draft) -> Result<T>,
    ) -> Unsynced<Result<Committed<T>>> {
        LocalCommit::commit(&self.inner, build).into_unsynced()
    }

    /// As [`write`](Self::write), but queues `build` for the store's write thread and returns
    /// without blocking. For a closure that borrows, see [`write_unsynced`](Self::write_unsynced).
    pub fn submit_write<T: Send + Sync + 'static>(
        &self,
        build: impl FnOnce(&mut Draft) -> Result<T> + Send + 'static,
    ) -> Pending<Result<Committed<T>>> {
        self.try_submit_write(build)
    }

    /// As [`submit_write`](Self::submit_write), with the host's error type.
    pub fn try_submit_write<T: Send + Sync + 'static, E: From<Error> + Send + Sync + 'static>(
        &self,
        build: impl FnOnce(&mut Draft) -> Result<T, E> + Send + 'static,
    ) -> Pending<Result<Committed<T>, E>> {
        let input_bytes = size_of_val(&build);
        let commit = |inner: &StoreInner| LocalCommit::commit(inner, build).into_unsynced();
        Pending::submit(&self.inner, input_bytes, commit, |error| Err(error.into()))
    }

    /// Queues `commit` for the store's write thread, and returns without blocking. The replicated
    /// and local transactions that it commits share one sync, which starts when it returns.
    /// `input_bytes` is the memory that it holds.
    ///
    /// The result is an error only if `commit` could not be queued. Each transaction has its own.
    pub fn submit_group<T: Send + Sync + 'static>(
        &self,
        input_bytes: usize,
        commit: impl FnOnce(&CommitGroup) -> T + Send + 'static,
    ) -> Pending<Result<T>> {
        let commit = |inner: &StoreInner| CommitGroup::run(inner, commit).map(Ok);
        Pending::submit(&self.inner, input_bytes, commit, Err)
    }

    /// Removes `table` from every replica, with a local transaction that [truncates](Draft::truncate)
    /// it. Its records and index entries are deleted, and older writes that arrive later are rejected.
    ///
    /// Its options and index declarations stay. They are each replica's configuration, and must still
    /// agree when a newer write creates the table again.
    ///
    /// # Errors
    ///
    /// As [`write`](Self::write).
    pub fn drop_table(&self, table: &str) -> Result<Committed<()>> {
        self.write(|draft| draft.truncate(table))
    }

    /// The ordered source for `origin`.
    ///
    /// While versions are log keys, the horizon follows the source, provided that all the store's
    /// other origins are ordered sources too, or local writes.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `origin` exceeds the limits.
    pub fn source(&self, origin: &str) -> Result<Source> {
        Source::new(&self.inner, origin)
    }

    /// Begins, or resumes, the import called `name`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `name` exceeds the limits, [`Error::ReadOnly`] or
    /// [`Error::MissingHook`].
    pub fn import(&self, name: &str) -> Result<Import> {
        Import::new(&self.inner, name)
    }

    /// Caches the body of a stub on this node, and returns whether it did: it does not if the
    /// record is neither a stub nor relocated, or has changed since it was read. The next write drops the body.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `body` exceeds the limits, [`Error::MissingHook`], or a write error.
    pub fn fill(&self, stub: &Record, body: &Fields) -> Result<bool> {
        let table = stub.table();
        let key = stub.key();
        self.inner.settings.limits.check_write(&Write::new(table, key, Op::put(body)))?;
        self.inner.with_commit_lock_synced(|committer| {
            committer.check_writable()?;
            let now = committer.get_expiry_version();
            let current = Record::read(committer.rows(), &self.inner.node, table, key, &now)?;
            if !matches!(current.state(), State::Stub | State::Relocated)
                || current.revision() != stub.revision()
            {
                return Ok(false);
            }
            let record_key = Keyspace::Records.build_key(table, key);
            committer.commit_with_values(|separator, hooks, journal| {
                let separated = separator.separate_fields(journal, &record_key, body.as_ref())?;
                let fill = Some(separated.as_ref().unwrap_or(body).as_ref());
                let row = Row { fill, ..current.row() };
                journal.set(&record_key, Some(&row.encode()))?;
                hooks.usage.count_write(journal, &record_key, &row)
            })?;
            Ok(true)
        })
    }

    /// Waits until every commit so far is synced.
    ///
    /// # Errors
    ///
    /// [`Error::OutcomeUnknown`] if the sync fails.
    pub fn sync(&self) -> Result<()> {
        self.inner.wait_for_submitted_commits();
        self.inner.log.ticket().wait().map_err(|cause| Error::outcome_unknown(None, cause))
    }

    /// Waits until the engine holds every commit so far. The store also does this by itself.
    ///
    /// # Errors
    ///
    /// On a write error.
    pub fn checkpoint(&self) -> Result<()> {
        self.inner.checkpoint()
    }
}
