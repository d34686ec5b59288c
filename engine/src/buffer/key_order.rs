//! The key order of a memtable, computed only for the keys that are scanned.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::arena::ChangeArena;
use crate::KeyRange;

/// Key ids in ascending key order. A key's id is the offset of its first change.
pub(super) type SortedRun = Arc<[u32]>;

/// Keys are partitioned by their first byte, so that scanning one kind of row never sorts
/// another. Each partition is a stack of runs of decreasing size: a scan sorts the newest keys
/// into a run and merges runs of similar size, so that it has few runs to read.
#[derive(Default)]
pub(super) struct KeyOrder {
    partitions: BTreeMap<u8, Partition>,
    /// Keys below this id have been assigned to a partition.
    partitioned_end: u32,
}

#[derive(Default)]
struct Partition {
    /// Each run with its highest key id.
    runs: Vec<(SortedRun, u32)>,
    /// Ascending ids, all above those in the runs.
    unsorted: Vec<u32>,
}

impl KeyOrder {
    /// Returns runs that together contain every key of `arena` in `range`.
    pub fn sort_range(&mut self, arena: &ChangeArena, range: &KeyRange) -> Vec<SortedRun> {
        for (id, change) in arena.iter_from(self.partitioned_end) {
            if change.previous_offset.is_none() {
                self.partitions.entry(get_first_byte(change.key)).or_default().unsorted.push(id);
            }
        }
        self.partitioned_end = arena.end_offset();

        let mut runs = Vec::new();
        for (&first_byte, partition) in self.partitions.range_mut(get_first_byte(&range.start)..) {
            if range.end.as_deref().is_some_and(|end| end <= [first_byte].as_slice()) {
                break;
            }
            partition.sort_newest(arena);
            runs.extend(partition.runs.iter().map(|(run, _)| Arc::clone(run)));
        }
        runs
    }

    /// Removes the keys whose id is `end_offset` or higher.
    pub fn truncate(&mut self, end_offset: u32) {
        if self.partitioned_end <= end_offset {
            return;
        }
        self.partitioned_end = end_offset;
        for Partition { runs, unsorted } in self.partitions.values_mut() {
            unsorted.truncate(unsorted.partition_point(|&id| id < end_offset));
            for (run, max_id) in runs.iter_mut().filter(|(_, max_id)| *max_id >= end_offset) {
                *run = run.iter().copied().filter(|&id| id < end_offset).collect();
                *max_id = run.iter().copied().max().unwrap_or(0);
            }
            runs.retain(|(run, _)| !run.is_empty());
        }
    }
}

impl Partition {
    fn sort_newest(&mut self, arena: &ChangeArena) {
        let Some(&max_id) = self.unsorted.last() else { return };
        let mut run = sort_by_key(arena, self.unsorted.drain(..));
        while let Some((older, _)) = self.runs.pop_if(|(older, _)| older.len() <= 2 * run.len()) {
            run.extend_from_slice(&older);
            // The standard stable sort finds the two sorted halves and merges them.
            run.sort_by_key(|&id| arena.read_change(id).key);
        }
        self.runs.push((run.into(), max_id));
    }
}

fn get_first_byte(key: &[u8]) -> u8 {
    key.first().copied().unwrap_or(0)
}

const DIGIT_BYTES: usize = 7;

/// Sorts distinct keys a few bytes at a time, so that comparisons are between adjacent integers
/// and not between keys scattered over the arena.
pub(super) fn sort_by_key(arena: &ChangeArena, ids: impl Iterator<Item = u32>) -> Vec<u32> {
    let mut items: Vec<(u64, u32)> = ids.map(|id| (0, id)).collect();
    let mut unsorted_ranges: Vec<(Range<usize>, usize)> = vec![(0..items.len(), 0)];
    while let Some((range, depth)) = unsorted_ranges.pop() {
        let mut start = range.start;
        let items = &mut items[range];
        for (digit, id) in items.iter_mut() {
            *digit = read_digit(arena.read_change(*id).key, depth);
        }
        items.sort_unstable_by_key(|&(digit, _)| digit);
        for equal in items.chunk_by(|left, right| left.0 == right.0) {
            if equal.len() > 1 {
                unsorted_ranges.push((start..start + equal.len(), depth + DIGIT_BYTES));
            }
            start += equal.len();
        }
    }
    items.into_iter().map(|(_, id)| id).collect()
}

/// Up to `DIGIT_BYTES` of `key` from `depth` on, then a byte that is their count, or 255 if the key
/// continues. That byte distinguishes padding from zero bytes.
fn read_digit(key: &[u8], depth: usize) -> u64 {
    let suffix = key.get(depth..).unwrap_or_default();
    if let Some(bytes) = suffix.first_chunk() {
        return u64::from_be_bytes(*bytes) | 0xff;
    }
    let mut bytes = [0; DIGIT_BYTES + 1];
    bytes[..suffix.len()].copy_from_slice(suffix);
    u64::from_be_bytes(bytes) | suffix.len() as u64
}
