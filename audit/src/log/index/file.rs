//! The index file of a full segment: the length of its directory, the directory, then blocks of
//! sorted slots. It is never synced: every part has a checksum, and a file that fails one is rebuilt.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::fingerprint::{Fingerprint, FingerprintKey};
use super::memory::{OpenIndex, Slot};
use crate::fs::File;
use crate::log::segment::directory::LogDirectory;
use crate::log::segment::frame;
use crate::{LogKey, Origin, Position, codec};

const FORMAT: u32 = 2;
pub(crate) const SLOT_BYTES: usize = 24;
/// A slot of format 1 ends in a 32-bit fingerprint without a key.
const FORMAT_1_SLOT_BYTES: usize = 16;
pub(crate) const BLOCK_SLOTS: usize = 256;

pub(crate) struct Directory {
    /// `None` in format 1, whose fingerprints are not used.
    pub key: Option<FingerprintKey>,
    pub origins: Vec<(Origin, Vec<Block>)>,
    pub layout: BlockLayout,
}

#[derive(Clone, Copy)]
pub(crate) struct BlockLayout {
    first_block_offset: u64,
    slot_bytes: usize,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Block {
    pub first: LogKey,
    pub last: LogKey,
    /// Counted in slots from the first block.
    start: u32,
    pub slot_count: u32,
    checksum: u32,
    #[serde(skip)]
    pub cached: Option<Box<[Slot]>>,
}

/// The bytes of an index. Each read gives `None` for any failure, as the remedy is to rebuild it.
#[derive(Clone)]
pub(crate) enum IndexFile {
    Stored(Arc<dyn File>),
    InMemory(Arc<Vec<u8>>),
}

impl IndexFile {
    pub fn open(log_directory: &LogDirectory, segment: Position) -> Option<Self> {
        log_directory.fs.open(&log_directory.index_path(segment)).ok().map(Self::Stored)
    }

    fn read_at(&self, offset: u64, length: usize) -> Option<Vec<u8>> {
        match self {
            Self::InMemory(bytes) => Some(bytes.get(offset as usize..)?.get(..length)?.to_vec()),
            Self::Stored(file) => {
                let mut bytes = vec![0; length];
                file.read_at(&mut bytes, offset).ok()?;
                Some(bytes)
            }
        }
    }

    /// The encoded directory, with its checksum.
    pub fn read_directory(&self) -> Option<Vec<u8>> {
        let length = u32::from_le_bytes(*self.read_at(0, size_of::<u32>())?.first_chunk()?);
        if let Self::Stored(file) = self
            && u64::from(length) > file.size().ok()?
        {
            return None;
        }
        self.read_at(size_of::<u32>() as u64, length as usize)
    }

    pub fn read_block(&self, block: &Block, layout: BlockLayout) -> Option<Box<[Slot]>> {
        let BlockLayout { first_block_offset, slot_bytes } = layout;
        let offset = first_block_offset + u64::from(block.start) * slot_bytes as u64;
        let slot_count = (block.slot_count as usize).min(BLOCK_SLOTS);
        let bytes = self.read_at(offset, slot_count * slot_bytes)?;
        if crc32fast::hash(&bytes) != block.checksum {
            return None;
        }
        bytes.chunks(slot_bytes).map(decode_slot).collect()
    }
}

fn decode_slot(bytes: &[u8]) -> Option<Slot> {
    let (log_key, rest) = bytes.split_first_chunk()?;
    let (offset, fingerprint) = rest.split_first_chunk()?;
    Some(Slot {
        log_key: LogKey(u64::from_le_bytes(*log_key)),
        offset: u32::from_le_bytes(*offset),
        fingerprint: Fingerprint::try_from(fingerprint).unwrap_or_default(),
    })
}

/// The segment's `salt` ties the index to that file, and not to one that a rewrite has replaced.
pub(crate) fn decode_directory(bytes: &[u8], salt: u32) -> Option<Directory> {
    let mut fields = frame::strip_checksum(bytes, salt)?;
    let (key, slot_bytes) = match codec::take(&mut fields)? {
        1 => (None, FORMAT_1_SLOT_BYTES),
        FORMAT => (Some(codec::take(&mut fields)?), SLOT_BYTES),
        _ => return None,
    };
    let first_block_offset = (size_of::<u32>() + bytes.len()) as u64;
    let layout = BlockLayout { first_block_offset, slot_bytes };
    Some(Directory { key, origins: codec::decode(fields)?, layout })
}

/// Drains `index` into the bytes of its file.
pub(crate) fn encode(index: &mut OpenIndex, salt: u32) -> Vec<u8> {
    let mut blocks = Vec::new();
    let mut add_block = |slots: &[Slot]| {
        let start = blocks.len();
        for slot in slots {
            blocks.extend(slot.log_key.0.to_le_bytes());
            blocks.extend(slot.offset.to_le_bytes());
            blocks.extend(slot.fingerprint);
        }
        Block {
            first: slots[0].log_key,
            last: slots[slots.len() - 1].log_key,
            start: (start / SLOT_BYTES) as u32,
            slot_count: slots.len() as u32,
            checksum: crc32fast::hash(&blocks[start..]),
            cached: None,
        }
    };
    let origins: Vec<(Origin, Vec<Block>)> = (index.drain_sorted())
        .map(|(origin, slots)| (origin, slots.chunks(BLOCK_SLOTS).map(&mut add_block).collect()))
        .collect();

    let mut directory = Vec::new();
    frame::append_checked(&mut directory, &(FORMAT, index.fingerprinter.key, origins), salt);
    let length = (directory.len() as u32).to_le_bytes();
    blocks.splice(..0, length.into_iter().chain(directory));
    blocks
}

pub(crate) fn save(
    log_directory: &LogDirectory,
    segment: Position,
    bytes: &[u8],
) -> io::Result<()> {
    log_directory.fs.create(&log_directory.index_path(segment))?.write_at(bytes, 0)
}
