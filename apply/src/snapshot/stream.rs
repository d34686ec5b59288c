//! The bytes of a snapshot, a backup or a list of markers.
//!
//! A stream is a magic number, a format number and a sequence of blocks. Each block has a length,
//! the items, and a hash that is seeded with the previous block's. So a modified, missing or
//! reordered block is detected before it is used, and truncation is detected by the missing `End`
//! item.

use std::io;
use std::io::{Read, Write};

use applyonce_audit::{Limits, Position, Version, codec};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::{Error, Result};
use crate::storage::IoContext;

const MAGIC: [u8; 8] = *b"AONCESNP";
const FORMAT: u32 = 2;
const BLOCK_BYTES: usize = 256 << 10;
const LENGTH_BYTES: usize = 8;
const READ_OPERATION: &str = "read the snapshot, backup or marker list";
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Snapshot,
    Backup,
    Markers,
}

impl Kind {
    fn describe_write(self) -> &'static str {
        match self {
            Self::Snapshot => "write the snapshot",
            Self::Backup => "write the backup",
            Self::Markers => "write the marker list",
        }
    }
}

/// The first block.
#[derive(Clone, Serialize, Deserialize)]
pub struct StreamHeader {
    pub kind: Kind,
    pub node: String,
    pub engine: String,
    pub horizon: Option<Version>,
    pub highest_version: Version,
    /// Where a backup's log begins.
    pub first_position: Position,
}

#[derive(Serialize, Deserialize)]
pub enum Item<'a> {
    Row {
        #[serde(with = "serde_bytes")]
        key: &'a [u8],
        #[serde(with = "serde_bytes")]
        value: &'a [u8],
    },
    /// The next entry of a backup's log.
    Logged(#[serde(with = "serde_bytes")] &'a [u8]),
    /// This many local entries of the log, which a backup omits.
    Skipped(u8),
    End,
    /// The next bytes of the large values that the last row refers to.
    ValueChunk(#[serde(with = "serde_bytes")] &'a [u8]),
}

pub struct StreamWriter<W> {
    out: W,
    /// The description of the operation in I/O errors.
    operation: &'static str,
    /// The current block, which begins with space for its length.
    block: Vec<u8>,
    hash: u64,
}

impl<W: Write> StreamWriter<W> {
    pub fn new(mut out: W, header: &StreamHeader) -> Result<Self> {
        let operation = header.kind.describe_write();
        let prefix = [MAGIC.as_slice(), &FORMAT.to_le_bytes()].concat();
        out.write_all(&prefix).with_operation(operation)?;
        let mut writer = Self { out, operation, block: vec![0; LENGTH_BYTES], hash: 0 };
        codec::append(&mut writer.block, header);
        writer.end_block()?;
        Ok(writer)
    }

    pub fn push(&mut self, item: &Item) -> Result<()> {
        codec::append(&mut self.block, item);
        if self.block.len() >= BLOCK_BYTES { self.end_block() } else { Ok(()) }
    }

    /// Writes items for `count` omitted log entries.
    pub fn push_skipped(&mut self, mut count: u64) -> Result<()> {
        while count > 0 {
            let item_count = u8::try_from(count).unwrap_or(u8::MAX);
            self.push(&Item::Skipped(item_count))?;
            count -= u64::from(item_count);
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        codec::append(&mut self.block, &Item::End);
        self.end_block()?;
        Ok(self.out.flush().with_operation(self.operation)?)
    }

    fn end_block(&mut self) -> Result<()> {
        let length = (self.block.len() - LENGTH_BYTES) as u32;
        // With its complement, so that a damaged length is caught before that much is read.
        self.block[..LENGTH_BYTES]
            .copy_from_slice([length, !length].map(u32::to_le_bytes).as_flattened());
        self.hash = xxh3_64_with_seed(&self.block[LENGTH_BYTES..], self.hash);
        self.block.extend(self.hash.to_le_bytes());
        self.out.write_all(&self.block).with_operation(self.operation)?;
        self.block.truncate(LENGTH_BYTES);
        Ok(())
    }
}

pub struct StreamReader<R> {
    input: R,
    block: Vec<u8>,
    /// The offset of the next item in `block`.
    offset: usize,
    hash: u64,
}

impl<R: Read> StreamReader<R> {
    /// Reads no further than the stream goes, so `input` may carry more after it.
    pub fn new(input: R) -> Result<(Self, StreamHeader)> {
        let mut reader = Self { input, block: Vec::new(), offset: 0, hash: 0 };
        if reader.read_array()? != MAGIC {
            return Err(Error::BadStream("its magic number is wrong"));
        }
        match u32::from_le_bytes(reader.read_array()?) {
            1..=FORMAT => reader.read_block()?,
            format => return Err(Error::Format(format.into())),
        }
        let is_valid = |header: &StreamHeader| {
            header.highest_version.0 <= Limits::HIGHEST_NUMBER
                && header.horizon < Some(Version(Limits::HIGHEST_NUMBER))
        };
        let header = codec::decode(&reader.block)
            .filter(is_valid)
            .ok_or(Error::BadStream("its header is malformed"))?;
        reader.block.clear();
        Ok((reader, header))
    }

    pub fn read(&mut self) -> Result<Item<'_>> {
        while self.offset == self.block.len() {
            self.read_block()?;
        }
        let mut remaining = &self.block[self.offset..];
        let item = codec::take(&mut remaining).ok_or(Error::BadStream("an item is malformed"))?;
        self.offset = self.block.len() - remaining.len();
        Ok(item)
    }

    fn read_block(&mut self) -> Result<()> {
        let length = u32::from_le_bytes(self.read_array()?);
        if u32::from_le_bytes(self.read_array()?) != !length {
            return Err(Error::BadStream("a block's length is damaged"));
        }
        self.block.clear();
        self.offset = 0;
        // The buffer grows as bytes arrive, and not by what the length claims.
        let mut body = self.input.by_ref().take(length.into());
        body.read_to_end(&mut self.block).with_operation(READ_OPERATION)?;
        self.hash = xxh3_64_with_seed(&self.block, self.hash);
        let is_valid = u64::from_le_bytes(self.read_array()?) == self.hash;
        if is_valid { Ok(()) } else { Err(Error::BadStream("a block fails its checksum")) }
    }

    fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        match self.input.read_exact(&mut bytes) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Err(Error::BadStream("it is truncated"))
            }
            read => Ok(read.map(|()| bytes).with_operation(READ_OPERATION)?),
        }
    }
}
