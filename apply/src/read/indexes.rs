//! The methods of [`View`] that read indexes.

use super::View;
use crate::error::Result;
use crate::index::{IndexCatalog, IndexReader, IndexScan, IndexStatus, Violations};
use crate::storage::Meta;

impl View {
    /// The records in the index called `name`. Narrow the scan for a lookup or a range.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownIndex`](crate::Error::UnknownIndex);
    /// [`Error::IndexNotReady`](crate::Error::IndexNotReady) if its build had not finished when the
    /// view was taken; if the view has expired; or on a storage error.
    pub fn index(&self, name: &str) -> Result<IndexScan<'static>> {
        Ok(IndexScan::new(self.open_index(name)?))
    }

    /// The duplicates in the unique index called `name`.
    ///
    /// # Errors
    ///
    /// As [`index`](Self::index), and [`Error::InvalidIndex`](crate::Error::InvalidIndex) if it is
    /// not unique.
    pub fn violations(&self, name: &str) -> Result<Violations<'static>> {
        Violations::new(self.open_index(name)?)
    }

    /// The store's indexes, in order of their names.
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn indexes(&self) -> Result<Vec<IndexStatus>> {
        Ok(IndexCatalog::load(&self.rows)?.into_statuses())
    }

    fn open_index(&self, name: &str) -> Result<IndexReader<'static>> {
        let view = self.clone();
        IndexReader::open(name, self.rows.clone(), move |table, key| view.get(table, key))
    }
}
