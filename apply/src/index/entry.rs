//! The rows of an index. An entry's key is the index id, the record's sort key and the record's
//! key. Its value is the length of the sort key as stored.
//!
//! A sort key that would not fit in an engine's key is *abbreviated* to its first bytes and a hash.

use applyonce_audit::Limits;
use applyonce_engine::MAX_KEY_BYTES;
use xxhash_rust::xxh3::xxh3_128;

use super::catalog::{KEY_PREFIX_BYTES, StoredIndex};
use super::encoding::list_sort_keys;
use crate::error::{Error, Result};
use crate::record::Record;

/// The longest sort key that is stored whole.
pub const INLINE_BYTES: usize = 800;
const ABBREVIATED_BYTES: usize = INLINE_BYTES + size_of::<u128>();
const _: () = assert!(KEY_PREFIX_BYTES + ABBREVIATED_BYTES + Limits::KEY_BYTES <= MAX_KEY_BYTES);

/// One row of an index.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Entry {
    pub key: Vec<u8>,
    /// The length of the stored sort key.
    sort_key_bytes: u16,
}

/// The entries that `index` should have for `record`.
pub fn build_entries(index: &StoredIndex, record: &Record) -> Vec<Entry> {
    let sort_keys = list_sort_keys(&index.definition, record);
    sort_keys.iter().map(|sort_key| Entry::new(index, sort_key, record.key())).collect()
}

impl Entry {
    pub fn new(index: &StoredIndex, sort_key: &[u8], record_key: &[u8]) -> Self {
        let mut entry = Self::default();
        entry.assign(index, sort_key, record_key);
        entry
    }

    /// As [`new`](Self::new), and reuses the allocation.
    pub fn assign(&mut self, index: &StoredIndex, sort_key: &[u8], record_key: &[u8]) {
        self.key.clear();
        self.key.extend(index.get_key_prefix());
        if sort_key.len() <= INLINE_BYTES {
            self.key.extend_from_slice(sort_key);
        } else {
            self.key.extend_from_slice(&sort_key[..INLINE_BYTES]);
            self.key.extend(xxh3_128(sort_key).to_be_bytes());
        }
        self.sort_key_bytes = (self.key.len() - KEY_PREFIX_BYTES) as u16;
        self.key.extend_from_slice(record_key);
    }

    pub fn decode(key: &[u8], value: &[u8]) -> Result<Self> {
        let damaged = || Error::DamagedRow("index entry");
        let sort_key_bytes = u16::from_be_bytes(value.try_into().map_err(|_| damaged())?);
        let record_key = key.get(KEY_PREFIX_BYTES + usize::from(sort_key_bytes)..);
        let is_valid = matches!(sort_key_bytes.into(), 1..=INLINE_BYTES | ABBREVIATED_BYTES)
            && record_key.is_some_and(|record_key| Limits::check_key(record_key).is_ok());
        if is_valid { Ok(Self { key: key.into(), sort_key_bytes }) } else { Err(damaged()) }
    }

    pub fn encode_value(&self) -> [u8; 2] {
        self.sort_key_bytes.to_be_bytes()
    }

    /// The entry as a scan position. It has no index id, so it stays valid across a rebuild and on
    /// another replica.
    pub fn encode_position(&self) -> Vec<u8> {
        [&self.encode_value(), &self.key[KEY_PREFIX_BYTES..]].concat()
    }

    pub fn decode_position(index: &StoredIndex, position: &[u8]) -> Result<Self> {
        let (value, suffix) = position.split_at_checked(2).unwrap_or_default();
        Self::decode(&index.build_key(suffix), value).map_err(|_| {
            index.definition.build_error("the position is not one that a scan has returned")
        })
    }

    pub fn is_abbreviated(&self) -> bool {
        usize::from(self.sort_key_bytes) > INLINE_BYTES
    }

    /// The part of the key that the entries of equal values share.
    pub fn get_value_prefix(&self) -> &[u8] {
        &self.key[..KEY_PREFIX_BYTES + usize::from(self.sort_key_bytes)]
    }

    pub fn get_record_key(&self) -> &[u8] {
        &self.key[self.get_value_prefix().len()..]
    }
}
