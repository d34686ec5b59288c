//! A RocksDB snapshot that owns a reference to its database.

use std::sync::Arc;

use rocksdb::{DB, ReadOptions};

use crate::{Direction, KeyRange, Result, Snapshot, VisitRow};

type BorrowedSnapshot<'db> = rocksdb::Snapshot<'db>;

self_cell::self_cell!(
    struct OwnedSnapshot {
        owner: Arc<DB>,
        #[covariant]
        dependent: BorrowedSnapshot,
    }
);

impl OwnedSnapshot {
    fn create_read_options(&self) -> ReadOptions {
        let mut options = ReadOptions::default();
        options.set_snapshot(self.borrow_dependent());
        options
    }
}

pub(super) struct RocksSnapshot {
    get_options: ReadOptions,
    snapshot: OwnedSnapshot,
}

impl RocksSnapshot {
    pub fn new(db: Arc<DB>) -> Self {
        let snapshot = OwnedSnapshot::new(db, |db| db.snapshot());
        Self { get_options: snapshot.create_read_options(), snapshot }
    }
}

impl Snapshot for RocksSnapshot {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        let value = self.snapshot.borrow_owner().get_pinned_opt(key, &self.get_options)?;
        Ok(value.map(|value| value.to_vec()))
    }

    fn scan(&self, range: &KeyRange, direction: Direction, visit: &mut VisitRow) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let mut options = self.snapshot.create_read_options();
        // The host may have set a prefix extractor, which would otherwise truncate scans.
        options.set_total_order_seek(true);
        options.set_iterate_lower_bound(range.start.as_slice());
        if let Some(end) = &range.end {
            options.set_iterate_upper_bound(end.as_slice());
        }
        let mut rows = self.snapshot.borrow_owner().raw_iterator_opt(options);
        match direction {
            Direction::Forward => rows.seek(&range.start),
            Direction::Reverse => rows.seek_to_last(),
        }
        while rows.item().is_some_and(|(key, value)| visit(key, value).is_continue()) {
            match direction {
                Direction::Forward => rows.next(),
                Direction::Reverse => rows.prev(),
            }
        }
        Ok(rows.status()?)
    }
}
