//! Operand rows, their partial results, and an index of them by request token.

use std::ops::ControlFlow;

use applyonce_audit::{RequestToken, Stamp, StampRef, Version, codec};
use applyonce_engine::{BufferWriter, Direction, KeyRange, Rows};
use serde::{Deserialize, Serialize};

use super::keys::{Key, Keyspace, OperandKey};
use crate::error::Result;
use crate::merge::{
    Deduplication, Operand, OperandPage, OperandReader, OperandWriter, Slot, StampRange,
    StoredOperand,
};
use crate::storage::{Horizon, Journal, Meta, append_row, keys, metadata};

const MAX_PAGE_ROWS: usize = 64;
const MAX_PAGE_BYTES: usize = 1 << 20;

/// The operands of the record with key `record`, for a merge whose result is not stored.
pub struct ReadOnlyOperands<'a, R> {
    pub rows: &'a R,
    pub record: &'a [u8],
}

impl<R: Rows> ReadOnlyOperands<'_, R> {
    fn read(&self, range: KeyRange, direction: Direction, max_rows: usize) -> Result<OperandPage> {
        let mut rows = Vec::new();
        let mut page_bytes = 0;
        if !range.is_empty() {
            self.rows.scan(&range, direction, &mut |key, row| {
                rows.push(OperandKey::parse(key).map(|key| (key.stamp, row.to_vec())));
                page_bytes += row.len();
                let is_full = rows.len() == max_rows || page_bytes >= MAX_PAGE_BYTES;
                if is_full { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
        }
        rows.into_iter().collect()
    }
}

impl<R: Rows> OperandReader for ReadOnlyOperands<'_, R> {
    fn read_page(&self, slot: Slot, range: StampRange) -> Result<OperandPage> {
        let range = keys::build_slot_range(Keyspace::Operands, self.record, slot, range);
        self.read(range, Direction::Forward, MAX_PAGE_ROWS)
    }

    fn contains(&self, slot: Slot, stamp: StampRef) -> Result<bool> {
        let key = keys::build_slot_key(Keyspace::Operands, self.record, slot, stamp);
        Ok(self.rows.get(&key)?.is_some())
    }

    fn read_horizon(&self) -> Result<Option<Version>> {
        Ok(Horizon::load(self.rows)?.effective)
    }

    fn get_partial_result(&self, slot: Slot, stamp: StampRef) -> Result<Option<Vec<u8>>> {
        Ok(self.rows.get(&keys::build_slot_key(
            Keyspace::PartialResults,
            self.record,
            slot,
            stamp,
        ))?)
    }

    fn find_last_partial_result(
        &self,
        slot: Slot,
        range: StampRange,
    ) -> Result<Option<(Stamp, Vec<u8>)>> {
        let range = keys::build_slot_range(Keyspace::PartialResults, self.record, slot, range);
        Ok(self.read(range, Direction::Reverse, 1)?.pop())
    }

    fn set_partial_result(&mut self, _: Slot, _: StampRef, _: &[u8]) -> Result<()> {
        Ok(())
    }
}

/// The operands of the record with key `record`. By default, what it sets is not logged, since
/// replay sets it again.
pub struct OperandRows<'a> {
    buffer: &'a mut BufferWriter,
    record: &'a [u8],
    highest_until: Option<Version>,
    /// The local entry to log the rows in, if they are logged.
    entry: Option<&'a mut Vec<u8>>,
}

/// The writes to one record that have one token hash. Each has its stamp and its token's `until`.
#[derive(Default, Serialize, Deserialize)]
pub struct TokenUses(Vec<(Stamp, Version)>);

impl TokenUses {
    pub fn decode(row: &[u8]) -> Result<Self> {
        metadata::decode(row, "request token row")
    }

    /// Whether no write above `horizon` can cancel any of the operands, or be cancelled by one.
    pub fn are_expired(&self, horizon: Version) -> bool {
        self.0.iter().all(|(stamp, until)| stamp.version.max(*until) <= horizon)
    }
}

impl<'a> OperandRows<'a> {
    pub fn new(buffer: &'a mut BufferWriter, record: &'a [u8]) -> Self {
        Self { buffer, record, highest_until: None, entry: None }
    }

    /// For a merge that replay does not repeat, so that the rows must be logged.
    pub fn logged(journal: &'a mut Journal, record: &'a [u8]) -> Self {
        let entry = journal.is_logged().then_some(&mut journal.entry);
        Self { buffer: &mut journal.buffer, record, highest_until: None, entry }
    }

    fn set(&mut self, key: Key, value: Option<&[u8]>) -> Result<()> {
        self.buffer.set(&key, value)?;
        if let Some(entry) = &mut self.entry {
            append_row(entry, &key, value);
        }
        Ok(())
    }

    /// The horizon at which all the request tokens that were inserted can be collected.
    pub fn highest_until(&self) -> Option<Version> {
        self.highest_until
    }

