//! The saved progress of an import.

use applyonce::Transaction;
use xxhash_rust::xxh3::xxh3_64_with_seed;

/// An import's progress. The hash of all lines so far prevents a later run from skipping the lines
/// of a different input.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Mark {
    pub line_count: u64,
    hash: u64,
}

impl Mark {
    pub fn advance(self, line: &Transaction) -> Self {
        Self {
            line_count: self.line_count + 1,
            hash: xxh3_64_with_seed(line.as_bytes(), self.hash),
        }
    }

    pub fn encode(self) -> Vec<u8> {
        [self.line_count, self.hash].map(u64::to_le_bytes).concat()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[line_count, hash], []) = bytes.as_chunks() else { return None };
        Some(Self { line_count: u64::from_le_bytes(line_count), hash: u64::from_le_bytes(hash) })
    }
}
