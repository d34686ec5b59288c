//! Reading one value as a stream.

use std::io::{BufRead, Read};
use std::{fmt, io};

use applyonce_audit::Value;
use xxhash_rust::xxh3::xxh3_128;

use crate::model::get_content;
use crate::storage::{FileReader, ValuePin};

/// The content of one field, from [`Record::open_field`](crate::Record::open_field).
///
/// A large value is read from its file in chunks of 256 KiB, and is not collected while the reader
/// exists. Its checksum is verified before the last chunk is returned, so only a stream that ends
/// without an error is known to be intact. The [`io::Error`] of a failed read wraps an
/// [`Error`](crate::Error).
pub struct ValueReader {
    /// `None` for an inline value, which is all in `chunk`.
    file: Option<FileReader>,
    chunk: Vec<u8>,
    chunk_offset: usize,
    is_json: bool,
    size_bytes: u64,
    checksum: u128,
}

impl ValueReader {
    pub(super) fn from_file(pin: ValuePin) -> Self {
        let reference = pin.reference;
        Self {
            file: Some(FileReader::new(pin)),
            chunk: Vec::new(),
            chunk_offset: 0,
            is_json: reference.is_json,
            size_bytes: reference.size_bytes,
            checksum: reference.checksum,
        }
    }

    pub(super) fn from_inline(value: &Value) -> Self {
        let chunk = match value {
            Value::Int(number) => number.to_string().into_bytes(),
            value => get_content(value).unwrap_or_default().to_vec(),
        };
        Self {
            file: None,
            chunk_offset: 0,
            is_json: value.as_bytes().is_none(),
            size_bytes: chunk.len() as u64,
            checksum: xxh3_128(&chunk),
            chunk,
        }
    }

    /// The length of the whole stream.
    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// Whether the stream is JSON text, because the value is not [bytes](Value::Bytes).
    pub fn is_json(&self) -> bool {
        self.is_json
    }

    /// The XXH3-128 of the whole stream, which is known without reading it.
    pub fn checksum(&self) -> u128 {
        self.checksum
    }
}

impl BufRead for ValueReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.chunk_offset == self.chunk.len()
            && let Some(file) = &mut self.file
        {
            self.chunk_offset = 0;
            file.read_chunk(&mut self.chunk).map_err(io::Error::other)?;
        }
        Ok(&self.chunk[self.chunk_offset..])
    }

    fn consume(&mut self, byte_count: usize) {
        self.chunk_offset = self.chunk.len().min(self.chunk_offset.saturating_add(byte_count));
    }
}

impl Read for ValueReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let byte_count = self.fill_buf()?.read(buffer)?;
        self.consume(byte_count);
        Ok(byte_count)
    }
}

impl fmt::Debug for ValueReader {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("ValueReader").field("size_bytes", &self.size_bytes).finish_non_exhaustive()
    }
}
