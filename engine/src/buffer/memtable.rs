//! An append-only table of changes, hashed for point reads and sorted only on demand.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::arena::{Change, ChangeArena};
use super::key_order::{self, KeyOrder, SortedRun};
use crate::{Batch, KeyRange, Result, VisitChange};

/// How many changes a checkpoint prefetches at once.
const PREFETCH_CHANGE_COUNT: usize = 64;

pub(super) struct Memtable {
    key_order: Mutex<KeyOrder>,
    arena: RwLock<ChangeArena>,
    has_shrunk_rows: AtomicBool,
}

impl Memtable {
    /// Creates a memtable that is to be frozen at `limit_bytes`. It reuses the memory of `recycled`,
    /// because each new page costs a page fault.
    pub fn new(limit_bytes: usize, recycled: Option<Self>) -> Result<Self> {
        let arena = match recycled.map(|memtable| memtable.arena.into_inner()) {
            Some(mut arena) if !arena.is_oversized() => {
                arena.clear();
                arena
            }
            // The commit that fills a memtable ends beyond the limit.
            _ => ChangeArena::new(limit_bytes + limit_bytes / 8)?,
        };
        Ok(Self {
            key_order: Mutex::default(),
            arena: RwLock::new(arena),
            has_shrunk_rows: false.into(),
        })
    }

    pub fn mark_shrunk_rows(&self) {
        self.has_shrunk_rows.store(true, Ordering::Relaxed);
    }

    pub fn read(&self) -> RwLockReadGuard<'_, ChangeArena> {
        self.arena.read()
    }

    /// Locks the arena to append changes. Only [`truncate`](Self::truncate) may remove any.
    pub fn write(&self) -> RwLockWriteGuard<'_, ChangeArena> {
        self.arena.write()
    }

    /// Removes the changes from `end_offset` on.
    pub fn truncate(&self, end_offset: u32) {
        let mut key_order = self.key_order.lock();
        self.write().truncate(end_offset);
        key_order.truncate(end_offset);
    }

    /// Returns sorted runs that together contain every key in `range`, and their locked arena.
    pub fn sort_range(
        &self,
        range: &KeyRange,
    ) -> (Vec<SortedRun>, RwLockReadGuard<'_, ChangeArena>) {
        let mut key_order = self.key_order.lock();
        let arena = self.read();
        let runs = key_order.sort_range(&arena, range);
        (runs, arena)
    }
}

impl Batch for Memtable {
    fn has_shrunk_rows(&self) -> bool {
        self.has_shrunk_rows.load(Ordering::Relaxed)
    }

    fn estimate_bytes(&self) -> usize {
        self.read().size_bytes()
    }

    fn for_each(&self, visit: &mut VisitChange) -> Result<()> {
        let arena = self.read();
        let newest = arena.iter_from(0).filter(|(_, change)| !change.is_superseded);
        let sorted_offsets = key_order::sort_by_key(&arena, newest.map(|(offset, _)| offset));
        let mut changes = Vec::new();
        for offsets in sorted_offsets.chunks(PREFETCH_CHANGE_COUNT) {
            changes.clear();
            changes.extend(offsets.iter().map(|&offset| arena.read_change(offset)));
            prefetch_values(&changes);
            for change in &changes {
                visit(change.key, change.value)?;
            }
        }
        Ok(())
    }
}

/// Key order is random order in memory. Reading from several values in a tight loop overlaps their
/// cache misses, which calls into an engine between the reads would prevent.
fn prefetch_values(changes: &[Change]) {
    let mut checksum = 0;
    for change in changes {
        if let Some(value @ [.., last_byte]) = change.value {
            checksum ^= value[value.len() / 2] ^ last_byte;
        }
    }
    std::hint::black_box(checksum);
}
