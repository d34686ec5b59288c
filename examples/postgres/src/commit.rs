//! The position and time of a transaction's commit.

/// PostgreSQL counts microseconds from 2000, and the store from 1970.
const EPOCH_OFFSET_MICROS: i64 = 946_684_800_000_000;

/// A transaction's commit record.
#[derive(Clone, Copy, PartialEq)]
pub struct Commit {
    /// Where the record starts.
    pub lsn: u64,
    pub unix_micros: i64,
}

impl Commit {
    pub fn new(lsn: u64, postgres_micros: i64) -> Self {
        Self { lsn, unix_micros: postgres_micros.saturating_add(EPOCH_OFFSET_MICROS) }
    }
}
