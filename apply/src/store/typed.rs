//! The methods that read and write a record as one of the host's serde types.

use applyonce_audit::Fields;
use applyonce_audit::key::{self, DecodeKey};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::Store;
use crate::error::Result;
use crate::read::View;
use crate::record::{Record, Scan};
use crate::write::Draft;

impl Record {
    /// Its [`fields`](Self::fields) as a struct or map, which may borrow from the record; `None` if
    /// it has none. A stub has only the fields that were kept for search.
    ///
    /// # Errors
    ///
    /// [`Error::Row`](crate::Error::Row) if a field is missing, or its value does not fit its type.
    pub fn to_row<'a, T: Deserialize<'a>>(&'a self) -> Result<Option<T>> {
        Ok(self.try_fields()?.map(|fields| fields.to_row()).transpose()?)
    }

    /// Decodes its key, which [`key::encode`] made.
    ///
    /// # Errors
    ///
    /// [`Error::Key`](crate::Error::Key) if the key is not the encoding of a `K`.
    pub fn decode_key<K: DecodeKey>(&self) -> Result<K> {
        Ok(key::decode(self.key())?)
    }
}

impl Store {
    /// As [`get`](Self::get), and then [`Record::to_row`].
    ///
    /// # Errors
    ///
    /// The errors of both.
    pub fn get_row<T: DeserializeOwned>(
        &self,
        table: &str,
        key: impl AsRef<[u8]>,
    ) -> Result<Option<T>> {
        self.get(table, key)?.to_row()
    }
}

impl View {
    /// As [`get`](Self::get), and then [`Record::to_row`].
    ///
    /// # Errors
    ///
    /// The errors of both.
    pub fn get_row<T: DeserializeOwned>(
        &self,
        table: &str,
        key: impl AsRef<[u8]>,
    ) -> Result<Option<T>> {
        self.get(table, key)?.to_row()
    }
}

impl Draft<'_> {
    /// As [`get`](Self::get), and then [`Record::to_row`].
    ///
    /// # Errors
    ///
    /// The errors of both.
    pub fn get_row<T: DeserializeOwned>(
        &mut self,
        table: &str,
        key: impl AsRef<[u8]>,
    ) -> Result<Option<T>> {
        self.get(table, key)?.to_row()
    }

    /// Replaces the record with the [members of `row`](Fields::from_row).
    ///
    /// # Errors
    ///
    /// [`Error::Row`](crate::Error::Row) if `row` does not convert, or as [`write`](Self::write).
    pub fn put_row(
        &mut self,
        table: &str,
        key: impl AsRef<[u8]>,
        row: &(impl Serialize + ?Sized),
    ) -> Result<()> {
        self.put(table, key, Fields::from_row(row)?)
    }
}

impl Scan<'_, Record> {
    /// Yields each record's [decoded key](Record::decode_key) and [row](Record::to_row). It skips
    /// relocated records, whose fields this node does not serve.
    pub fn into_rows<K: DecodeKey, T: DeserializeOwned>(
        self,
    ) -> impl Iterator<Item = Result<(K, T)>> {
        self.filter_map(|record| record.and_then(|record| convert_record(&record)).transpose())
    }
}

fn convert_record<K: DecodeKey, T: DeserializeOwned>(record: &Record) -> Result<Option<(K, T)>> {
    let Some(row) = record.to_row()? else { return Ok(None) };
    Ok(Some((record.decode_key()?, row)))
}
