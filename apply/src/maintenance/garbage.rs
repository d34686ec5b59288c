//! Finding and removing each kind of garbage at or below the horizon.

use applyonce_audit::{Stamp, Version};
use applyonce_engine::Rows;

use crate::commit::Committer;
use crate::error::Result;
use crate::merge::{
    Collected, Merge, OperandReader, Row, StampRange, StoredOperand, collect_garbage,
    has_partial_result,
};
use crate::storage::{
    Keyspace, OperandKey, OperandRows, Progress, ReadOnlyOperands, TokenUses, find_transfer_row,
    keys, read_marker,
};
use crate::table::Tables;

/// The stamp up to which the record in `row` has expired for good, if it has.
pub fn find_final_tombstone(
    rows: &impl Rows,
    tables: &Tables,
    (record, row): (&[u8], Row),
    horizon: Version,
) -> Result<Option<Stamp>> {
    if row.extension.is_empty() {
        return Ok(None);
    }
    let merge = Merge::new(row, tables.get(record).rules());
    merge.find_final_tombstone(horizon, &mut ReadOnlyOperands { rows, record })
}

/// Whether a body transfer has brought back an expiry after the sweep that applies those. The
/// record is then left to the next collection.
fn has_regained_expiry(
    rows: &impl Rows,
    tables: &Tables,
    (record, row): (&[u8], Row),
    horizon: Version,
) -> Result<bool> {
    let is_transferred = !row.extension.is_empty() && row.decode_extension().may_be_ahead;
    Ok(is_transferred && find_final_tombstone(rows, tables, (record, row), horizon)?.is_some())
}

/// Turns a final expiry into an ordinary tombstone.
pub fn apply_final_tombstone(
    committer: &mut Committer,
    key: &[u8],
    horizon: Version,
) -> Result<()> {
    let tables = committer.tables().clone();
    let node = committer.settings().node.clone();
    committer.commit_with_hooks(|hooks, journal| {
        let stored = journal.buffer.get(key)?;
        let row = Row::decode(stored.as_deref())?;
        let Some(stamp) = find_final_tombstone(&journal.buffer, &tables, (key, row), horizon)?
        else {
            return Ok(());
        };
        let mut merge = Merge::new(row, tables.get(key).rules());
        let mut operands = OperandRows::logged(journal, key);
        merge.apply_final_tombstone(stamp.as_ref(), &mut operands)?;
        let row = merge.into_row()?;
        // The writes after the expiry no longer have the old residency.
        if let Some((key, value)) = find_transfer_row((key, &row), &tables.get(key).rules(), &node)?
        {
            journal.set(&key, Some(&value))?;
        }
        journal.set(key, Some(&row))?;
        hooks.usage.recount_row(journal, key, &Row::decode(Some(&row))?)
    })
}

/// Selects the operand rows to collect, given them in key order.
#[derive(Default)]
pub struct OperandSelector {
    /// The key prefix of the last slot that keeps an operand. The slot's later operands depend on
    /// that one, so they stay too.
    blocked_slot: Option<Vec<u8>>,
}

impl OperandSelector {
    /// An operand that counts stays for as long as a repeat of its request could cancel it.
    pub fn is_collectable(
        &mut self,
        rows: &impl Rows,
        (key, row): (&[u8], &[u8]),
        horizon: Version,
    ) -> Result<bool> {
        let operand = OperandKey::parse(key)?;
        if operand.stamp.version > horizon {
            return Ok(false);
        }
        if self.blocked_slot.as_ref().is_some_and(|prefix| key.starts_with(prefix)) {
            return Ok(false);
        }
        if StoredOperand::decode(row)?.operand.token().is_none_or(|token| token.until <= horizon) {
            return Ok(true);
        }
        let record = rows.get(operand.record)?;
        if !Row::decode(record.as_deref())?.counts_operand(operand.slot(), operand.stamp.as_ref()) {
            return Ok(true);
        }
        let prefix = keys::build_slot_prefix(Keyspace::Operands, operand.record, operand.slot());
        self.blocked_slot = Some(prefix.to_vec());
        Ok(false)
    }
}

