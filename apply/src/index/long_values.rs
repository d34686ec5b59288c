//! Ordering abbreviated entries. Those that share their inline bytes are stored in the order of
//! their hashes, so a scan sorts them by the whole values in their records.

use std::collections::BTreeMap;

use applyonce_engine::{Cursor, Direction, KeyRange};

use super::entry::Entry;
use super::reader::IndexReader;
use crate::error::Result;

/// A group that exceeds this is read in several passes, each of which keeps the next part.
const MAX_SORTED_BYTES: usize = if cfg!(test) { 16 << 10 } else { 32 << 20 };

/// The abbreviated entries with the same inline bytes.
pub struct LongValueGroup {
    entry_keys: KeyRange,
    direction: Direction,
    /// The entries of the current pass, by whole sort key and record key.
    sorted: BTreeMap<Vec<u8>, Entry>,
    /// The keys of `sorted` that are left for later passes.
    unread: Option<KeyRange>,
}

impl LongValueGroup {
    /// The entries in `entry_keys` whose whole sort key and record key are within `bounds`.
    pub fn new(entry_keys: KeyRange, bounds: KeyRange, direction: Direction) -> Self {
        Self { entry_keys, direction, sorted: BTreeMap::new(), unread: Some(bounds) }
    }

    pub fn read_next(&mut self, reader: &IndexReader) -> Result<Option<Entry>> {
        if self.sorted.is_empty()
            && let Some(unread) = self.unread.take()
        {
            self.run_pass(reader, unread)?;
        }
        let next = match self.direction {
            Direction::Forward => self.sorted.pop_first(),
            Direction::Reverse => self.sorted.pop_last(),
        };
        Ok(next.map(|(_, entry)| entry))
    }

    fn run_pass(&mut self, reader: &IndexReader, unread: KeyRange) -> Result<()> {
        let mut accepted = unread.clone();
        let mut sorted_bytes = 0;
        let mut cursor = Cursor::forward(self.entry_keys.clone());
        while let Some(entry) = reader.read_entry(&mut cursor)? {
            let Some((record, mut whole_key)) = reader.resolve(&entry)? else { continue };
            whole_key.extend_from_slice(record.key());
            if !accepted.contains(&whole_key) {
                continue;
            }
            sorted_bytes += whole_key.len() + entry.key.len();
            self.sorted.insert(whole_key, entry);
            while sorted_bytes > MAX_SORTED_BYTES
                && self.sorted.len() > 1
                && let Some((evicted_key, evicted)) = self.pop_farthest()
            {
                sorted_bytes -= evicted_key.len() + evicted.key.len();
                if self.direction == Direction::Forward {
                    accepted = accepted.below(&evicted_key);
                    self.unread = Some(unread.clone().at_least(&evicted_key));
                } else {
                    accepted = accepted.above(&evicted_key);
                    self.unread = Some(unread.clone().at_most(&evicted_key));
                }
            }
        }
        Ok(())
    }

    fn pop_farthest(&mut self) -> Option<(Vec<u8>, Entry)> {
        match self.direction {
            Direction::Forward => self.sorted.pop_last(),
            Direction::Reverse => self.sorted.pop_first(),
        }
    }
}

#[cfg(all(test, feature = "lmdb"))]
mod tests {
    use crate::index::Index;
    use crate::{Store, fields};

    #[test]
    fn a_group_that_needs_several_passes_is_in_order() {
        let directory = tempfile::tempdir().unwrap();
        let builder = Store::builder(&directory).index(Index::new("by_v", "t", ["v"]));
        let store = builder.open().unwrap();
        let prefix = "x".repeat(1000);
        let put_all = |tx: &mut crate::Draft| {
            (0..100_u8).try_for_each(|number| {
                tx.put("t", [99 - number], fields! { "v": format!("{prefix}{number:02}") })
            })
        };
        store.write(put_all).unwrap();

        let scan = || store.view().index("by_v").unwrap();
        let forward: Vec<_> = scan().map(|record| record.unwrap().key()[0]).collect();
        let reverse: Vec<_> = scan().reverse().map(|record| record.unwrap().key()[0]).collect();
        assert_eq!(forward, Vec::from_iter((0..100).rev()));
        assert_eq!(reverse, Vec::from_iter(0..100));
    }
}
