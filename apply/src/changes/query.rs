//! Selecting changes, and opening a feed of them.

use std::fmt;
use std::sync::Arc;

use applyonce_engine::{BufferView, Rows};

use super::feed::ChangeFeed;
use super::filter::ChangeFilter;
use super::reader::ChangeReader;
use crate::error::{Error, Result};
use crate::inner::StoreInner;
use crate::model::ChangePosition;
use crate::read::{FeedDriver, View};
use crate::storage::{
    ChangeBounds, ChangeHead, Meta, build_change_cursor_key, decode_change_cursor,
};

/// A selection of changes, from which feeds are opened. By default it is every captured table.
#[derive(Clone)]
#[must_use]
pub struct ChangeQuery {
    inner: Arc<StoreInner>,
    filter: ChangeFilter,
}

impl ChangeQuery {
    pub(crate) fn new(inner: &Arc<StoreInner>) -> Self {
        Self { inner: Arc::clone(inner), filter: ChangeFilter::default() }
    }

    /// Selects `table`. Each further call adds another.
    ///
    /// Without it, enabling or disabling capture for any table invalidates the feed's positions.
    pub fn table(mut self, table: &str) -> Self {
        self.filter.add_table(table);
        self
    }

    /// Selects only the keys that begin with `prefix`.
    pub fn prefix(mut self, prefix: impl AsRef<[u8]>) -> Self {
        self.filter.key_prefix = prefix.as_ref().to_vec();
        self
    }

    /// A feed of the changes that become durable from now on.
    ///
    /// # Errors
    ///
    /// [`Error::NotCaptured`], or a storage error.
    pub fn subscribe(&self) -> Result<ChangeFeed> {
        self.inner.sync_deferred();
        self.inner.read(|rows| self.open_at_end(rows))
    }

    /// A view, and a feed of exactly the changes after it: the start of a copy.
    ///
    /// The view shows the whole store. It treats a record as expired only if its expiry precedes
    /// the feed.
    ///
    /// # Errors
    ///
    /// [`Error::NotCaptured`], or a storage error.
    #[track_caller]
    pub fn subscribe_with_view(&self) -> Result<(View, ChangeFeed)> {
        loop {
            let opened = View::new(&self.inner).with_reported_expiries().and_then(|view| {
                let feed = self.open_at_end(&view.rows)?;
                Ok((view, feed))
            });
            match opened {
                Err(Error::Engine(applyonce_engine::Error::ViewExpired)) => {
                    self.inner.check_open()?
                }
                opened => return opened,
            }
        }
    }

    /// A feed of the changes from `position` on.
    ///
    /// # Errors
    ///
    /// [`Error::ChangesUnavailable`] if the store does not have them all, or `position` is not from
    /// its history; [`Error::NotCaptured`]; or a storage error.
    pub fn read_from(&self, position: ChangePosition) -> Result<ChangeFeed> {
        self.inner.sync_deferred();
        self.inner.read(|rows| self.open_at(rows, position))
    }

    /// A feed from the oldest position that is still valid.
    ///
    /// # Errors
    ///
    /// [`Error::NotCaptured`], or a storage error.
    pub fn read_retained(&self) -> Result<ChangeFeed> {
        self.inner.sync_deferred();
        self.inner.read(|rows| {
            let bounds = ChangeBounds::load(rows)?;
            self.open_at(rows, bounds.first.max(self.filter.get_captured_since(&bounds)?))
        })
    }

    /// A feed from the [cursor](crate::Store::save_change_cursor) `name`, or `None` if there is no
    /// such cursor.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if `name` exceeds the limits, or as [`read_from`](Self::read_from).
    pub fn resume_cursor(&self, name: &str) -> Result<Option<ChangeFeed>> {
        let key = build_change_cursor_key(name)?;
        self.inner.sync_deferred();
        self.inner.read(|rows| match rows.get(&key)? {
            Some(row) => self.open_at(rows, decode_change_cursor(&row)?).map(Some),
            None => Ok(None),
        })
    }

    fn open_at_end(&self, rows: &BufferView) -> Result<ChangeFeed> {
        self.open_at(rows, ChangeHead::load(rows)?.next)
    }

    fn open_at(&self, rows: &BufferView, position: ChangePosition) -> Result<ChangeFeed> {
        let bounds = ChangeBounds::load(rows)?;
        self.filter.check_complete_from(&bounds, position)?;
        bounds.check_position(rows, position)?;
        let reader = ChangeReader::new(&self.inner, self.filter.clone(), position);
        Ok(ChangeFeed(FeedDriver::new(&self.inner, reader)))
    }
}

impl fmt::Debug for ChangeQuery {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("ChangeQuery").finish_non_exhaustive()
    }
}
