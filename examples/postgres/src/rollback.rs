//! Detects a server that was rolled back, and has since written past the store's position.
//!
//! A restored disk snapshot keeps its system id, timeline and slots, and reuses LSNs. But its slot
//! is rolled back too, and the follower confirms nothing before this check. So the store and the
//! server share their history below the slot's confirmed LSN, and only what follows is compared.
//! That the slot is behind the store proves nothing: a kill or a server crash causes that too.

use applyonce::{LogKey, Store};

use crate::commit::Commit;
use crate::error::{Error, Result};
use crate::server::Server;
use crate::state::{SLOT_ORIGIN, State, get_resume_lsn};
use crate::{log_line, retry};

enum History {
    /// The server's WAL below `end_lsn` is the WAL that the store followed.
    Shared {
        end_lsn: u64,
    },
    Diverged,
    Unverifiable {
        cause: Error,
    },
}

/// Fails permanently if the store and the server differ in a transaction, and invalidates each copy
/// whose snapshot may have been rolled back.
pub fn check_history(store: &Store, server: &mut Server, state: &mut State) -> Result {
    let resume_lsn = get_resume_lsn(store)?;
    let start_time = Some(server.read_start_time()?);
    let has_restarted = state.server_start_time != start_time;

    match compare_history(store, server, resume_lsn)? {
        History::Diverged => {
            state.mark_diverged(store)?;
            return Err(Error::Diverged);
        }
        History::Unverifiable { cause } => {
            log_line(&format!("warning: cannot rule out a rollback of the server: {cause}"));
            state.copy_lsns.clear();
        }
        // A copy has no commit record to compare, but restoring a disk restarts the server.
        History::Shared { end_lsn } if has_restarted => {
            state.copy_lsns.retain(|_, copy_lsn| *copy_lsn <= end_lsn);
        }
        // Restoring its memory does not, but leaves the slot behind a copy that the store has passed.
        History::Shared { end_lsn } => {
            let copy_count = state.copy_lsns.len();
            state.copy_lsns.retain(|_, copy_lsn| *copy_lsn <= end_lsn || *copy_lsn > resume_lsn);
            if state.copy_lsns.len() == copy_count {
                return Ok(());
            }
        }
    }
    state.server_start_time = start_time;
    state.save(store)
}

/// Compares the last unconfirmed commit below `resume_lsn` in the slot and in the store's log. Equal
/// LSNs and microsecond timestamps imply equal WAL up to that commit.
fn compare_history(store: &Store, server: &mut Server, resume_lsn: u64) -> Result<History> {
    if server.check_slot(resume_lsn)? == resume_lsn {
        return Ok(History::Shared { end_lsn: resume_lsn });
    }
    let server_commit = match server.peek_last_commit(resume_lsn) {
        Ok(commit) => commit,
        Err(error) if retry::is_transient(&error) => return Err(error),
        // For example, the decoded changes exceed `temp_file_limit`.
        Err(cause) => return Ok(History::Unverifiable { cause }),
    };
    // The previous session's sender can process a status update until the peek acquires the slot.
    let confirmed_lsn = server.check_slot(resume_lsn)?;
    let server_commit = server_commit.filter(|commit| commit.lsn >= confirmed_lsn);

    let store_commit = match find_last_commit(store, confirmed_lsn) {
        Ok(commit) => commit,
        Err(cause @ Error::Store(applyonce::Error::NeedsSnapshot { .. })) => {
            return Ok(History::Unverifiable { cause });
        }
        Err(error) => return Err(error),
    };
    if store_commit != server_commit {
        return Ok(History::Diverged);
    }
    Ok(History::Shared { end_lsn: store_commit.map_or(confirmed_lsn, |commit| commit.lsn) })
}

/// Finds the last of the server's commits at or after `start_lsn` in the store's log.
fn find_last_commit(store: &Store, start_lsn: u64) -> Result<Option<Commit>> {
    let mut skipped = store.view().receipts()?;
    skipped.remove(SLOT_ORIGIN, LogKey(start_lsn)..=LogKey(u64::MAX));
    let mut last_commit = None;
    for logged in store.read_missing(&skipped)? {
        let transaction = logged?.transaction;
        let header = transaction.header();
        // The empty transactions that cover unpublished WAL have no time.
        if let Some(unix_micros) = header.provenance.client_time {
            last_commit = Some(Commit { lsn: header.log_key.0, unix_micros });
        }
    }
    Ok(last_commit)
}
