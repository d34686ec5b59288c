//! A memtable's changes, stored contiguously and indexed by the hash of their key.
//!
//! A change is identified by its offset. It contains its key and value, so a read has one cache
//! miss in the index and one in the arena. It also has the offset of the previous change to its
//! key, so a reader that sees only the changes below some offset can skip the later ones.

use std::hash::BuildHasher;
use std::iter;

use foldhash::fast::RandomState;
use memmap2::MmapMut;

use super::anonymous_map;
use super::hash_index::HashIndex;
use crate::{Error, Result};

/// A flag for a superseded change, then the previous offset, the key length and the value length.
const HEADER_BYTES: usize = 1 + 3 * size_of::<u32>();
/// The previous offset of a key's first change, and the value length of a deletion.
const NONE: u32 = u32::MAX;
/// An estimate of the memory per key in the hash index and during a sort.
const KEY_OVERHEAD_BYTES: usize = 32;
/// An arena reserves its full capacity only once it outgrows this size.
const INITIAL_BYTES: usize = 1 << 20;

/// The new value of a changed key, or `None` if the key is deleted.
pub(super) type BufferedValue<'a> = Option<&'a [u8]>;

pub(super) struct ChangeArena {
    bytes: MmapMut,
    capacity_bytes: usize,
    end_offset: u32,
    /// The offset of the newest change to each key.
    index: HashIndex,
    hasher: RandomState,
}

pub(super) struct Change<'a> {
    pub is_superseded: bool,
    pub previous_offset: Option<u32>,
    pub key: &'a [u8],
    pub value: BufferedValue<'a>,
}

impl ChangeArena {
    pub fn new(capacity_bytes: usize) -> Result<Self> {
        Ok(Self {
            bytes: anonymous_map::allocate_zeroed(capacity_bytes.min(INITIAL_BYTES))?,
            capacity_bytes,
            end_offset: 0,
            index: HashIndex::new()?,
            hasher: RandomState::default(),
        })
    }

    /// The offset of the next change.
    pub fn end_offset(&self) -> u32 {
        self.end_offset
    }

    pub fn size_bytes(&self) -> usize {
        self.end_offset as usize + self.index.len() * KEY_OVERHEAD_BYTES
    }

    #[inline]
    pub fn read_change(&self, offset: u32) -> Change<'_> {
        debug_assert!(offset < self.end_offset);
        let (header, body) = self.bytes[offset as usize..].split_at(HEADER_BYTES);
        let read_word = |index: usize| u32::from_ne_bytes(header[1..].as_chunks().0[index]);
        let previous_offset = read_word(0);
        let key_bytes = read_word(1);
        let value_bytes = read_word(2);
        let (key, after_key) = body.split_at(key_bytes as usize);
        Change {
            is_superseded: header[0] != 0,
            previous_offset: (previous_offset != NONE).then_some(previous_offset),
            key,
            value: (value_bytes != NONE).then(|| &after_key[..value_bytes as usize]),
        }
    }

    /// Iterates over the changes from `start_offset` on, each with its offset.
    pub fn iter_from(&self, start_offset: u32) -> impl Iterator<Item = (u32, Change<'_>)> {
        let mut next_offset = start_offset;
        iter::from_fn(move || {
            let offset = next_offset;
            if offset >= self.end_offset {
                return None;
            }
            let change = self.read_change(offset);
            next_offset += compute_change_bytes(change.key, change.value) as u32;
            Some((offset, change))
        })
    }

    /// The value in the newest change to `key` below the offset `visible_end`, if there is one.
    pub fn get(&self, key: &[u8], visible_end: u32) -> Option<BufferedValue<'_>> {
        let mut offset = self.find_newest(self.hash_key(key), key)?;
        while offset >= visible_end {
            offset = self.read_change(offset).previous_offset?;
        }
        Some(self.read_change(offset).value)
    }

    /// As [`get`](Self::get), for the key whose first change is at `first_offset`.
    pub fn get_row(
        &self,
        first_offset: u32,
        visible_end: u32,
    ) -> Option<(&[u8], BufferedValue<'_>)> {
        if first_offset >= visible_end {
            return None;
        }
        let Change { is_superseded, key, value, .. } = self.read_change(first_offset);
        let value = if is_superseded { self.get(key, visible_end)? } else { value };
        Some((key, value))
    }

    fn hash_key(&self, key: &[u8]) -> u32 {
        self.hasher.hash_one(key) as u32
    }

    fn find_newest(&self, hash: u32, key: &[u8]) -> Option<u32> {
        self.index.find(hash, |offset| self.read_change(offset).key == key)
    }

    fn set_superseded(&mut self, offset: u32, is_superseded: bool) {
        self.bytes[offset as usize] = is_superseded.into();
    }

    /// Appends a change. An error leaves the arena unchanged.
    pub fn push(&mut self, key: &[u8], value: BufferedValue) -> Result<()> {
        let offset = self.end_offset;
        let end_offset = offset as usize + compute_change_bytes(key, value);
        if end_offset >= NONE as usize {
            return Err(Error::CommitTooLarge);
        }
        if end_offset > self.bytes.len() {
            self.grow(end_offset)?;
        }
        let hash = self.hash_key(key);
        let previous_offset = self.find_newest(hash, key);
        match previous_offset {
            Some(previous_offset) => {
                self.index.replace(hash, previous_offset, offset);
                self.set_superseded(previous_offset, true);
            }
            None => self.index.insert(hash, offset)?,
        }
        let (header, body) = self.bytes[offset as usize..end_offset].split_at_mut(HEADER_BYTES);
        let value_bytes = value.map_or(NONE, |value| value.len() as u32);
        let words = [previous_offset.unwrap_or(NONE), key.len() as u32, value_bytes];
        header[0] = 0;
        header[1..].copy_from_slice(words.map(u32::to_ne_bytes).as_flattened());
        body[..key.len()].copy_from_slice(key);
        body[key.len()..].copy_from_slice(value.unwrap_or_default());
        self.end_offset = end_offset as u32;
        Ok(())
    }

    /// Grows to the full capacity, or in small steps beyond it or if address space is scarce.
    fn grow(&mut self, required_bytes: usize) -> Result<()> {
        if required_bytes <= self.capacity_bytes
            && anonymous_map::grow_by_copying(&mut self.bytes, self.capacity_bytes).is_ok()
        {
            return Ok(());
        }
        anonymous_map::grow(&mut self.bytes, required_bytes + required_bytes / 8)
    }

    /// Removes the changes from `end_offset` on.
    pub fn truncate(&mut self, end_offset: u32) {
        let removed_offsets = Vec::from_iter(self.iter_from(end_offset).map(|(offset, _)| offset));
        for offset in removed_offsets.into_iter().rev() {
            let Change { key, previous_offset, .. } = self.read_change(offset);
            let hash = self.hash_key(key);
            match previous_offset {
                Some(previous_offset) => {
                    self.index.replace(hash, offset, previous_offset);
                    self.set_superseded(previous_offset, false);
                }
                None => self.index.remove(hash, offset),
            }
            self.end_offset = offset;
        }
    }

    /// Whether a large commit has made the arena grow beyond `capacity_bytes`.
    pub fn is_oversized(&self) -> bool {
        self.bytes.len() > self.capacity_bytes
    }

    /// Removes all changes, and keeps the memory.
    pub fn clear(&mut self) {
        self.index.clear();
        self.end_offset = 0;
    }
}

fn compute_change_bytes(key: &[u8], value: BufferedValue) -> usize {
    HEADER_BYTES + key.len() + value.map_or(0, <[u8]>::len)
}
