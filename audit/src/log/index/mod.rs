//! Indexes from identity to entry: in memory for the open segment, and in a file for each full one.

pub(super) mod cache;
pub(super) mod file;
pub(super) mod fingerprint;
pub(super) mod memory;
