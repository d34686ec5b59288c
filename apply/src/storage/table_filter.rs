//! A small, approximate set of tables.

use serde::{Deserialize, Serialize};

use super::keys;

/// A set of tables as a 64-bit Bloom filter, by the keys of their records.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct TableFilter(u64);

impl TableFilter {
    fn get_bit(record: &[u8]) -> u64 {
        1 << (xxhash_rust::xxh3::xxh3_64(keys::get_table_tombstone_key(record)) % 64)
    }

    pub fn insert(&mut self, record: &[u8]) {
        self.0 |= Self::get_bit(record);
    }

    #[inline]
    pub fn may_contain(self, record: &[u8]) -> bool {
        self.0 != 0 && self.0 & Self::get_bit(record) != 0
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn extend(&mut self, other: Self) {
        self.0 |= other.0;
    }
}
