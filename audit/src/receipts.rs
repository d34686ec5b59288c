//! The set of identities that a store has received.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::intervals::Intervals;
use crate::{Header, LogKey, Origin};

/// A set of identities, as intervals of log keys per origin. An interval also covers the unused
/// keys that a `prev` excludes, so a complete stream is one interval even if its keys are sparse.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Receipts {
    origins: BTreeMap<Origin, Intervals>,
}

impl Receipts {
    /// Adds an interval of log keys.
    pub fn insert(&mut self, origin: &str, keys: RangeInclusive<LogKey>) {
        if keys.is_empty() {
            return;
        }
        let keys = keys.start().0..=keys.end().0;
        match self.origins.get_mut(origin) {
            Some(intervals) => intervals.insert(keys),
            None => _ = self.origins.insert(origin.into(), Intervals::new(keys)),
        }
    }

    /// Inserts all `intervals`. It is faster than [`insert`](Self::insert) if they are consecutive
    /// within a few origins.
    pub fn insert_all<'a>(
        &mut self,
        intervals: impl Iterator<Item = (&'a str, RangeInclusive<LogKey>)>,
    ) {
        const MAX_OPEN_RUNS: usize = 8;
        let mut runs: Vec<(&str, RangeInclusive<LogKey>)> = Vec::new();
        for (origin, keys) in intervals.filter(|(_, keys)| !keys.is_empty()) {
            match runs.iter_mut().find(|(run_origin, run)| {
                run.end().next() == *keys.start() && *run_origin == origin
            }) {
                Some((_, run)) => *run = *run.start()..=*keys.end(),
                None => runs.push((origin, keys)),
            }
            if runs.len() > MAX_OPEN_RUNS {
                let (origin, run) = runs.remove(0);
                self.insert(origin, run);
            }
        }
        runs.into_iter().for_each(|(origin, run)| self.insert(origin, run));
    }

    /// Removes an interval of log keys.
    pub fn remove(&mut self, origin: &str, keys: RangeInclusive<LogKey>) {
        if keys.is_empty() {
            return;
        }
        let Some(intervals) = self.origins.get_mut(origin) else { return };
        let has_remaining_keys = intervals.remove(keys.start().0..=keys.end().0);
        if !has_remaining_keys {
            self.origins.remove(origin);
        }
    }

    /// Removes all of `other`, in time that depends on its size and not on this set's.
    pub fn remove_all(&mut self, other: &Self) {
        if !self.is_empty() {
            other.iter().for_each(|(origin, keys)| self.remove(origin, keys));
        }
    }

    /// The highest log key of `origin` in the set.
    pub fn get_highest_key(&self, origin: &str) -> Option<LogKey> {
        Some(LogKey(*self.origins.get(origin)?.iter().next_back()?.end()))
    }

    /// Adds a transaction's log key, and the unused keys that its `prev` excludes.
    pub fn record(&mut self, header: &Header) {
        self.insert(header.origin, header.covers_from()..=header.log_key);
    }

    /// Whether the identity is in the set.
    pub fn contains(&self, origin: &str, log_key: LogKey) -> bool {
        self.origins.get(origin).is_some_and(|intervals| intervals.find_end(log_key.0).is_some())
    }

    /// Whether every one of `keys` is in the set.
    pub fn covers(&self, origin: &str, keys: &RangeInclusive<LogKey>) -> bool {
        let end = self.origins.get(origin).and_then(|intervals| intervals.find_end(keys.start().0));
        end >= Some(keys.end().0)
    }

    /// Whether the set is empty.
    pub fn is_empty(&self) -> bool {
        self.origins.is_empty()
    }

    /// The intervals, by origin and then by key.
    pub fn iter(&self) -> impl Iterator<Item = (&Origin, RangeInclusive<LogKey>)> {
        self.origins.iter().flat_map(|(origin, intervals)| {
            intervals.iter().map(move |keys| (origin, LogKey(*keys.start())..=LogKey(*keys.end())))
        })
    }

    /// The parts of `keys` that are not in the set.
    fn find_gaps(&self, origin: &str, keys: RangeInclusive<LogKey>) -> Vec<RangeInclusive<LogKey>> {
        let Some(intervals) = self.origins.get(origin) else { return vec![keys] };
        let gaps = intervals.find_gaps(keys.start().0..=keys.end().0);
        gaps.into_iter().map(|gap| LogKey(*gap.start())..=LogKey(*gap.end())).collect()
    }

    /// The set difference: the identities in `self` that are not in `other`.
    pub fn without(&self, other: &Self) -> Self {
        let mut difference = Self::default();
        for (origin, keys) in self.iter() {
            for gap in other.find_gaps(origin, keys) {
                difference.insert(origin, gap);
            }
        }
        difference
    }
}

impl<O: std::borrow::Borrow<Origin>> Extend<(O, RangeInclusive<LogKey>)> for Receipts {
    fn extend<I: IntoIterator<Item = (O, RangeInclusive<LogKey>)>>(&mut self, intervals: I) {
        intervals.into_iter().for_each(|(origin, keys)| self.insert(origin.borrow(), keys));
    }
}

impl<O: std::borrow::Borrow<Origin>> FromIterator<(O, RangeInclusive<LogKey>)> for Receipts {
    fn from_iter<I: IntoIterator<Item = (O, RangeInclusive<LogKey>)>>(intervals: I) -> Self {
        let mut receipts = Self::default();
        receipts.extend(intervals);
        receipts
    }
}

/// Receipts are written as a list of `[origin, first, last]`.
impl Serialize for Receipts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let intervals = self.iter().map(|(origin, keys)| (origin, *keys.start(), *keys.end()));
        intervals.collect::<Vec<_>>().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Receipts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let intervals = Vec::<(Origin, LogKey, LogKey)>::deserialize(deserializer)?;
        Ok(intervals.into_iter().map(|(origin, first, last)| (origin, first..=last)).collect())
    }
}
