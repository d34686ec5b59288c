//! Where in the log keys were last forgotten, for feeds that have read ahead and may do no I/O.

use std::sync::atomic::{AtomicU64, Ordering};

use applyonce_audit::Position;
use xxhash_rust::xxh3::xxh3_64;

use crate::storage::Keyspace;

const SLOT_COUNT: usize = 1024;

/// An upper bound on the internal log position of each key's last forget since the store opened.
/// Keys share slots by hash.
pub struct RecentForgets {
    latest: AtomicU64,
    slots: [AtomicU64; SLOT_COUNT],
}

impl Default for RecentForgets {
    fn default() -> Self {
        Self { latest: AtomicU64::new(0), slots: [const { AtomicU64::new(0) }; SLOT_COUNT] }
    }
}

impl RecentForgets {
    pub fn record_forget(&self, record_key: &[u8], position: Position) {
        self.get_slot(record_key).fetch_max(position.0, Ordering::SeqCst);
        self.latest.fetch_max(position.0, Ordering::SeqCst);
    }

    /// Whether the key may have a forget at `position` or after.
    pub fn may_have_forget_from(&self, table: &str, key: &[u8], position: Position) -> bool {
        if self.latest.load(Ordering::SeqCst) < position.0 {
            return false;
        }
        let slot = self.get_slot(&Keyspace::Records.build_key(table, key));
        slot.load(Ordering::SeqCst) >= position.0
    }

    fn get_slot(&self, record_key: &[u8]) -> &AtomicU64 {
        &self.slots[xxh3_64(record_key) as usize % SLOT_COUNT]
    }
}