    /// Stores an operand from a snapshot, whose cancellation has already been resolved.
    pub fn load(&mut self, slot: Slot, stamp: StampRef, stored: &StoredOperand) -> Result<()> {
        if let Some(token) = stored.operand.token() {
            self.record_token_use(stamp, token)?;
        }
        self.set_row(slot, stamp, stored)
    }

    fn as_reader(&self) -> ReadOnlyOperands<'_, BufferWriter> {
        ReadOnlyOperands { rows: self.buffer, record: self.record }
    }

    fn set_row(&mut self, slot: Slot, stamp: StampRef, stored: &StoredOperand) -> Result<()> {
        let key = keys::build_slot_key(Keyspace::Operands, self.record, slot, stamp);
        self.set(key, Some(&stored.encode()))
    }

    /// Adds `stamp` to the index, and returns the stamps of the other uses of the token's hash.
    fn record_token_use(&mut self, stamp: StampRef, token: RequestToken) -> Result<Vec<Stamp>> {
        self.highest_until = self.highest_until.max(Some(token.until));
        let key = keys::build_token_key(self.record, &token);
        let row = self.buffer.get(&key)?;
        let TokenUses(mut uses) =
            row.as_deref().map(TokenUses::decode).transpose()?.unwrap_or_default();
        match uses.iter_mut().find(|(other, _)| other.as_ref() == stamp) {
            Some((_, until)) => *until = token.until.max(*until),
            None => uses.push((stamp.into(), token.until)),
        }
        self.set(key, Some(&codec::encode(&uses)))?;
        Ok(uses
            .into_iter()
            .map(|(other, _)| other)
            .filter(|other| other.as_ref() != stamp)
            .collect())
    }

    /// Cancels the operands of `slot` that the one at `stamp` repeats.
    fn deduplicate(
        &mut self,
        slot: Slot,
        (stamp, token): (StampRef, RequestToken),
        counted_above: Option<StampRef>,
    ) -> Result<Deduplication> {
        let mut result = Deduplication::default();
        for other in self.record_token_use(stamp, token)? {
            if Some(other.as_ref()) <= counted_above {
                continue;
            }
            // The other write may have used the hash for another field.
            let key = keys::build_slot_key(Keyspace::Operands, self.record, slot, other.as_ref());
            let Some(row) = self.buffer.get(&key)? else { continue };
            let stored = StoredOperand::decode(&row)?;
            let Some(other_token) = stored.operand.token().filter(|other| other.hash == token.hash)
            else {
                continue;
            };
            if other.as_ref() > stamp {
                result.is_cancelled |= other.version < token.until;
            } else if stamp.version < other_token.until && !stored.is_cancelled {
                self.set_row(
                    slot,
                    other.as_ref(),
                    &StoredOperand { is_cancelled: true, ..stored },
                )?;
                result.cancelled.push((other, row));
            }
        }
        Ok(result)
    }
}

impl OperandWriter for OperandRows<'_> {
    fn insert(
        &mut self,
        slot: Slot,
        stamp: StampRef,
        operand: &Operand,
        counted_above: Option<StampRef>,
    ) -> Result<Deduplication> {
        let result = match operand.token() {
            Some(token) => self.deduplicate(slot, (stamp, token), counted_above)?,
            None => Deduplication::default(),
        };
        let stored = StoredOperand { operand: operand.clone(), is_cancelled: result.is_cancelled };
        self.set_row(slot, stamp, &stored)?;
        Ok(result)
    }

    fn remove_gap(&mut self, stamp: StampRef) -> Result<()> {
        self.set(keys::build_slot_key(Keyspace::Operands, self.record, Slot::Gap, stamp), None)
    }
}

impl OperandReader for OperandRows<'_> {
    fn read_page(&self, slot: Slot, range: StampRange) -> Result<OperandPage> {
        self.as_reader().read_page(slot, range)
    }

    fn contains(&self, slot: Slot, stamp: StampRef) -> Result<bool> {
        self.as_reader().contains(slot, stamp)
    }

    fn read_horizon(&self) -> Result<Option<Version>> {
        self.as_reader().read_horizon()
    }

    fn get_partial_result(&self, slot: Slot, stamp: StampRef) -> Result<Option<Vec<u8>>> {
        self.as_reader().get_partial_result(slot, stamp)
    }

    fn find_last_partial_result(
        &self,
        slot: Slot,
        range: StampRange,
    ) -> Result<Option<(Stamp, Vec<u8>)>> {
        self.as_reader().find_last_partial_result(slot, range)
    }

    fn set_partial_result(&mut self, slot: Slot, stamp: StampRef, value: &[u8]) -> Result<()> {
        let key = keys::build_slot_key(Keyspace::PartialResults, self.record, slot, stamp);
        self.set(key, Some(value))
    }
}
