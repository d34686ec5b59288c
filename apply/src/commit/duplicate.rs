//! Detecting duplicates, and conflicts: different transactions with the same identity.

use applyonce_audit::log::IndexEntry;
use applyonce_audit::{Edit, FieldsRef, Header, LogKey, Op, PatchRef, TransactionRef, Write, log};

use super::chain::{drop_repeats, is_repeatable};
use super::commit_log::CommitLog;
use super::target::Target;
use crate::error::{Conflict, Error, Result};
use crate::model::is_randomized;

/// Checks identities against the receipts and the log.
#[derive(Default)]
pub struct DuplicateDetector {
    /// Caches the last result of [`read_covers_from`](Self::read_covers_from).
    last_successor: Option<(IndexEntry, LogKey)>,
}

impl DuplicateDetector {
    /// Whether the identity is known. Fails if the log contradicts the transaction.
    pub fn has_receipt(
        &mut self,
        commit_log: &mut CommitLog,
        transaction: &TransactionRef,
    ) -> Result<bool> {
        let header = &transaction.header;
        let received_up_to = commit_log.received_up_to(header.origin, header.log_key)?;
        let Some(last) = received_up_to.filter(|last| *last >= header.covers_from()) else {
            return Ok(false);
        };
        let mut conflict = self.find_conflict(commit_log, transaction, last.max(header.log_key))?;
        // Randomized keys have receipts for whole transactions only, so no log entry is needed.
        if conflict.is_none() && is_randomized(header.origin, header.log_key) {
            let first_interval_end =
                commit_log.received_up_to(header.origin, header.covers_from())?;
            conflict = (first_interval_end < Some(header.log_key)).then_some(Conflict::OtherBranch);
        }
        match conflict {
            Some(conflict) => {
                Err(Error::IdentityConflict { identity: header.identity(), conflict })
            }
            None => Ok(last >= header.log_key),
        }
    }

    /// Fails if the `prev` of a logged transaction says that the identity of `header` is unused.
    pub fn check_not_ruled_out(
        &mut self,
        commit_log: &mut CommitLog,
        header: &Header,
    ) -> Result<()> {
        let Header { origin, log_key, .. } = *header;
        let successor = commit_log.writer_mut().find_lowest(origin, log_key, LogKey(u64::MAX))?;
        if let Some(later) = successor
            && later.log_key() > log_key
            && self.read_covers_from(commit_log, later)? <= log_key
        {
            let conflict = Conflict::RuledOutBy(later.log_key());
            return Err(Error::IdentityConflict { identity: header.identity(), conflict });
        }
        Ok(())
    }

    fn find_conflict(
        &mut self,
        commit_log: &mut CommitLog,
        transaction: &TransactionRef,
        last: LogKey,
    ) -> Result<Option<Conflict>> {
        let header = &transaction.header;
        let Some(index_entry) =
            commit_log.writer_mut().find_lowest(header.origin, header.covers_from(), last)?
        else {
            return Ok(None);
        };
        let logged_key = index_entry.log_key();
        if logged_key < header.log_key {
            return Ok(Some(Conflict::RulesOut(logged_key)));
        }
        if logged_key > header.log_key {
            let is_ruled_out = self.read_covers_from(commit_log, index_entry)? <= header.log_key;
            return Ok(is_ruled_out.then_some(Conflict::RuledOutBy(logged_key)));
        }
        let logged = commit_log.writer_mut().read(&index_entry)?;
        let logged = commit_log.values.resolve_entry(&logged)?.unwrap_or(logged);
        let logged = TransactionRef::decode(&logged)?;
        let is_same = match commit_log.values.resolve_transaction(transaction)? {
            Some(resolved) => have_same_writes(&logged, &TransactionRef::decode(&resolved)?),
            None => have_same_writes(&logged, transaction),
        };
        Ok(if is_same { None } else { Some(Conflict::OtherWrites) })
    }

    /// The first log key that the logged transaction covers. All pruned transactions of an origin
    /// have the same successor in the log, so the result is cached.
    fn read_covers_from(
        &mut self,
        commit_log: &mut CommitLog,
        index_entry: IndexEntry,
    ) -> Result<LogKey> {
        if let Some((cached_entry, first)) = self.last_successor
            && cached_entry == index_entry
        {
            return Ok(first);
        }
        let encoded = commit_log.writer_mut().read(&index_entry)?;
        let first = Header::take(&mut encoded.as_slice())?.covers_from();
        self.last_successor = Some((index_entry, first));
        Ok(first)
    }
}

