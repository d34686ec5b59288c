//! The hashes that members exchange and store. Changing one changes the protocol.

use applyonce::integration::codec;
use serde::Serialize;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed, xxh3_128};

/// Hashes the encoding of `value`.
pub fn hash_value(value: &impl Serialize) -> u128 {
    xxh3_128(&codec::encode(value))
}

pub fn hash_key(table: &str, key: &[u8]) -> u64 {
    xxh3_64_with_seed(key, xxh3_64(table.as_bytes()))
}
