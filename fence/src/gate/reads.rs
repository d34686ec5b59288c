//! The delegated reads.

use std::fmt;
use std::ops::Bound;
use std::time::{Duration, Instant};

use applyonce::index::{IndexScan, PositionedRecord};
use applyonce::{Feed, Logged, Position, Record};

use super::{Access, Admission, Served, stale};
use crate::state::ShardState;
use crate::{Fence, Grant, Operation, Refusal, Result};

impl Fence {
    /// Reads the record `key` of the shard.
    ///
    /// # Errors
    /// [`Error::Refused`](crate::Error::Refused) with the first check that fails. Any other error
    /// if the store cannot be read, or the generation must advance and cannot.
    pub fn get(&self, access: &Access, key: &[u8]) -> Result<Served<Record>> {
        let store = &self.inner.store;
        let read = |shard: &ShardState| Ok(store.get(get_table_for_key(shard, key)?, key)?);
        let (shard, admission, record) = self.inner.run_read(access, Operation::Get, read)?;
        self.finish_read(access, shard, admission, |changed_key| changed_key == key, record)
    }

    /// Iterates over the shard's records whose keys begin with `prefix` and are greater than
    /// `after`. The iterator ends with [`Refusal::FenceMoved`] if the epoch ends.
    ///
    /// # Errors
    /// As [`get`](Self::get).
    pub fn scan(
        &self,
        access: &Access,
        prefix: &[u8],
        after: Option<&[u8]>,
    ) -> Result<Served<impl Iterator<Item = Result<Record>> + Send + use<>>> {
        let (shard, admission, view) =
            self.inner.run_read(access, Operation::Scan, |_| Ok(self.inner.store.view()))?;
        let range = &shard.config.range;
        let from = after.map_or(Bound::Unbounded, Bound::Excluded);
        let records = view
            .scan(&range.table)
            .prefix(&range.prefix)
            .prefix(prefix)
            .range::<&[u8]>((from, Bound::Unbounded));
        let records =
            EpochGuard::new(self, access, Operation::Scan, admission).wrap_iterator(records);
        self.finish_read(
            access,
            shard,
            admission,
            |changed_key| changed_key.starts_with(prefix) && Some(changed_key) > after,
            records,
        )
    }

    /// As [`scan`](Self::scan), over the shard's records in the index called `name`, each with its
    /// position. `narrow` sets the scan's conditions. The entries of the table's other shards are
    /// read and skipped, so limit the returned iterator and not the scan.
    ///
    /// # Errors
    /// As [`get`](Self::get), and if the index is unknown, unfinished or on another table.
    pub fn scan_index<F: FnOnce(IndexScan<'static>) -> IndexScan<'static>>(
        &self,
        access: &Access,
        name: &str,
        narrow: F,
    ) -> Result<Served<impl Iterator<Item = Result<PositionedRecord>> + Send + use<F>>> {
        let (shard, admission, view) =
            self.inner.run_read(access, Operation::Scan, |_| Ok(self.inner.store.view()))?;
        let range = shard.config.range.clone();
        let scan = view.index(name)?;
        if *scan.definition().table != *range.table {
            return Err(Refusal::OutsideShard.into());
        }
        let records = narrow(scan).with_positions().filter(move |item| match item {
            Ok((record, _)) => range.has_key(record.key()),
            Err(_) => true,
        });
        let records =
            EpochGuard::new(self, access, Operation::Scan, admission).wrap_iterator(records);
        // A write to any key of the shard could change the result.
        self.finish_read(access, shard, admission, |_| true, records)
    }

    /// Iterates over the logged writes to the record `key` of the shard. The iterator ends with
    /// [`Refusal::FenceMoved`] if the epoch ends.
    ///
    /// # Errors
    /// As [`get`](Self::get).
    pub fn history(
        &self,
        access: &Access,
        key: &[u8],
    ) -> Result<Served<impl Iterator<Item = Result<Logged>> + Send + use<>>> {
        let store = &self.inner.store;
        let read = |shard: &ShardState| {
            Ok((store.view().position()?, store.history(get_table_for_key(shard, key)?, key)?))
        };
        let (shard, admission, (end, history)) =
            self.inner.run_read(access, Operation::History, read)?;
        let history = stale::read_through(history, end);
        let history =
            EpochGuard::new(self, access, Operation::History, admission).wrap_iterator(history);
        self.finish_read(access, shard, admission, |changed_key| changed_key == key, history)
    }

    /// Subscribes to the shard's writes, at the log position `from` or else at the end of the log.
    /// A feed is unbounded, so it is never served stale.
    ///
    /// # Errors
    /// As [`get`](Self::get).
    pub fn feed(&self, access: &Access, from: Option<Position>) -> Result<FencedFeed> {
        let store = &self.inner.store;
        let access = Access { vector: None, ..*access };
        let read = |shard: &ShardState| {
            let feed = from.map_or_else(|| store.subscribe(), |from| store.read_log_from(from));
            Ok(feed.only_table(&shard.config.range.table))
        };
        let (_, admission, feed) = self.inner.run_read(&access, Operation::Feed, read)?;
        Ok(FencedFeed { feed, guard: EpochGuard::new(self, &access, Operation::Feed, admission) })
    }

    fn finish_read<T>(
        &self,
        access: &Access,
        shard: &ShardState,
        admission: Admission,
        is_key_read: impl Fn(&[u8]) -> bool,
        value: T,
    ) -> Result<Served<T>> {
        if let Some(stale) = admission.stale {
            stale::verify_stale_read(&self.inner.store, shard, access, stale, is_key_read)?;
        }
        Ok(Served { value, stale: admission.stale })
    }
}

fn get_table_for_key<'a>(shard: &'a ShardState, key: &[u8]) -> Result<&'a str> {
    let range = &shard.config.range;
    if range.has_key(key) { Ok(&range.table) } else { Err(Refusal::OutsideShard.into()) }
}

