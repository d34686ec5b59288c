//! Moving the large values of a commit to files, and staging their owner rows.

use std::sync::Arc;

use applyonce_audit::{Fields, FieldsRef, Position, TransactionRef, Value};
use foldhash::HashSet;

use super::files::ValueFiles;
use super::logged_bytes::LoggedValueBytes;
use super::owners::ValueOwner;
use super::transactions::{for_each_value, replace_transaction_values};
use super::writer::{NewValue, ValueWriter};
use crate::error::Result;
use crate::merge::{Row, replace_field_values};
use crate::model::{ValueId, ValueReference, get_content};
use crate::storage::{Journal, Keyspace};

/// Writes the value files of the current commit, and removes them if it fails.
pub struct ValueSeparator {
    files: Arc<ValueFiles>,
    /// A value of at least this size is large.
    threshold_bytes: usize,
    new_values: Vec<NewValue>,
    /// Those of `new_values` that have an owner row.
    owned_ids: HashSet<ValueId>,
}

impl ValueSeparator {
    pub fn new(files: Arc<ValueFiles>, threshold_bytes: usize) -> Self {
        Self { files, threshold_bytes, new_values: Vec::new(), owned_ids: HashSet::default() }
    }

    /// Whether an encoding of this size can contain a large value.
    #[inline]
    pub fn may_contain_large_value(&self, size_bytes: usize) -> bool {
        size_bytes >= self.threshold_bytes
    }

    #[inline]
    pub fn has_new_values(&self) -> bool {
        !self.new_values.is_empty()
    }

    /// Adds files that were written before the commit began.
    pub fn add_values(&mut self, values: Vec<NewValue>) {
        self.new_values.extend(values);
    }

    /// Writes `value` to a file if it is large, and returns the reference.
    fn write_value(&mut self, value: &Value) -> Result<Option<ValueReference>> {
        let Some(content) = get_content(value) else { return Ok(None) };
        if content.len() < self.threshold_bytes {
            return Ok(None);
        }
        let is_json = matches!(value, Value::Json(_));
        let mut writer = ValueWriter::create(&self.files, self.files.generate_id(), is_json)?;
        writer.append(content)?;
        let reference = writer.get_reference();
        self.new_values.push(writer.finish_queued());
        Ok(Some(reference))
    }

    /// The encoding of `transaction` with references in the writes whose index `is_selected`
    /// accepts, if they have large values. [`stage_owners`](Self::stage_owners) must follow.
    pub fn separate_transaction(
        &mut self,
        transaction: &TransactionRef,
        is_selected: impl Fn(usize) -> bool,
    ) -> Result<Option<Vec<u8>>> {
        replace_transaction_values(transaction, is_selected, &mut |value: &Value| {
            Ok(self.write_value(value)?.map(ValueReference::to_value))
        })
    }

    /// Stages the owner rows of the references in `logged`, the transaction that the log gets at
    /// `position`. Returns the size of their values.
    pub fn stage_owners(
        &mut self,
        journal: &mut Journal,
        logged: &[u8],
        position: Position,
    ) -> Result<u64> {
        let transaction = TransactionRef::decode(logged)?;
        let mut total_bytes = 0;
        for (index, write) in transaction.writes.iter().enumerate() {
            let mut references = Vec::new();
            for_each_value(write.op, |value, is_operand| {
                references.extend(ValueReference::from_value(value).zip(Some(is_operand)));
            });
            for (reference, is_operand) in references {
                let record = Keyspace::Records.build_key(write.table, write.key);
                let owner = ValueOwner {
                    position: Some(position),
                    operand: is_operand.then(|| transaction.stamp(index).into()),
                    ..ValueOwner::new(&record)
                };
                owner.stage_row(journal, reference.id)?;
                self.owned_ids.insert(reference.id);
                total_bytes += reference.size_bytes;
            }
        }
        LoggedValueBytes::record_entry(journal, position, total_bytes)?;
        Ok(total_bytes)
    }

    /// The encoding of `row`, the row of `record`, with references for its large inline values, if
    /// it has any. Replay cannot derive that row, so the caller must set it through `journal`.
    pub fn separate_row(
        &mut self,
        journal: &mut Journal,
        record: &[u8],
        row: &Row,
    ) -> Result<Option<Vec<u8>>> {
        row.replace_values(&mut |value: &Value| self.separate_value(journal, record, value))
    }

    /// As [`separate_row`](Self::separate_row), for `fields` that will be part of that row.
    pub fn separate_fields(
        &mut self,
        journal: &mut Journal,
        record: &[u8],
        fields: FieldsRef,
    ) -> Result<Option<Fields>> {
        replace_field_values(fields, &mut |value: &Value| {
            self.separate_value(journal, record, value)
        })
    }

    fn separate_value(
        &mut self,
        journal: &mut Journal,
        record: &[u8],
        value: &Value,
    ) -> Result<Option<Value<'static>>> {
        let Some(reference) = self.write_value(value)? else { return Ok(None) };
        ValueOwner::new(record).stage_row(journal, reference.id)?;
        self.owned_ids.insert(reference.id);
        Ok(Some(reference.to_value()))
    }

    /// Ends the commit. The new files are removed, except those with an owner row if the commit
    /// `may_be_durable`.
    #[inline]
    pub fn finish_commit(&mut self, may_be_durable: bool) {
        if !self.has_new_values() {
            return;
        }
        for value in self.new_values.drain(..) {
            if may_be_durable && self.owned_ids.contains(&value.id()) {
                value.keep();
            }
        }
        self.owned_ids.clear();
    }
}