/// Prefetches the log's index entries for `transactions`, if their log keys are far apart.
pub fn prefetch_index_entries(writer: &log::Writer, transactions: &[impl AsRef<[u8]>]) {
    const NEARBY_LOG_KEYS: u64 = 1024;
    let identities =
        transactions.iter().filter_map(|encoded| Header::peek_identity(encoded.as_ref()));
    let mut log_keys = identities.clone().map(|(_, log_key)| log_key.0);
    if let (Some(first), Some(last)) = (log_keys.next(), log_keys.next_back())
        && first.abs_diff(last) > NEARBY_LOG_KEYS
    {
        writer.prefetch(identities);
    }
}

/// Whether `transaction`, without its no-ops, has the writes of the `logged` one. It ignores what a
/// store adds to a local write: request tokens, and a version where the write has none.
pub fn matches_logged(logged: &[u8], transaction: &[u8]) -> Result<bool> {
    let logged = TransactionRef::decode(logged)?;
    let mut transaction = TransactionRef::decode(transaction)?;
    drop_repeats(&mut transaction);
    for (write, logged) in transaction.writes.iter_mut().zip(&logged.writes) {
        write.version = write.version.or(logged.version);
        if let (Op::Patch(patch), Op::Patch(logged_patch)) = (write.op, logged.op)
            && strip_tokens(patch).eq(strip_tokens(logged_patch))
        {
            write.op = logged.op;
        }
    }
    Ok(have_same_writes(&logged, &transaction))
}

fn strip_tokens(patch: PatchRef<'_>) -> impl Iterator<Item = (&str, Edit<'_>)> {
    patch.iter().map(|(field, edit)| (field, edit.with_token(None)))
}

fn have_same_writes(left: &TransactionRef, right: &TransactionRef) -> bool {
    let is_erased = |write: &Write| matches!(write.op, Op::Erased { .. });
    let is_same = |(left_write, right_write): (&Write, &Write)| {
        (left_write.table, left_write.key) == (right_write.table, right_write.key)
            && (is_erased(left_write)
                || is_erased(right_write)
                || (left.header.version_of(left_write) == right.header.version_of(right_write)
                    && left_write.expires_at == right_write.expires_at
                    && have_same_op(left_write, right_write)))
    };
    left.writes.len() == right.writes.len() && left.writes.iter().zip(&right.writes).all(is_same)
}

/// A projection matches a write that has all of its fields.
fn have_same_op(left: &Write, right: &Write) -> bool {
    let (part, whole) = if left.is_projected { (left, right) } else { (right, left) };
    if !part.is_projected {
        return part.op == whole.op;
    }
    let has_fields = |part: FieldsRef, whole: FieldsRef| {
        part.iter().all(|(name, value)| whole.get(name) == Some(value))
    };
    match (part.op, whole.op) {
        (Op::Put { fields, residency }, Op::Put { fields: all, residency: same })
        | (Op::Invalidate { fields, residency }, Op::Invalidate { fields: all, residency: same }) => {
            residency == same && has_fields(fields, all)
        }
        (Op::Publish(fields), Op::Publish(all)) => has_fields(fields, all),
        (Op::Patch(patch), Op::Patch(all)) => {
            // Both are in order of name.
            let mut edits = all.iter();
            patch.iter().all(|edit| edits.any(|other| other == edit))
        }
        _ => false,
    }
}

/// Detects a duplicate that has no receipt, as after an import: the transaction only deletes,
/// invalidates and relocates, and every key's current stamp already has its identity.
pub fn is_already_applied(transaction: &TransactionRef, targets: &[Target]) -> Result<bool> {
    let TransactionRef { header, writes } = transaction;
    if writes.is_empty() || !writes.iter().all(|write| is_repeatable(&write.op)) {
        return Ok(false);
    }
    for target in targets {
        let row = target.row()?;
        // A body transfer can bring a write before its transaction, which must still be logged.
        if row.decode_extension().may_be_ahead {
            return Ok(false);
        }
        for &index in &target.writes {
            let stamp = match writes[index].op {
                Op::Relocate(_) => row.relocated.or(row.base_stamp()),
                _ => row.base_stamp(),
            };
            let stored_identity = stamp.map(|stamp| (stamp.origin, stamp.log_key));
            if stored_identity != Some((header.origin, header.log_key)) {
                return Ok(false);
            }
        }
    }
    Ok(true)
}
