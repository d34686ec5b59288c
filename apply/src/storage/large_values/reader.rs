//! Reading value files, and replacing references by their values.

use std::io::ErrorKind;

use applyonce_audit::fs::File;
use applyonce_audit::{TransactionRef, Value, split_outcomes};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_128};

use super::VALUE_CHUNK_BYTES;
use super::files::{ValueFiles, ValuePin};
use super::transactions::replace_transaction_values;
use crate::error::{Error, Result};
use crate::merge::{Row, StoredOperand};
use crate::model::ValueReference;
use crate::storage::IoContext;

impl ValueFiles {
    fn open_file(&self, reference: &ValueReference) -> Result<Box<dyn File>> {
        let path = self.get_path(reference.id);
        let file = match self.fs.open_read_only(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(Error::ValueUnavailable(path.into()));
            }
            file => file.with_path("open", &path)?,
        };
        if file.size().with_path("get the size of", &path)? != reference.size_bytes {
            return Err(self.build_damage_error(reference));
        }
        Ok(file)
    }

    fn build_damage_error(&self, reference: &ValueReference) -> Error {
        Error::DamagedValue(self.get_path(reference.id).into())
    }

    /// Reads a whole value, and verifies its checksum.
    pub fn load(&self, reference: &ValueReference) -> Result<Value<'static>> {
        let file = self.open_file(reference)?;
        let mut content = vec![0; reference.size_bytes as usize];
        file.read_at(&mut content, 0).with_path("read", &self.get_path(reference.id))?;
        if xxh3_128(&content) != reference.checksum {
            return Err(self.build_damage_error(reference));
        }
        if !reference.is_json {
            return Ok(content.into());
        }
        let text = String::from_utf8(content).map_err(|_| self.build_damage_error(reference))?;
        Ok(Value::Json(text.into()))
    }

    /// The value that `value` refers to, if it is a reference.
    pub fn resolve(&self, value: &Value) -> Result<Option<Value<'static>>> {
        ValueReference::from_value(value).map(|reference| self.load(&reference)).transpose()
    }

    /// The row with its values inline, if it has any reference.
    pub fn resolve_row(&self, row: &[u8]) -> Result<Option<Vec<u8>>> {
        if !self.is_used() {
            return Ok(None);
        }
        Row::decode(Some(row))?.replace_values(&mut |value: &Value| self.resolve(value))
    }

    /// The operand row with its value inline, if that is a reference.
    pub fn resolve_operand(&self, row: &[u8]) -> Result<Option<Vec<u8>>> {
        let resolved =
            StoredOperand::decode(row)?.replace_value(&mut |value: &Value| self.resolve(value))?;
        Ok(resolved.map(|operand| operand.encode()))
    }

    /// The encoding of `transaction` with its values inline, if it has any reference.
    pub fn resolve_transaction(&self, transaction: &TransactionRef) -> Result<Option<Vec<u8>>> {
        if !self.is_used() {
            return Ok(None);
        }
        replace_transaction_values(transaction, |_| true, &mut |value: &Value| self.resolve(value))
    }

    /// As [`resolve_transaction`](Self::resolve_transaction), for a log entry with its trailer.
    #[inline]
    pub fn resolve_entry(&self, entry: &[u8]) -> Result<Option<Vec<u8>>> {
        if !self.is_used() {
            return Ok(None);
        }
        let (encoded, _) = split_outcomes(entry);
        let mut resolved = self.resolve_transaction(&TransactionRef::decode(encoded)?)?;
        if let Some(resolved) = &mut resolved {
            resolved.extend_from_slice(&entry[encoded.len()..]);
        }
        Ok(resolved)
    }
}

/// Reads a value in chunks. It opens the file for each, since an idle reader would otherwise keep
/// the blocks of a purged value on disk.
pub struct FileReader {
    pin: ValuePin,
    offset: u64,
    hasher: Box<Xxh3Default>,
}

impl FileReader {
    pub fn new(pin: ValuePin) -> Self {
        Self { pin, offset: 0, hasher: Box::default() }
    }

    /// Replaces `chunk` by the next one, and returns whether there was one. The last chunk is
    /// returned only if the checksum of the whole value matches. After an error `chunk` is empty.
    pub fn read_chunk(&mut self, chunk: &mut Vec<u8>) -> Result<bool> {
        let remaining_bytes = self.pin.reference.size_bytes - self.offset;
        chunk.resize(remaining_bytes.min(VALUE_CHUNK_BYTES as u64) as usize, 0);
        if chunk.is_empty() {
            return Ok(false);
        }
        self.fill_chunk(chunk).inspect_err(|_| chunk.clear())?;
        Ok(true)
    }

    fn fill_chunk(&mut self, chunk: &mut [u8]) -> Result<()> {
        let ValuePin { files, reference } = &self.pin;
        let file = files.open_file(reference)?;
        file.read_at(chunk, self.offset).with_path("read", &files.get_path(reference.id))?;
        let mut hasher = self.hasher.clone();
        hasher.update(chunk);
        let end = self.offset + chunk.len() as u64;
        if end == reference.size_bytes && hasher.digest128() != reference.checksum {
            return Err(files.build_damage_error(reference));
        }
        self.hasher = hasher;
        self.offset = end;
        Ok(())
    }
}
