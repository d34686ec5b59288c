//! A hash table of ids, for a memtable that is far larger than the processor's caches.
//!
//! Each id is stored beside its hash, so a lookup and the following insert have one cache miss. A
//! general-purpose table stores its tags apart from its entries, and has two.

use memmap2::MmapMut;

use super::anonymous_map;
use crate::Result;

const SLOT_BYTES: usize = size_of::<u64>();
const MIN_SLOT_COUNT: usize = 16;

#[derive(Clone, Copy, PartialEq)]
struct Slot {
    hash: u32,
    id: u32,
}

/// An empty slot, which is stored as zero bytes.
const EMPTY: Slot = Slot { hash: 0, id: u32::MAX };

impl Slot {
    fn from_bytes(bytes: [u8; SLOT_BYTES]) -> Self {
        let bits = u64::from_ne_bytes(bytes);
        Self { hash: (bits >> 32) as u32, id: !(bits as u32) }
    }

    fn to_bytes(self) -> [u8; SLOT_BYTES] {
        (u64::from(self.hash) << 32 | u64::from(!self.id)).to_ne_bytes()
    }
}

/// Linear probing: an id is at its hash's slot or after it, with no empty slot between.
pub(super) struct HashIndex {
    /// The slot count is a power of two, and at least a quarter of the slots are empty.
    slots: MmapMut,
    len: usize,
}

impl HashIndex {
    pub fn new() -> Result<Self> {
        Ok(Self { slots: anonymous_map::allocate_zeroed(MIN_SLOT_COUNT * SLOT_BYTES)?, len: 0 })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn find(&self, hash: u32, is_match: impl Fn(u32) -> bool) -> Option<u32> {
        let slot = self.read_slot(self.probe(hash, |slot| slot.hash == hash && is_match(slot.id)));
        (slot != EMPTY).then_some(slot.id)
    }

    /// Adds an id that is not in the table.
    pub fn insert(&mut self, hash: u32, id: u32) -> Result<()> {
        if self.len >= self.capacity() / 4 * 3 {
            let larger = anonymous_map::allocate_zeroed(self.slots.len() * 2)?;
            let old_slots = std::mem::replace(&mut self.slots, larger);
            for slot in old_slots.as_chunks().0.iter().copied().map(Slot::from_bytes) {
                if slot != EMPTY {
                    self.insert_slot(slot);
                }
            }
        }
        self.insert_slot(Slot { hash, id });
        self.len += 1;
        Ok(())
    }

    /// Replaces `old_id`, which is in the table, with `new_id`.
    pub fn replace(&mut self, hash: u32, old_id: u32, new_id: u32) {
        let index = self.probe(hash, |slot| slot.id == old_id);
        debug_assert_eq!(self.read_slot(index).id, old_id);
        self.replace_slot(index, Slot { hash, id: new_id });
    }

    /// Removes an id that is in the table.
    pub fn remove(&mut self, hash: u32, id: u32) {
        let mut index = self.probe(hash, |slot| slot.id == id);
        debug_assert_eq!(self.read_slot(index).id, id);
        self.replace_slot(index, EMPTY);
        self.len -= 1;
        // An empty slot ends a probe, so the following ids are reinserted.
        loop {
            index = self.wrap_index(index + 1);
            match self.replace_slot(index, EMPTY) {
                EMPTY => return,
                slot => self.insert_slot(slot),
            }
        }
    }

    pub fn clear(&mut self) {
        self.slots.fill(0);
        self.len = 0;
    }

    fn insert_slot(&mut self, slot: Slot) {
        self.replace_slot(self.probe(slot.hash, |_| false), slot);
    }

    /// The index of the first slot in the probe sequence of `hash` that is empty or matches.
    fn probe(&self, hash: u32, is_match: impl Fn(Slot) -> bool) -> usize {
        let mut index = self.wrap_index(hash as usize);
        while self.read_slot(index) != EMPTY && !is_match(self.read_slot(index)) {
            index = self.wrap_index(index + 1);
        }
        index
    }

    fn read_slot(&self, index: usize) -> Slot {
        Slot::from_bytes(self.slots.as_chunks().0[index])
    }

    fn replace_slot(&mut self, index: usize, slot: Slot) -> Slot {
        let bytes = &mut self.slots.as_chunks_mut().0[index];
        Slot::from_bytes(std::mem::replace(bytes, slot.to_bytes()))
    }

    fn capacity(&self) -> usize {
        self.slots.len() / SLOT_BYTES
    }

    fn wrap_index(&self, index: usize) -> usize {
        index & (self.capacity() - 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn colliding_ids_stay_findable_through_growth_and_removal() {
        // Few hashes, on both sides of the table's end.
        let hash = |id: u32| (id % 13).wrapping_sub(6);
        let mut slots = HashIndex::new().unwrap();
        let mut is_present = [false; 200];
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let id = random.u32(..200);
            if is_present[id as usize] {
                slots.remove(hash(id), id)
            } else {
                slots.insert(hash(id), id).unwrap()
            }
            is_present[id as usize] ^= true;
            for (id, is_present) in (0..).zip(is_present) {
                assert_eq!(slots.find(hash(id), |found| found == id), is_present.then_some(id));
            }
        }
    }
}