/// Deletes the operand rows with these `keys`. A record's value already includes them, so only the
/// base values in its row change.
pub fn absorb_operands(
    committer: &mut Committer,
    keys: &[Vec<u8>],
    horizon: Version,
) -> Result<()> {
    let tables = committer.tables().clone();
    let operands = keys.iter().map(|key| Ok((key, OperandKey::parse(key)?)));
    let operands = operands.collect::<Result<Vec<_>>>()?;
    for operands in operands.chunk_by(|(_, left), (_, right)| left.record == right.record) {
        let record = operands[0].1.record;
        committer.commit_rows(|journal| {
            let stored = journal.buffer.get(record)?;
            let row = Row::decode(stored.as_deref())?;
            let folds: foldhash::HashMap<_, _> = row.folds().collect();
            let rules = tables.get(record).rules();
            let is_pinned = row.is_pinned(&rules)
                || has_regained_expiry(&journal.buffer, &tables, (record, row), horizon)?;
            // A transfer since the sweep read the rows may have pinned the record or added operands.
            let may_have_skipped = row.decode_extension().may_be_ahead || !row.gaps().is_empty();
            let mut merge = Merge::new(row, rules);
            let mut has_absorbed = false;
            for (key, operand) in operands {
                let stamp = operand.stamp.as_ref();
                let counted_above =
                    folds.get(&operand.slot()).filter(|above| **above < Some(stamp));
                if let Some(&after) = counted_above
                    && let Some(row) = journal.buffer.get(key)?
                {
                    let earlier = StampRange { after, before: Some(stamp) };
                    let operands = ReadOnlyOperands { rows: &journal.buffer, record };
                    if is_pinned
                        || may_have_skipped
                            && !operands.read_page(operand.slot(), earlier)?.is_empty()
                    {
                        continue;
                    }
                    merge.absorb_operand(operand.slot(), stamp, &StoredOperand::decode(&row)?)?;
                    has_absorbed = true;
                }
                journal.set(key, None)?;
                if has_partial_result(stamp) {
                    journal.set(&keys::with_keyspace(key, Keyspace::PartialResults), None)?;
                }
            }
            if has_absorbed { journal.set(record, Some(&merge.into_row()?)) } else { Ok(()) }
        })?;
    }
    Ok(())
}

pub fn collect_token_uses(committer: &mut Committer, key: &[u8], horizon: Version) -> Result<()> {
    // The token may have been used again since the sweep read the row.
    match committer.rows().get(key)? {
        Some(row) if TokenUses::decode(&row)?.are_expired(horizon) => {
            committer.commit_rows(|journal| journal.set(key, None))
        }
        _ => Ok(()),
    }
}

/// The garbage in one record's row. A forgotten key keeps its tombstone: without it, an install
/// would apply the marker again, and remove the collected operands of a record that was written
/// since. A table tombstone is kept too, as it may serve as such a tombstone.
pub fn find_record_garbage(
    rows: &impl Rows,
    (progress, tables): (&Progress, &Tables),
    (key, row): (&[u8], Option<&[u8]>),
    horizon: Version,
) -> Result<Collected> {
    let row = Row::decode(row)?;
    if has_regained_expiry(rows, tables, (key, row), horizon)? {
        return Ok(Collected::Nothing);
    }
    let garbage = collect_garbage(row, tables.get(key).rules(), horizon)?;
    let is_kept = garbage == Collected::Everything
        && (keys::is_table_tombstone(key)
            || progress.highest_marker.is_some() && read_marker(rows, key)?.is_some());
    Ok(if is_kept { Collected::Nothing } else { garbage })
}

pub fn collect_record(committer: &mut Committer, key: &[u8], horizon: Version) -> Result<()> {
    let stored = committer.rows().get(key)?;
    let state = (committer.progress(), committer.tables());
    match find_record_garbage(committer.rows(), state, (key, stored.as_deref()), horizon)? {
        Collected::Nothing => Ok(()),
        Collected::Stamps(row) => committer.commit_rows(|journal| journal.set(key, Some(&row))),
        Collected::Everything => committer.commit_rows(|journal| journal.set(key, None)),
    }
}
