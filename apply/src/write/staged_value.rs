//! Writing a value from a stream, before the commit that refers to it.

use std::io::{ErrorKind, Read};
use std::sync::Arc;
use std::{fmt, io};

use applyonce_audit::{Invalid, Value};

use crate::error::Result;
use crate::inner::StoreInner;
use crate::model::ValueReference;
use crate::storage::{IoContext, NewValue, VALUE_CHUNK_BYTES, ValueFiles, ValueWriter};

/// Bytes that are ready for [`Draft::set_staged`](crate::Draft::set_staged). Dropping it removes
/// them, as does the next open after a crash.
pub struct StagedValue {
    /// The bytes of a small value, or the reference to `file`.
    pub(super) value: Value<'static>,
    pub(super) file: Option<NewValue>,
}

impl StagedValue {
    pub(crate) fn from_reader(inner: &StoreInner, mut input: impl Read) -> Result<Self> {
        let mut stager = ValueStager::new(inner)?;
        let mut chunk = vec![0; VALUE_CHUNK_BYTES];
        loop {
            match input.read(&mut chunk) {
                Ok(0) => return stager.finish(),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => stager.append(&chunk[..result.with_operation("read the value")?])?,
            }
        }
    }

    /// Reads the bytes back into memory, and removes them from the store's directory.
    ///
    /// # Errors
    ///
    /// As [`Record::try_fields`](crate::Record::try_fields).
    pub fn into_value(self) -> Result<Value<'static>> {
        let Some(file) = &self.file else { return Ok(self.value) };
        Ok(file.files.resolve(&self.value)?.unwrap_or(self.value))
    }

    /// The number of bytes.
    pub fn size_bytes(&self) -> u64 {
        match ValueReference::from_value(&self.value) {
            Some(reference) => reference.size_bytes,
            None => self.value.as_bytes().unwrap_or_default().len() as u64,
        }
    }
}

impl fmt::Debug for StagedValue {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("StagedValue").field("size_bytes", &self.size_bytes()).finish()
    }
}

/// Builds a [`StagedValue`] from chunks, for a source that does not implement [`Read`]. Dropping it
/// removes what it has written.
pub struct ValueStager {
    files: Arc<ValueFiles>,
    threshold_bytes: usize,
    limit_bytes: usize,
    size_bytes: usize,
    /// The value, until it is known to be large.
    prefix: Vec<u8>,
    writer: Option<ValueWriter>,
    /// The first error, after which the value is incomplete.
    result: Result<()>,
}

impl ValueStager {
    pub(crate) fn new(inner: &StoreInner) -> Result<Self> {
        inner.check_open()?;
        inner.directory.locked.check_writable()?;
        let limits = inner.settings.limits;
        Ok(Self {
            files: Arc::clone(&inner.node.values),
            threshold_bytes: inner.settings.large_value_bytes,
            limit_bytes: limits.value_bytes.min(limits.transaction_bytes).min(1 << 30),
            size_bytes: 0,
            prefix: Vec::new(),
            writer: None,
            result: Ok(()),
        })
    }

    /// Appends `bytes` to the value. It blocks on the file system.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) once the value exceeds the limits, or an I/O
    /// error. Every later call returns the same error.
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.result.clone()?;
        self.result = self.write_chunk(bytes);
        if self.result.is_err() {
            self.writer = None;
        }
        self.result.clone()
    }

    fn write_chunk(&mut self, bytes: &[u8]) -> Result<()> {
        self.size_bytes = self.size_bytes.saturating_add(bytes.len());
        if self.size_bytes > self.limit_bytes {
            let (bytes, limit) = (self.size_bytes, self.limit_bytes);
            return Err(Invalid::TooLong { what: "value so far", bytes, limit }.into());
        }
        if self.size_bytes < self.threshold_bytes {
            self.prefix.extend_from_slice(bytes);
            return Ok(());
        }
        let writer = match &mut self.writer {
            Some(writer) => writer,
            None => {
                let mut writer = ValueWriter::create(&self.files, self.files.generate_id(), false)?;
                writer.append(&std::mem::take(&mut self.prefix))?;
                self.writer.insert(writer)
            }
        };
        writer.append(bytes)
    }

    /// Ends the value, and syncs it.
    ///
    /// # Errors
    ///
    /// The error of an earlier [`append`](Self::append), or an I/O error.
    pub fn finish(self) -> Result<StagedValue> {
        self.result?;
        let Some(writer) = self.writer else {
            return Ok(StagedValue { value: self.prefix.into(), file: None });
        };
        let value = writer.get_reference().to_value();
        let file = writer.finish_synced()?;
        self.files.sync_directory()?;
        Ok(StagedValue { value, file: Some(file) })
    }
}

impl io::Write for ValueStager {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.append(bytes).map_err(io::Error::other)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl fmt::Debug for ValueStager {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("ValueStager").field("size_bytes", &self.size_bytes).finish_non_exhaustive()
    }
}
