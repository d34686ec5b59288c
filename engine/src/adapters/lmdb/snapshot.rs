//! Reading the main database and the long keys as one map.

use std::ops::{Bound, ControlFlow};
use std::sync::Arc;

use heed::{RoTxn, WithoutTls};
use parking_lot::Mutex;

use super::long_keys::{self, DATABASE_NAME, LongKeys};
use super::{Database, MappedEnv};
use crate::{Direction, KeyRange, Result, Snapshot, VisitRow};

/// A read transaction serves one thread at a time, so a snapshot is several of them. They see the
/// same state because no write can run while [`begin`](Self::begin) does.
pub(super) struct LmdbSnapshot {
    read_txn_pool: Vec<Mutex<RoTxn<'static, WithoutTls>>>,
    map: Arc<MappedEnv>,
    rows: Database,
    /// `None` if there are none, so that scans skip the merge.
    long_keys: Option<LongKeys<'static>>,
}

impl LmdbSnapshot {
    pub fn begin(
        map: &Arc<MappedEnv>,
        rows: Database,
        mut long_keys: Option<LongKeys<'static>>,
        txn_count: usize,
    ) -> heed::Result<Self> {
        let mut read_txn_pool = Vec::new();
        for _ in 0..txn_count {
            let txn = map.env.clone().static_read_txn()?;
            if let Some(LongKeys(database)) = long_keys
                && database.is_empty(&txn)?
            {
                long_keys = None;
            }
            read_txn_pool.push(Mutex::new(txn));
        }
        Ok(Self { read_txn_pool, map: Arc::clone(map), rows, long_keys })
    }

    fn with_txn<T>(&self, read: impl FnOnce(&RoTxn) -> heed::Result<T>) -> Result<T> {
        let free_txn = self.read_txn_pool.iter().find_map(Mutex::try_lock);
        let txn = free_txn.unwrap_or_else(|| self.read_txn_pool[0].lock());
        Ok(self.map.with_mapping(|| read(&txn))??)
    }

    /// Visits `main_rows` merged with the long keys in `range`. No key is in both.
    fn visit_merged<'txn>(
        &self,
        txn: &'txn RoTxn,
        main_rows: impl Iterator<Item = heed::Result<(&'txn [u8], &'txn [u8])>>,
        mut range: KeyRange,
        direction: Direction,
        visit: &mut VisitRow,
    ) -> heed::Result<()> {
        let mut long_row = self.pop_long_row(txn, &mut range, direction)?;
        for main_row in main_rows.map(Some).chain([None]) {
            let main_row = main_row.transpose()?;
            while let Some((long_key, value)) = &long_row
                && main_row.is_none_or(|(key, _)| direction.compare(long_key, key).is_lt())
            {
                if visit(long_key, value).is_break() {
                    return Ok(());
                }
                long_row = self.pop_long_row(txn, &mut range, direction)?;
            }
            let flow = match main_row {
                Some((key, value)) if key != DATABASE_NAME.as_bytes() => visit(key, value),
                _ => ControlFlow::Continue(()),
            };
            if flow.is_break() {
                break;
            }
        }
        Ok(())
    }

    /// Finds the first long key in `range`, and narrows `range` to the keys after it.
    fn pop_long_row<'txn>(
        &self,
        txn: &'txn RoTxn,
        range: &mut KeyRange,
        direction: Direction,
    ) -> heed::Result<Option<long_keys::Row<'txn>>> {
        let Some(long_keys) = &self.long_keys else { return Ok(None) };
        let bound = match direction {
            Direction::Forward => Some(range.start.as_slice()),
            Direction::Reverse => range.end.as_deref(),
        };
        let Some((key, value)) = long_keys.seek(txn, bound, direction)? else { return Ok(None) };
        if !range.contains(&key) {
            return Ok(None);
        }
        *range = match direction {
            Direction::Forward => std::mem::take(range).above(&key),
            Direction::Reverse => std::mem::take(range).below(&key),
        };
        Ok(Some((key, value)))
    }
}

impl Snapshot for LmdbSnapshot {
    fn get(&self, key: &[u8]) -> Result<Option<Vec<u8>>> {
        self.with_txn(|txn| {
            if long_keys::is_long(key)
                && let Some(long_keys) = &self.long_keys
                && let Some(value) = long_keys.get(txn, key)?
            {
                return Ok(Some(value.to_vec()));
            }
            if key == DATABASE_NAME.as_bytes() {
                return Ok(None);
            }
            // Format 1 has long keys here too. LMDB limits the length only of the keys that it puts.
            Ok(self.rows.get(txn, key)?.map(<[u8]>::to_vec))
        })
    }

    fn scan(&self, range: &KeyRange, direction: Direction, visit: &mut VisitRow) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        // LMDB rejects an empty key even as a bound.
        let start = match range.start.as_slice() {
            [] => Bound::Unbounded,
            start => Bound::Included(start),
        };
        let bounds = (start, range.end.as_deref().map_or(Bound::Unbounded, Bound::Excluded));
        let long_range = if self.long_keys.is_some() { range.clone() } else { KeyRange::default() };
        self.with_txn(|txn| match direction {
            Direction::Forward => {
                let main_rows = self.rows.range(txn, &bounds)?;
                self.visit_merged(txn, main_rows, long_range, direction, visit)
            }
            Direction::Reverse => {
                let main_rows = self.rows.rev_range(txn, &bounds)?;
                self.visit_merged(txn, main_rows, long_range, direction, visit)
            }
        })
    }
}
