//! A copy of the captured tables, kept only from the change feed.

use std::collections::BTreeMap;

use applyonce::changes::{ChangeBatch, ChangePosition};
use applyonce::{Record, Store, View};

/// It holds a position and no feed, so it survives a reopen or crash of its store.
#[derive(Debug)]
pub struct ChangeCopy {
    records: BTreeMap<(String, Vec<u8>), String>,
    /// The keys whose last image was erased, until a later change replaces it.
    erased: Vec<(String, Vec<u8>)>,
    position: ChangePosition,
}

impl ChangeCopy {
    /// Copies the current records. Call it again after an install, or a change of captured tables.
    pub fn new(store: &Store) -> Self {
        let (view, feed) = store.changes().subscribe_with_view().unwrap();
        Self { records: read_captured(store, &view), erased: Vec::new(), position: feed.position() }
    }

    /// The position up to which it has read.
    pub fn position(&self) -> ChangePosition {
        self.position
    }

    /// Reads the feed to its end, and asserts that each old record is the previous new one, and
    /// that the copy then equals the store.
    #[track_caller]
    pub fn assert_matches(&mut self, store: &Store) {
        let (view, end) = store.changes().subscribe_with_view().unwrap();
        let mut feed = store.changes().read_from(self.position).unwrap();
        while self.position < end.position() {
            self.apply_batch(&feed.next().expect("a batch before the end").unwrap());
        }
        assert_eq!(self.records, read_captured(store, &view));
        assert_eq!(self.erased, [], "an erased image must not be the last of its key");
    }

    #[track_caller]
    fn apply_batch(&mut self, batch: &ChangeBatch) {
        assert!(batch.position > self.position && !batch.changes.is_empty(), "{batch:?}");
        for change in &batch.changes {
            let key = (change.table().to_owned(), change.key().to_vec());
            let previous = match describe(&change.new) {
                Some(description) => self.records.insert(key.clone(), description),
                None => self.records.remove(&key),
            };
            let was_erased = self.erased.contains(&key);
            self.erased.retain(|erased| *erased != key);
            if change.is_old_erased {
                assert!(previous.is_some() || was_erased, "{change:?}");
            } else {
                assert!(!was_erased, "{change:?}");
                assert_eq!(previous, describe(&change.old), "{change:?}");
                assert!(
                    change.is_forget || change.is_new_erased || previous != describe(&change.new)
                );
            }
            if change.is_new_erased {
                self.erased.push(key);
            }
        }
        self.position = batch.position;
    }
}

fn read_captured(store: &Store, view: &View) -> BTreeMap<(String, Vec<u8>), String> {
    let tables = store.status().unwrap().changes.unwrap().tables;
    let records = tables.iter().flat_map(|table| view.scan(table)).map(Result::unwrap);
    let entries = records.map(|record| {
        ((record.table().to_owned(), record.key().to_vec()), describe(&record).unwrap())
    });
    entries.collect()
}

/// The visible state of a record that exists.
fn describe(record: &Record) -> Option<String> {
    record.exists().then(|| format!("{record:?}"))
}
