//! The in-memory index from identity to entry, for comparing a re-delivery with the logged
//! transaction.

use std::collections::BTreeMap;
use std::fmt;

use foldhash::HashMap;

use super::fingerprint::{Fingerprint, Fingerprinter};
use crate::log::segment::scan::Scan;
use crate::log::{Entry, Result};
use crate::{Header, LogKey, Origin, Position, split_outcomes};

/// One transaction in a segment's index.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Slot {
    pub log_key: LogKey,
    pub offset: u32,
    pub fingerprint: Fingerprint,
}

/// The slot that holds `log_key` if the keys from `first` on are consecutive, as they are for most
/// origins. It computes an address and reads no slot.
pub(crate) fn guess_slot(slots: &[Slot], first: LogKey, log_key: LogKey) -> Option<&Slot> {
    slots.get(log_key.0.checked_sub(first.0)? as usize)
}

/// The first of the sorted `slots` at or above `log_key`.
pub(crate) fn find_at_or_above(slots: &[Slot], log_key: LogKey) -> Option<Slot> {
    let first = *slots.first()?;
    if log_key <= first.log_key {
        return Some(first);
    }
    let found = guess_slot(slots, first.log_key, log_key).filter(|slot| slot.log_key == log_key);
    found.or_else(|| slots.get(slots.partition_point(|slot| slot.log_key < log_key))).copied()
}

/// The location and fingerprint of a logged transaction.
#[derive(Clone, Copy, PartialEq)]
pub struct IndexEntry {
    pub(crate) segment: Position,
    pub(crate) slot: Slot,
}

impl IndexEntry {
    /// The transaction's log key.
    pub fn log_key(&self) -> LogKey {
        self.slot.log_key
    }
}

/// The index of the segment that is still being appended to.
pub(crate) struct OpenIndex {
    pub fingerprinter: Fingerprinter,
    origins: HashMap<Origin, OriginSlots>,
}

#[derive(Default)]
struct OriginSlots {
    in_order: Vec<Slot>,
    late: BTreeMap<LogKey, Slot>,
}

impl OpenIndex {
    /// An empty index with a random fingerprint key.
    pub fn new() -> Result<Self> {
        Ok(Self { fingerprinter: Fingerprinter::with_random_key()?, origins: HashMap::default() })
    }

    /// Indexes the valid frames that `scan` finds below offset `limit`.
    pub fn from_scan(scan: &mut Scan, limit: u64) -> Result<Self> {
        let mut index = Self::new()?;
        while scan.has_next(limit)? {
            if let (offset, Entry::Transaction(bytes)) = scan.take()? {
                index.insert(split_outcomes(bytes).0, offset);
            }
        }
        Ok(index)
    }

    /// `encoded` is the transaction without its trailer, as a re-delivery repeats it.
    pub fn insert(&mut self, encoded: &[u8], offset: u64) {
        let Some((origin, log_key)) = Header::peek_identity(encoded) else { return };
        let fingerprint = self.fingerprinter.compute(encoded);
        let slot = Slot { log_key, offset: offset as u32, fingerprint };
        let slots = match self.origins.get_mut(origin) {
            Some(slots) => slots,
            None => self.origins.entry(origin.into()).or_default(),
        };
        if slots.in_order.last().is_none_or(|last| last.log_key < log_key) {
            slots.in_order.push(slot);
        } else {
            slots.late.insert(log_key, slot);
        }
    }

    pub fn find_at_or_above(&self, origin: &str, log_key: LogKey) -> Option<Slot> {
        let slots = self.origins.get(origin)?;
        let late = slots.late.range(log_key..).next().map(|(_, slot)| *slot);
        find_at_or_above(&slots.in_order, log_key)
            .into_iter()
            .chain(late)
            .min_by_key(|slot| slot.log_key)
    }

    pub fn guess_slot(&self, origin: &str, log_key: LogKey) -> Option<&Slot> {
        let slots = &self.origins.get(origin)?.in_order;
        guess_slot(slots, slots.first()?.log_key, log_key)
    }

    /// Drops the entries at or after `offset`.
    pub fn truncate(&mut self, offset: u64) {
        for slots in self.origins.values_mut() {
            slots.in_order.retain(|slot| u64::from(slot.offset) < offset);
            slots.late.retain(|_, slot| u64::from(slot.offset) < offset);
        }
    }

    /// Removes each origin with its slots in key order.
    pub fn drain_sorted(&mut self) -> impl Iterator<Item = (Origin, Vec<Slot>)> {
        self.origins.drain().map(|(origin, OriginSlots { mut in_order, late })| {
            in_order.extend(late.into_values());
            in_order.sort_by_key(|slot| slot.log_key);
            (origin, in_order)
        })
    }
}

impl fmt::Debug for IndexEntry {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("IndexEntry")
            .field("segment", &self.segment)
            .field("log_key", &self.slot.log_key)
            .field("offset", &self.slot.offset)
            .finish_non_exhaustive()
    }
}
