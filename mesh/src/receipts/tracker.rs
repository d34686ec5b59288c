//! The store's receipts in memory, kept current from the log.

use applyonce::{Feed, Position, Receipts, Store, Version};

use crate::Result;
use crate::writer::find_lowest_version;

pub struct ReceiptTracker {
    store: Store,
    held: Receipts,
    feed: Feed,
    must_reload: bool,
}

/// How the store's receipts have changed.
#[derive(Default)]
pub struct ReceiptChange {
    pub added: Receipts,
    /// Whether any are gone, as after an install in `Replace` mode.
    pub has_lost_receipts: bool,
    /// A lower bound of the versions of the new writes, except forgets.
    pub lowest_version: Option<Version>,
}

impl ReceiptTracker {
    pub fn load(store: &Store) -> Result<Self> {
        // Subscribe first, so that a concurrent commit is in the feed, the receipts or both.
        let feed = store.subscribe().without_large_values();
        let held = store.view().receipts()?;
        Ok(Self { store: store.clone(), held, feed, must_reload: false })
    }

    pub fn held(&self) -> &Receipts {
        &self.held
    }

    /// The first log position that `held` may not reflect.
    pub fn position(&self) -> Position {
        self.feed.position()
    }

    /// Reads the transactions that were durable before the call.
    pub fn refresh(&mut self) -> Result<ReceiptChange> {
        let mut change = ReceiptChange::default();
        let mut end = None;
        while !self.must_reload && end.is_none_or(|end| self.feed.position() < end) {
            match self.feed.next() {
                Some(Ok(logged)) => {
                    let header = logged.transaction.header();
                    change.added.record(&header);
                    let version = find_lowest_version(&header, logged.transaction.writes());
                    change.lowest_version = change.lowest_version.into_iter().chain(version).min();
                    // Without an end, a fast writer could keep this loop running.
                    end.get_or_insert_with(|| self.store.subscribe().position());
                }
                // Records changed without the log, or retention overtook the feed.
                Some(Err(_)) => self.must_reload = true,
                None => break,
            }
        }
        if self.must_reload {
            return self.reload();
        }
        change.added = change.added.without(&self.held);
        self.held.extend(change.added.iter());
        Ok(change)
    }

    fn reload(&mut self) -> Result<ReceiptChange> {
        let previous = std::mem::replace(self, Self::load(&self.store)?).held;
        Ok(ReceiptChange {
            added: self.held.without(&previous),
            has_lost_receipts: !previous.without(&self.held).is_empty(),
            lowest_version: Some(Version(0)),
        })
    }
}
