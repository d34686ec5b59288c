//! Tests of values, receipts and the log's files, without a store.

mod adds;
mod large_entries;
mod opening;
mod preallocation;
mod receipts;
mod tail;
mod values;

/// The slots for copies of the last sector, in a segment that has been appended to. Frames follow.
const SLOTS: std::ops::Range<usize> = 4096..20480;
