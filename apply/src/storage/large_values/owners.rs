//! The row that says where the references to one large value can be. Commits keep no reference
//! counts: whoever wants to delete a value looks in those locations.

use applyonce_audit::{Position, Stamp, codec};
use applyonce_engine::Rows;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::merge::{Row, StoredOperand};
use crate::model::{ValueId, ValueReference};
use crate::storage::{ChangeBounds, ChangeEntry, Journal, Key, Keyspace, Meta, keys, metadata};

const OWNER_ROW: &str = "owner of a large value";

/// Nothing of a payload is in it, so a purge need not erase its old bytes.
#[derive(Serialize, Deserialize)]
pub struct ValueOwner<'a> {
    /// The key of the record's row.
    #[serde(with = "serde_bytes")]
    pub record: &'a [u8],
    /// The log entry that has the value, unless it came without one.
    pub position: Option<Position>,
    /// The stamp of the merge whose operand it is, if it is one.
    pub operand: Option<Stamp>,
    /// The number of the last entry of the change feed that has it in an image.
    pub last_change: Option<u64>,
}

impl<'a> ValueOwner<'a> {
    /// The owner of a value that is only in the row of `record`.
    pub fn new(record: &'a [u8]) -> Self {
        Self { record, position: None, operand: None, last_change: None }
    }

    pub fn build_key(id: ValueId) -> Key {
        [Keyspace::ValueOwners as u8].into_iter().chain(id.0.to_be_bytes()).collect()
    }

    pub fn parse_key(key: &[u8]) -> Result<ValueId> {
        let id = key.get(1..).and_then(|id| id.try_into().ok());
        id.map(|id| ValueId(u128::from_be_bytes(id))).ok_or(Error::DamagedRow(OWNER_ROW))
    }

    pub fn decode(row: &'a [u8]) -> Result<Self> {
        metadata::decode(row, OWNER_ROW)
    }

    pub fn stage_row(&self, journal: &mut Journal, id: ValueId) -> Result<()> {
        journal.set(&Self::build_key(id), Some(&codec::encode(self)))
    }

    /// Records that the change entry `number` refers to the value `id`.
    pub fn record_change(journal: &mut Journal, id: ValueId, number: u64) -> Result<()> {
        let Some(row) = journal.buffer.get(&Self::build_key(id))? else { return Ok(()) };
        ValueOwner { last_change: Some(number), ..ValueOwner::decode(&row)? }.stage_row(journal, id)
    }

    /// Whether the record, an operand that counts or a retained change entry refers to the value
    /// `id`. Once that is false it stays so, since references are only copied among those rows.
    pub fn is_in_rows(&self, rows: &impl Rows, id: ValueId) -> Result<bool> {
        let stored = rows.get(self.record)?;
        let row = Row::decode(stored.as_deref())?;
        Ok(has_reference(&row, id)
            || self.is_in_operand(rows, &row, id)?
            || self.is_in_change_entry(rows, id)?)
    }

    fn is_in_operand(&self, rows: &impl Rows, row: &Row, id: ValueId) -> Result<bool> {
        let Some(stamp) = self.operand.as_ref().map(Stamp::as_ref) else { return Ok(false) };
        for (slot, _) in row.folds().filter(|(_, counted_above)| *counted_above < Some(stamp)) {
            let key = keys::build_slot_key(Keyspace::Operands, self.record, slot, stamp);
            if let Some(operand) = rows.get(&key)?
                && let Some(reference) = StoredOperand::decode(&operand)?.get_reference()
                && reference.id == id
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Entries are pruned oldest first, and a forget that erases an image also covers the record's
    /// earlier ones, so the last entry decides.
    fn is_in_change_entry(&self, rows: &impl Rows, id: ValueId) -> Result<bool> {
        let Some(number) = self.last_change else { return Ok(false) };
        if number < ChangeBounds::load(rows)?.first.number {
            return Ok(false);
        }
        let Some(entry) = rows.get(&ChangeEntry::build_key(number))? else { return Ok(false) };
        let Some(change) = ChangeEntry::decode(&entry)?.change else { return Ok(false) };
        Ok(has_reference(&Row::decode(change.old.row)?, id)
            || has_reference(&Row::decode(change.new.row)?, id))
    }
}

fn has_reference(row: &Row, id: ValueId) -> bool {
    let mut references = row.values().filter_map(|value| ValueReference::from_value(&value));
    references.any(|reference| reference.id == id)
}
