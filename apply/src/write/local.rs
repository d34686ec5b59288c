//! Transactions made on this node.

use applyonce_audit::Header;

use super::draft::Draft;
use super::unsynced::{GROUP_COMMIT_DELAY, Unsynced};
use super::version_assigner::VersionAssigner;
use crate::commit::Committer;
use crate::error::{Error, Result};
use crate::hook::Cause;
use crate::inner::StoreInner;
use crate::model::{Committed, Durability, Outcome};

/// A local transaction that has been committed or has failed, and awaits the sync.
pub struct LocalCommit<T, E> {
    result: Result<Committed<T>, E>,
    /// Covers what the transaction wrote and read.
    synced: Unsynced<Result<()>>,
}

impl<T, E: From<Error>> LocalCommit<T, E> {
    /// Commits the transaction that `build` makes.
    pub fn commit(inner: &StoreInner, build: impl FnOnce(&mut Draft) -> Result<T, E>) -> Self {
        let lock_result = if inner.settings.is_follower {
            Err(Error::Follower)
        } else {
            inner.with_commit_lock(|committer| Ok(build_and_commit(committer, build)))
        };
        let (result, ticket) = match lock_result {
            Ok((result, ticket)) => (result, Some(ticket)),
            Err(error) => (Err(error.into()), None),
        };
        let identity = result.as_ref().ok().and_then(|committed| committed.identity.clone());
        let to_unknown = |cause| Error::outcome_unknown(identity, cause);
        Self { result, synced: Unsynced::new(ticket, |synced| synced.map_err(to_unknown)) }
    }

    /// Blocks until the result may be reported.
    pub fn wait(self, durability: Durability) -> Result<Committed<T>, E> {
        // Without a commit, the result depends only on reads, of data that a crash could still lose.
        let is_logged = self.result.as_ref().is_ok_and(|committed| committed.commit.is_some());
        let durability = if is_logged { durability } else { Durability::Synced };
        combine_results(self.result, self.synced.wait_with_durability(durability))
    }

    /// Returns without waiting.
    pub fn into_unsynced(self) -> Unsynced<Result<Committed<T>, E>>
    where
        T: Send + Sync + 'static,
        E: Send + Sync + 'static,
    {
        self.into_unscheduled().schedule_sync(GROUP_COMMIT_DELAY)
    }

    /// As [`into_unsynced`](Self::into_unsynced), but the caller must schedule the sync.
    pub fn into_unscheduled(self) -> Unsynced<Result<Committed<T>, E>>
    where
        T: Send + Sync + 'static,
        E: Send + Sync + 'static,
    {
        let Self { result, synced } = self;
        synced.map(|synced| combine_results(result, synced))
    }
}

/// A transaction that failed has no unknown outcome, so its own error takes precedence.
fn combine_results<T, E: From<Error>>(result: Result<T, E>, synced: Result<()>) -> Result<T, E> {
    let committed = result?;
    synced?;
    Ok(committed)
}

fn build_and_commit<T, E: From<Error>>(
    committer: &mut Committer,
    build: impl FnOnce(&mut Draft) -> Result<T, E>,
) -> Result<Committed<T>, E> {
    committer.check_writable()?;
    let (own_identity, prev) = committer.next_local_identity()?;

    let assigner = VersionAssigner::new(committer);
    let base_version = assigner.base();
    let header = Header {
        origin: &own_identity.origin,
        log_key: own_identity.log_key,
        prev,
        version: Some(base_version),
        ..Header::default()
    };
    let mut draft = Draft::new(committer, &header, Some(assigner));
    let value = build(&mut draft)?;
    let version = draft.version();
    if draft.is_duplicate() {
        let (transaction, ..) = draft.finish();
        committer.report_duplicate(&transaction.header())?;
        return Ok(Committed {
            value,
            identity: Some(transaction.identity()),
            version,
            commit: None,
        });
    }
    draft.check_fences()?;
    let (transaction, metadata, staged_values) = draft.finish();
    let header = transaction.header();
    let has_own_identity =
        header.origin == &*own_identity.origin && header.log_key == own_identity.log_key;
    // An empty transaction with the host's identity is logged, so that its receipts have no gap.
    if has_own_identity && transaction.writes().next().is_none() && metadata.is_empty() {
        return Ok(Committed { value, identity: None, version, commit: None });
    }

    committer.add_staged_values(staged_values);
    let outcome = committer.commit(transaction.as_bytes(), Cause::Local, &metadata)?;
    committer.local_sequence().record_version(base_version);
    let identity = if has_own_identity {
        committer.local_sequence().record_log_key(own_identity.log_key);
        own_identity
    } else {
        header.identity()
    };
    let commit = if let Outcome::Applied(commit) = outcome { Some(commit) } else { None };
    Ok(Committed { value, identity: Some(identity), version, commit })
}
