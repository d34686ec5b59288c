//! Key ranges and scan directions.

use std::cmp::Ordering;

/// The order of a scan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Ascending keys.
    Forward,
    /// Descending keys.
    Reverse,
}

impl Direction {
    /// Compares two keys in scan order.
    pub(crate) fn compare(self, left: &[u8], right: &[u8]) -> Ordering {
        match self {
            Self::Forward => left.cmp(right),
            Self::Reverse => right.cmp(left),
        }
    }
}

/// The keys from `start` (inclusive) to `end` (exclusive). The default is every key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyRange {
    /// The lowest key in the range; empty for no bound.
    pub start: Vec<u8>,
    /// The lowest key above the range, if there is one.
    pub end: Option<Vec<u8>>,
}

impl KeyRange {
    /// The keys that begin with `prefix`.
    pub fn prefix(prefix: &[u8]) -> Self {
        let end = prefix.iter().rposition(|&byte| byte != u8::MAX).map(|last_index| {
            let mut end = prefix[..=last_index].to_vec();
            end[last_index] += 1;
            end
        });
        Self { start: prefix.to_vec(), end }
    }

    /// Keeps only the keys at or above `key`.
    pub fn at_least(mut self, key: &[u8]) -> Self {
        if key > self.start.as_slice() {
            self.start = key.to_vec();
        }
        self
    }

    /// Keeps only the keys above `key`.
    pub fn above(self, key: &[u8]) -> Self {
        self.at_least(&compute_successor(key))
    }

    /// Keeps only the keys below `key`.
    pub fn below(mut self, key: &[u8]) -> Self {
        if self.end.as_deref().is_none_or(|end| key < end) {
            self.end = Some(key.to_vec());
        }
        self
    }

    /// Keeps only the keys at or below `key`.
    pub fn at_most(self, key: &[u8]) -> Self {
        self.below(&compute_successor(key))
    }

    /// Whether no key lies in the range.
    pub fn is_empty(&self) -> bool {
        self.end.as_ref().is_some_and(|end| *end <= self.start)
    }

    /// Whether `key` lies in the range.
    pub fn contains(&self, key: &[u8]) -> bool {
        self.start.as_slice() <= key && self.end.as_deref().is_none_or(|end| key < end)
    }
}

/// The lowest key above `key`.
fn compute_successor(key: &[u8]) -> Vec<u8> {
    [key, &[0]].concat()
}
