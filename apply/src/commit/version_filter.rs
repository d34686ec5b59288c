//! A filter that shows, without a read, that a write is newer than every other write to its key.

use std::hash::BuildHasher;

use applyonce_audit::Version;
use foldhash::fast::RandomState;

/// 1 MiB. A write that arrives 10,000 writes late still has a 90% chance of needing no read.
const BUCKET_COUNT: usize = 1 << 17;
const MAX_DEFERRED: usize = 256;
/// An upper bound on the versions of each key, shared by the keys of a hash bucket.
pub struct MaxVersionFilter {
    /// Bounds the versions that are in no bucket: those from before the filter was created, and
    /// truncates.
    initial_bound: Version,
    buckets: Vec<u64>,
    hasher: RandomState,
    /// Bounds every key.
    highest: Version,
    /// Pending bucket updates, in ascending version order. Batching them overlaps their cache
    /// misses.
    deferred: Vec<(usize, Version)>,
}

impl MaxVersionFilter {
    pub fn new(initial_bound: Version) -> Self {
        Self {
            initial_bound,
            buckets: vec![0; BUCKET_COUNT],
            hasher: RandomState::default(),
            highest: initial_bound,
            deferred: Vec::new(),
        }
    }

    /// Raises the bound of every key to `version`.
    pub fn raise_all(&mut self, version: Version) {
        self.initial_bound = self.initial_bound.max(version);
        self.highest = self.highest.max(version);
    }

    /// Raises the bound of `key` to `version`, and returns the previous bound.
    pub fn raise(&mut self, key: &[u8], version: Version) -> Version {
        let index = self.hasher.hash_one(key) as usize % BUCKET_COUNT;
        let is_newest = version > self.highest;
        if !is_newest || self.deferred.len() == MAX_DEFERRED {
            for (index, version) in self.deferred.drain(..) {
                self.buckets[index] = version.0;
            }
        }
        if is_newest {
            self.deferred.push((index, version));
            return std::mem::replace(&mut self.highest, version);
        }
        let previous = Version(self.buckets[index]);
        self.buckets[index] = previous.max(version).0;
        previous.max(self.initial_bound)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bound_covers_its_key_for_ascending_and_late_versions() {
        let mut filter = MaxVersionFilter::new(Version(5));
        let mut highest = [Version(5); 7];
        for step in 0..2000_u64 {
            let is_late = step > 1000 && step % 3 == 0;
            let key = step % 7;
            let version = Version(if is_late { step - step % 50 } else { step });
            let known = &mut highest[key as usize];
            let bound = filter.raise(&key.to_le_bytes(), version);
            assert!(bound >= *known, "step {step}");
            assert!(is_late || step <= 5 || bound < version, "step {step} needs no read");
            *known = version.max(*known);
        }
    }
}
