//! A write-back cache of each origin's newest receipt intervals.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use applyonce_audit::{Header, LogKey, Origin};
use applyonce_engine::{BufferWriter, Cursor, Direction};
use foldhash::HashMap;
use smallvec::SmallVec;

use super::keys::Keyspace;
use super::receipts::{Interval, decode_interval, find_interval_before, set_receipt_row};
use crate::error::Result;

/// The cache is cleared above this weight. An interval has weight 1, and takes about 30 bytes.
const MAX_WEIGHT: usize = 1 << 19;
const ORIGIN_WEIGHT: usize = 32;
const LOADED_INTERVALS: usize = 256;
#[derive(Default)]
pub struct ReceiptCache {
    origins: HashMap<Origin, Intervals>,
    /// The origins whose rows lag behind their cache.
    dirty: Vec<Origin>,
    weight: usize,
}

struct Intervals {
    /// Every interval that begins at or above `cached_from`. The others are only rows.
    cached: BTreeMap<LogKey, LogKey>,
    cached_from: LogKey,
    /// The first keys of the cached intervals that were changed or removed since the last flush.
    dirty: Vec<LogKey>,
}

impl ReceiptCache {
    /// False only if the identity is certainly new. Reads no row.
    pub fn may_have(&self, origin: &str, log_key: LogKey) -> bool {
        let Some(intervals) = self.origins.get(origin) else { return true };
        let cached = intervals.find_cached_preceding(log_key);
        cached.map_or(intervals.cached_from > LogKey(0), |(_, last)| last >= log_key)
    }

    /// The end of the last interval of `origin` that begins at or below `log_key`.
    pub fn received_up_to(
        &mut self,
        buffer: &BufferWriter,
        origin: &str,
        log_key: LogKey,
    ) -> Result<Option<LogKey>> {
        let interval = match self.origins.get(origin) {
            Some(intervals) => intervals.find_preceding(buffer, origin, log_key)?,
            None => self.load(buffer, origin)?.find_preceding(buffer, origin, log_key)?,
        };
        Ok(interval.map(|(_, last)| last))
    }

    pub fn record(&mut self, buffer: &mut BufferWriter, header: &Header) -> Result<()> {
        self.insert(buffer, header.origin, header.covers_from()..=header.log_key)
    }

    /// Adds receipts for `keys`. After an error, rolling back `buffer` undoes the call.
    pub fn insert(
        &mut self,
        buffer: &mut BufferWriter,
        origin: &str,
        keys: RangeInclusive<LogKey>,
    ) -> Result<()> {
        let intervals = match self.origins.get_mut(origin) {
            Some(intervals) => intervals,
            None => self.load(buffer, origin)?,
        };
        let was_clean = intervals.dirty.is_empty();
        let old_count = intervals.cached.len();
        intervals.insert(buffer, origin, keys.into_inner())?;
        let is_clean = intervals.dirty.is_empty();
        let new_count = intervals.cached.len();
        self.weight = self.weight + new_count - old_count;
        if was_clean && !is_clean {
            self.dirty.push(origin.into());
        }
        Ok(())
    }

    /// Stages the rows of all dirty intervals.
    pub fn flush(&mut self, buffer: &mut BufferWriter) -> Result<()> {
        // An origin stays dirty until its rows are set, so that a failed flush can be repeated.
        while let Some(origin) = self.dirty.last() {
            if let Some(Intervals { cached, dirty, .. }) = self.origins.get_mut(origin) {
                dirty.sort_unstable();
                dirty.dedup();
                for first in &*dirty {
                    set_receipt_row(buffer, origin, *first, cached.get(first).copied())?;
                }
                dirty.clear();
            }
            self.dirty.pop();
        }
        if self.weight > MAX_WEIGHT {
            *self = Self::default();
        }
        Ok(())
    }

    fn load(&mut self, buffer: &BufferWriter, origin: &str) -> Result<&mut Intervals> {
        // Rejected transactions cause no flush, so their origins must also be evicted here.
        if self.weight > MAX_WEIGHT && self.dirty.is_empty() {
            *self = Self::default();
        }
        let mut intervals =
            Intervals { cached: BTreeMap::new(), cached_from: LogKey(0), dirty: Vec::new() };
        let mut cursor = Cursor::new(Keyspace::Receipts.name_range(origin), Direction::Reverse);
        while let Some((key, value)) = cursor.next(buffer)? {
            let (first, last) = decode_interval(key, value)?;
            intervals.cached.insert(first, last);
            if intervals.cached.len() == LOADED_INTERVALS {
                intervals.cached_from = first;
                break;
            }
        }
        self.weight += ORIGIN_WEIGHT + intervals.cached.len();
        Ok(self.origins.entry(origin.into()).or_insert(intervals))
    }
}

impl Intervals {
    fn find_cached_preceding(&self, log_key: LogKey) -> Option<Interval> {
        let newest = self.cached.last_key_value().filter(|(first, _)| **first <= log_key);
        let (first, last) = newest.or_else(|| self.cached.range(..=log_key).next_back())?;
        Some((*first, *last))
    }

    /// The last interval that begins at or below `log_key`.
    fn find_preceding(
        &self,
        buffer: &BufferWriter,
        origin: &str,
        log_key: LogKey,
    ) -> Result<Option<Interval>> {
        let cached = self.find_cached_preceding(log_key);
        if cached.is_some() || self.cached_from == LogKey(0) {
            return Ok(cached);
        }
        find_interval_before(buffer, origin, self.cached_from.min(log_key.next()))
    }

    fn insert(
        &mut self,
        buffer: &mut BufferWriter,
        origin: &str,
        (mut first, mut last): Interval,
    ) -> Result<()> {
        // Fast path: the transaction follows the origin's newest.
        if let Some(mut newest) = self.cached.last_entry()
            && newest.get().next() == first
        {
            newest.insert(last);
            let first = *newest.key();
            self.mark_dirty(first);
            return Ok(());
        }

        let mut changes = SmallVec::<(LogKey, Option<LogKey>), 3>::new();
        let mut at_most = last.next();
        while let Some((start, end)) = self.find_preceding(buffer, origin, at_most)?
            && end.next() >= first
        {
            last = last.max(end);
            if start <= first {
                first = start;
                break;
            }
            changes.push((start, None));
            at_most = LogKey(start.0 - 1);
        }
        changes.push((first, Some(last)));

        // Rows first: they can fail, and the cache has no rollback.
        for &(first, last) in changes.iter().filter(|(first, _)| *first < self.cached_from) {
            set_receipt_row(buffer, origin, first, last)?;
        }
        for (first, last) in changes {
            if first >= self.cached_from {
                match last {
                    Some(last) => self.cached.insert(first, last),
                    None => self.cached.remove(&first),
                };
                self.mark_dirty(first);
            }
        }
        Ok(())
    }

    fn mark_dirty(&mut self, first: LogKey) {
        if self.dirty.last() != Some(&first) {
            self.dirty.push(first);
        }
    }
}