/// Confines a scan, history or feed to the epoch in which it started.
struct EpochGuard {
    fence: Fence,
    grant: Grant,
    shard: String,
    operation: Operation,
    admission: Admission,
}

impl EpochGuard {
    fn new(fence: &Fence, access: &Access, operation: Operation, admission: Admission) -> Self {
        Self {
            fence: fence.clone(),
            grant: access.grant.clone(),
            shard: access.shard.into(),
            operation,
            admission,
        }
    }

    fn check_epoch(&self) -> Result<()> {
        self.fence.inner.recheck_read(
            &Access::new(&self.grant, &self.shard),
            self.operation,
            self.admission,
        )
    }

    /// Checks the epoch after each item and at the end. The iterator stops after its first error.
    fn wrap_iterator<T, I: Iterator<Item = applyonce::Result<T>>>(
        self,
        items: I,
    ) -> impl Iterator<Item = Result<T>> + use<T, I> {
        let mut items = Some(items);
        std::iter::from_fn(move || {
            let item = items.as_mut()?.next().transpose();
            let item = self.check_epoch().and_then(|()| Ok(item?)).transpose();
            if !matches!(item, Some(Ok(_))) {
                items = None;
            }
            item
        })
    }
}

/// The writes to one shard, as they become durable. It fails permanently once the epoch ends.
pub struct FencedFeed {
    feed: Feed,
    guard: EpochGuard,
}

impl FencedFeed {
    /// Returns the position from which a new feed would resume.
    pub fn position(&self) -> Position {
        self.feed.position()
    }

    /// Returns the next transaction that writes to the shard, with only those writes, or `None`
    /// after `timeout`.
    ///
    /// # Errors
    /// [`Refusal::FenceMoved`] if the epoch has ended, and otherwise as [`Fence::get`].
    pub fn recv_timeout(&mut self, timeout: Duration) -> Result<Option<Logged>> {
        let started_at = Instant::now();
        let inner = &self.guard.fence.inner;
        let range = &inner.find_shard(&self.guard.shard)?.config.range;
        loop {
            let position = self.feed.position();
            let logged = self.feed.recv_timeout(timeout.saturating_sub(started_at.elapsed()))?;
            if let Err(error) = self.guard.check_epoch() {
                // `logged` is not delivered, so rewind the feed to it.
                self.feed = inner.store.read_log_from(position).only_table(&range.table);
                return Err(error);
            }
            let Some(logged) = logged else { return Ok(None) };
            let logged = logged.only(|write| range.is_affected_by(write));
            if logged.writes().next().is_some() {
                return Ok(Some(logged));
            }
        }
    }
}

impl fmt::Debug for FencedFeed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("FencedFeed")
            .field("shard", &self.guard.shard)
            .field("position", &self.position())
            .finish_non_exhaustive()
    }
}
