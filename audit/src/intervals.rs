//! The log keys of one origin.

use std::ops::RangeInclusive;

use rangemap::RangeInclusiveSet;

/// A non-empty set of integers. Nearly every origin has a single interval, and a tree for it would
/// allocate about 300 bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Intervals {
    One {
        first: u64,
        last: u64,
    },
    /// At least two.
    Many(Box<RangeInclusiveSet<u64>>),
}

impl Intervals {
    /// `keys` must not be empty, here and in the other methods.
    pub fn new(keys: RangeInclusive<u64>) -> Self {
        Self::One { first: *keys.start(), last: *keys.end() }
    }

    pub fn insert(&mut self, keys: RangeInclusive<u64>) {
        match self {
            Self::One { first, last }
                if *keys.start() <= last.saturating_add(1)
                    && *first <= keys.end().saturating_add(1) =>
            {
                *first = (*first).min(*keys.start());
                *last = (*last).max(*keys.end());
            }
            _ => _ = self.edit_tree(|tree| tree.insert(keys)),
        }
    }

    /// Returns false if no key would remain. The caller must then drop the set.
    #[must_use]
    pub fn remove(&mut self, keys: RangeInclusive<u64>) -> bool {
        if let Self::One { first, last } = *self
            && *keys.start() <= first
        {
            if *keys.end() < last {
                *self = Self::One { first: first.max(keys.end() + 1), last };
            }
            return *keys.end() < last;
        }
        self.edit_tree(|tree| tree.remove(keys))
    }

    /// Returns whether any key remains.
    fn edit_tree(&mut self, edit: impl FnOnce(&mut RangeInclusiveSet<u64>)) -> bool {
        let mut tree = match std::mem::replace(self, Self::new(0..=0)) {
            Self::One { first, last } => Box::new(std::iter::once(first..=last).collect()),
            Self::Many(tree) => tree,
        };
        edit(&mut tree);
        let Some(lowest) = tree.first().cloned() else { return false };
        *self = if tree.len() == 1 { Self::new(lowest) } else { Self::Many(tree) };
        true
    }

    /// The end of the interval that contains `key`.
    pub fn find_end(&self, key: u64) -> Option<u64> {
        match self {
            Self::One { first, last } => (*first..=*last).contains(&key).then_some(*last),
            Self::Many(tree) => tree.get(&key).map(|interval| *interval.end()),
        }
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = RangeInclusive<u64>> {
        let (single, tree) = match self {
            Self::One { first, last } => (Some(*first..=*last), None),
            Self::Many(tree) => (None, Some(tree.iter().cloned())),
        };
        single.into_iter().chain(tree.into_iter().flatten())
    }

    /// The parts of `keys` that are not in the set.
    pub fn find_gaps(&self, keys: RangeInclusive<u64>) -> Vec<RangeInclusive<u64>> {
        match self {
            Self::One { first, last } => {
                let below = first.checked_sub(1).map(|end| *keys.start()..=end.min(*keys.end()));
                let above = last.checked_add(1).map(|start| start.max(*keys.start())..=*keys.end());
                below.into_iter().chain(above).filter(|gap| !gap.is_empty()).collect()
            }
            Self::Many(tree) => tree.gaps(&keys).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_short_sequence_of_edits_matches_a_tree() {
        let bounds = [0, 1, 2, 3, 4, u64::MAX];
        let ranges = bounds.iter().flat_map(|&first| bounds.map(|last| first..=last));
        let ranges: Vec<_> = ranges.filter(|keys| !keys.is_empty()).collect();
        for initial in &ranges {
            for inserted in &ranges {
                for removed in &ranges {
                    let mut expected = RangeInclusiveSet::from([initial.clone(), inserted.clone()]);
                    let mut intervals = Intervals::new(initial.clone());
                    intervals.insert(inserted.clone());
                    let gaps: Vec<_> = expected.gaps(removed).collect();
                    assert_eq!(intervals.find_gaps(removed.clone()), gaps);

                    expected.remove(removed.clone());
                    assert_eq!(intervals.remove(removed.clone()), !expected.is_empty());
                    if !expected.is_empty() {
                        assert!(intervals.iter().eq(expected.iter().cloned()));
                        assert_eq!(matches!(intervals, Intervals::One { .. }), expected.len() == 1);
                        let end = expected.get(&2).map(|interval| *interval.end());
                        assert_eq!(intervals.find_end(2), end);
                    }
                }
            }
        }
    }
}
