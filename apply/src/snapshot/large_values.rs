//! Large values in a stream. A record or operand row keeps its references, and the chunks of their
//! values follow it. So a loader knows which values a marker covers before their bytes arrive.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::Arc;

use applyonce_audit::{Limits, Value};
use applyonce_engine::Rows;

use super::stream::{Item, StreamWriter};
use crate::error::{Error, Result};
use crate::merge::{Row, StoredOperand};
use crate::model::{ValueId, ValueReference};
use crate::storage::{
    FileReader, Journal, Keyspace, OperandKey, ValueFiles, ValueOwner, ValueWriter,
};

const MALFORMED: Error = Error::BadStream("a large value does not match its row");

/// The distinct references in the row under `key`, in the order of their values in a stream.
fn list_references(key: &[u8], row: &[u8]) -> Result<Vec<ValueReference>> {
    if Keyspace::Records.contains_key(key) {
        Ok(Row::decode(Some(row))?.list_references())
    } else if Keyspace::Operands.contains_key(key) {
        Ok(StoredOperand::decode(row)?.get_reference().into_iter().collect())
    } else {
        Ok(Vec::new())
    }
}

/// Writes a row, and the values that it refers to.
pub fn push_row(
    stream: &mut StreamWriter<impl Write>,
    files: &Arc<ValueFiles>,
    key: &[u8],
    row: &[u8],
) -> Result<()> {
    stream.push(&Item::Row { key, value: row })?;
    if !files.is_used() {
        return Ok(());
    }
    let mut chunk = Vec::new();
    for reference in list_references(key, row)? {
        let mut reader = FileReader::new(files.pin(reference));
        while reader.read_chunk(&mut chunk)? {
            stream.push(&Item::ValueChunk(&chunk))?;
        }
    }
    Ok(())
}

/// Writes the values of a stream to files, under ids of this store.
pub struct ValueReceiver {
    files: Arc<ValueFiles>,
    /// The values of the last row that have yet to end, and whether each is stored.
    expected: VecDeque<(ValueReference, bool)>,
    /// How much of the first has arrived.
    received_bytes: u64,
    writer: Option<ValueWriter>,
}

impl ValueReceiver {
    pub fn new(files: &Arc<ValueFiles>) -> Self {
        Self {
            files: Arc::clone(files),
            expected: VecDeque::new(),
            received_bytes: 0,
            writer: None,
        }
    }

    /// Begins a row. Returns it with new ids in its references, if it has any.
    pub fn assign_ids(&mut self, key: &[u8], row: &[u8]) -> Result<Option<Vec<u8>>> {
        self.check_complete()?;
        let references = list_references(key, row)?;
        if references.is_empty() {
            return Ok(None);
        }
        let new_ids: Vec<ValueId> = references.iter().map(|_| self.files.generate_id()).collect();
        for (reference, &id) in references.iter().zip(&new_ids) {
            self.expected.push_back((ValueReference { id, ..*reference }, false));
        }
        let replace = &mut |value: &Value| {
            let Some(reference) = ValueReference::from_value(value) else { return Ok(None) };
            let index = references.binary_search_by_key(&reference.id.0, |listed| listed.id.0);
            let index = index.ok().filter(|index| references[*index] == reference);
            let id = new_ids[index.ok_or(MALFORMED)?];
            Ok(Some(ValueReference { id, ..reference }.to_value()))
        };
        if Keyspace::Records.contains_key(key) {
            return Row::decode(Some(row))?.replace_values(replace);
        }
        Ok(StoredOperand::decode(row)?.replace_value(replace)?.map(|operand| operand.encode()))
    }

    /// Stages an owner row for each value that the row under `key` has kept once it is loaded. The
    /// chunks of the others are discarded.
    pub fn stage_owners(&mut self, journal: &mut Journal, key: &[u8]) -> Result<()> {
        if self.expected.is_empty() {
            return Ok(());
        }
        let Some(row) = journal.buffer.get(key)? else { return Ok(()) };
        let kept = list_references(key, &row)?;
        let mut owner = ValueOwner::new(key);
        if Keyspace::Operands.contains_key(key) {
            let OperandKey { record, stamp, .. } = OperandKey::parse(key)?;
            owner = ValueOwner { operand: Some(stamp), ..ValueOwner::new(record) };
        }
        for (reference, is_stored) in &mut self.expected {
            *is_stored = kept.binary_search_by_key(&reference.id.0, |kept| kept.id.0).is_ok();
            if *is_stored {
                owner.stage_row(journal, reference.id)?;
            }
        }
        Ok(())
    }

    pub fn receive_chunk(&mut self, chunk: &[u8]) -> Result<()> {
        let &(reference, is_stored) = self.expected.front().ok_or(MALFORMED)?;
        self.received_bytes += chunk.len() as u64;
        if self.received_bytes > reference.size_bytes {
            return Err(MALFORMED);
        }
        if is_stored && self.writer.is_none() {
            // If the staging engine is not switched to, the file has no owner row.
            self.files.request_orphan_sweep();
            self.writer = Some(ValueWriter::create(&self.files, reference.id, reference.is_json)?);
        }
        if let Some(writer) = &mut self.writer {
            writer.append(chunk)?;
        }
        if self.received_bytes == reference.size_bytes {
            self.expected.pop_front();
            self.received_bytes = 0;
            self.finish_value(&reference)?;
        }
        Ok(())
    }

    fn finish_value(&mut self, reference: &ValueReference) -> Result<()> {
        let Some(writer) = self.writer.take() else { return Ok(()) };
        if writer.get_reference() != *reference {
            return Err(MALFORMED);
        }
        let value = writer.finish_synced()?;
        if reference.is_json {
            let text = match self.files.load(reference) {
                Err(Error::DamagedValue(_)) => return Err(MALFORMED),
                text => text?,
            };
            let limits = Limits { value_bytes: usize::MAX, ..Limits::default() };
            limits.check_value(&text).map_err(|_| MALFORMED)?;
        }
        value.keep();
        Ok(())
    }

    fn check_complete(&self) -> Result<()> {
        if self.expected.is_empty() { Ok(()) } else { Err(MALFORMED) }
    }

    /// Makes the names of the files durable, at the end of the stream.
    pub fn finish(&self) -> Result<()> {
        self.check_complete()?;
        if self.files.is_used() {
            self.files.sync_directory()?;
        }
        Ok(())
    }
}
