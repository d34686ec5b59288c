//! When the records of tables with a budget were last read. Reads write no row: eviction looks
//! here before it drops a body.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::RwLock;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// 4 MiB, allocated at the first read of a table with a budget.
const SLOT_COUNT: usize = 1 << 19;
/// A record can take any slot of its bucket.
const BUCKET_SLOTS: usize = 8;
/// A slot has a tick in its low bits, and a fingerprint of the record in the others.
const TICK_MASK: u64 = (1 << 48) - 1;

/// A logical clock that every use of a cached record advances, and a lossy map from records to the
/// tick of their last read. A full bucket drops its oldest read.
#[derive(Default)]
pub struct RecentReads {
    /// A Bloom filter of `tables`, so that reads of other tables take no lock.
    table_filter: AtomicU64,
    tables: RwLock<BTreeSet<Box<str>>>,
    last_tick: AtomicU64,
    slots: OnceLock<Box<[AtomicU64]>>,
}

impl RecentReads {
    /// Sets the tables whose reads are recorded.
    pub fn set_tables(&self, tables: BTreeSet<Box<str>>) {
        let filter = tables.iter().fold(0, |filter, table| filter | get_filter_bit(table));
        *self.tables.write() = tables;
        self.table_filter.store(filter, Ordering::Relaxed);
    }

    /// Makes every later tick higher than `tick`.
    pub fn raise_tick(&self, tick: u64) {
        self.last_tick.fetch_max(tick, Ordering::Relaxed);
    }

    pub fn advance_tick(&self) -> u64 {
        self.last_tick.fetch_add(1, Ordering::Relaxed) + 1
    }

    #[inline]
    pub fn record_read(&self, table: &str, key: &[u8]) {
        let filter = self.table_filter.load(Ordering::Relaxed);
        if filter == 0 || filter & get_filter_bit(table) == 0 || !self.tables.read().contains(table)
        {
            return;
        }
        let slots = self.slots.get_or_init(|| (0..SLOT_COUNT).map(|_| 0.into()).collect());
        let (bucket, fingerprint) = find_bucket(slots, table, key);
        // The record's own slot, or else the one with the lowest tick.
        let rank_slot = |slot: &&AtomicU64| {
            let value = slot.load(Ordering::Relaxed);
            (value & !TICK_MASK != fingerprint, value & TICK_MASK)
        };
        if let Some(slot) = bucket.iter().min_by_key(rank_slot) {
            slot.store(fingerprint | (self.advance_tick() & TICK_MASK), Ordering::Relaxed);
        }
    }

    pub fn get_read_tick(&self, table: &str, key: &[u8]) -> Option<u64> {
        let (bucket, fingerprint) = find_bucket(self.slots.get()?, table, key);
        let values = bucket.iter().map(|slot| slot.load(Ordering::Relaxed));
        let matching = values.filter(|value| value & !TICK_MASK == fingerprint);
        matching.map(|value| value & TICK_MASK).max()
    }
}

fn get_filter_bit(table: &str) -> u64 {
    1 << (xxh3_64(table.as_bytes()) % 64)
}

/// The bucket and the fingerprint of a record.
fn find_bucket<'a>(slots: &'a [AtomicU64], table: &str, key: &[u8]) -> (&'a [AtomicU64], u64) {
    let hash = xxh3_64_with_seed(key, xxh3_64(table.as_bytes()));
    let start = hash as usize % (SLOT_COUNT / BUCKET_SLOTS) * BUCKET_SLOTS;
    (&slots[start..start + BUCKET_SLOTS], hash & !TICK_MASK)
}
