//! Committing a batch of replicated transactions under one hold of the commit lock.

use applyonce_audit::log::Ticket;
use applyonce_audit::{Header, Identity, LogKey, codec, log};

use super::unsynced::Unsynced;
use crate::commit::prefetch_index_entries;
use crate::error::{Error, Result};
use crate::hook::Cause;
use crate::inner::StoreInner;
use crate::model::{Durability, Outcome};

/// After a duplicate, the log's index entries are prefetched for this many transactions.
const PREFETCH_COUNT: usize = 32;

/// Committed transactions that await their sync.
pub struct Batch {
    results: Vec<Result<Outcome>>,
    ticket: Option<Ticket>,
}

impl Batch {
    /// Commits `transactions` in order. If `stops_at_error`, it tries none after a failure.
    pub fn commit(
        inner: &StoreInner,
        transactions: &[impl AsRef<[u8]>],
        cause: Cause,
        stops_at_error: bool,
    ) -> Batch {
        let mut results = Vec::with_capacity(transactions.len());
        let lock_result = inner.with_commit_lock(|committer| {
            committer.check_writable()?;
            for (index, transaction) in transactions.iter().enumerate() {
                if index % PREFETCH_COUNT == 1
                    && matches!(results[index - 1], Ok(Outcome::Duplicate))
                {
                    let end = transactions.len().min(index + PREFETCH_COUNT);
                    prefetch_index_entries(committer.log_writer(), &transactions[index..end]);
                }
                results.push(committer.commit(transaction.as_ref(), cause, &[]));
                if stops_at_error && results.last().is_some_and(Result::is_err) {
                    break;
                }
            }
            Ok(())
        });
        match lock_result {
            Ok(((), ticket)) => Batch { results, ticket: Some(ticket) },
            Err(error) => {
                let count =
                    if stops_at_error { transactions.len().min(1) } else { transactions.len() };
                Batch { results: vec![Err(error); count], ticket: None }
            }
        }
    }

    pub fn has_failed(&self) -> bool {
        self.results.last().is_some_and(Result::is_err)
    }

    /// Blocks until the results may be reported.
    pub fn wait(
        self,
        transactions: &[impl AsRef<[u8]>],
        durability: Durability,
    ) -> Vec<Result<Outcome>> {
        let Self { mut results, ticket } = self;
        // Even with deferred durability, a duplicate or conflict result implies that the original
        // is durable.
        let are_all_new =
            results.iter().all(|result| result.as_ref().is_ok_and(Outcome::is_applied));
        let durability = if are_all_new { durability } else { Durability::Synced };
        if let Err(cause) = Unsynced::new(ticket, |synced| synced).wait_with_durability(durability)
        {
            mark_unknown(&mut results, peek_identities(transactions), &cause);
        }
        results
    }

    /// Returns without waiting. `map_results` converts the results once the sync has finished.
    pub fn into_unsynced<T: 'static>(
        self,
        transactions: &[impl AsRef<[u8]>],
        map_results: fn(Vec<Result<Outcome>>) -> T,
    ) -> Unsynced<T> {
        let Self { mut results, ticket } = self;
        // The errors of a failed sync name the identities, and `transactions` may be dropped by
        // then.
        let mut encoded_identities = Vec::new();
        if ticket.as_ref().is_some_and(|ticket| !ticket.is_durable()) {
            for identity in peek_identities(transactions).take(results.len()) {
                codec::append(&mut encoded_identities, &identity);
            }
        }
        Unsynced::new(ticket, move |synced| {
            if let Err(cause) = synced {
                let mut encoded_identities = encoded_identities.as_slice();
                mark_unknown(
                    &mut results,
                    std::iter::from_fn(|| codec::take(&mut encoded_identities)),
                    &cause,
                );
            }
            map_results(results)
        })
    }
}

fn peek_identities(
    transactions: &[impl AsRef<[u8]>],
) -> impl Iterator<Item = Option<(&str, LogKey)>> {
    transactions.iter().map(|transaction| Header::peek_identity(transaction.as_ref()))
}

fn mark_unknown<'a>(
    results: &mut [Result<Outcome>],
    mut identities: impl Iterator<Item = Option<(&'a str, LogKey)>>,
    cause: &log::Error,
) {
    for result in results {
        let identity = identities.next().flatten();
        let identity =
            identity.map(|(origin, log_key)| Identity { origin: origin.into(), log_key });
        // A conflict may have been with a transaction that is now lost.
        if matches!(result, Ok(_) | Err(Error::IdentityConflict { .. })) {
            *result = Err(Error::outcome_unknown(identity, cause.clone()));
        }
    }
}

pub fn take_only_result(mut results: Vec<Result<Outcome>>) -> Result<Outcome> {
    results.pop().unwrap_or(Err(Error::Closed))
}
