//! What a host declares about an index.

use applyonce_audit::{Invalid, Limits};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The definition of an index, for [`Store::create_index`](crate::Store::create_index).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[must_use]
pub struct Index {
    /// Its name, which no other index of the store has.
    pub name: String,
    /// The table whose records it holds.
    pub table: String,
    /// The fields that it sorts by, most significant first.
    pub fields: Vec<String>,
    /// Whether it is [`unique`](Self::unique).
    #[serde(rename = "unique")]
    pub is_unique: bool,
    /// Whether it is [`multi_entry`](Self::multi_entry).
    #[serde(rename = "multi_entry")]
    pub is_multi_entry: bool,
}

impl Index {
    /// The most fields that an index can have.
    pub const MAX_FIELDS: usize = 32;

    /// An index called `name` on `fields` of the records in `table`.
    pub fn new(name: &str, table: &str, fields: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let fields = fields.into_iter().map(|field| field.as_ref().into()).collect();
        Self {
            name: name.into(),
            table: table.into(),
            fields,
            is_unique: false,
            is_multi_entry: false,
        }
    }

    /// Refuses a local transaction that ends with a new duplicate. Records with a null or missing
    /// value in any of the fields are never duplicates.
    ///
    /// A replicated transaction is never refused. The duplicates that it makes, and those that
    /// were there before the index, are listed by [`View::violations`](crate::View::violations).
    pub fn unique(mut self) -> Self {
        self.is_unique = true;
        self
    }

    /// Indexes each distinct element of an array, such as a list of tags, and any other value as it
    /// is. A scan yields a record once for each of its elements that matches. Such an index has one
    /// field, and cannot be unique.
    pub fn multi_entry(mut self) -> Self {
        self.is_multi_entry = true;
        self
    }

    /// Checks the definition against the limits, as creating the index does.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for a name that is empty, too long or repeated; [`Error::InvalidIndex`]
    /// for a field count of 0 or above [`MAX_FIELDS`](Self::MAX_FIELDS), or a multi-entry index
    /// that is unique or has several fields.
    pub fn validate(&self) -> Result<()> {
        Limits::check_name("index name", &self.name)?;
        Limits::check_name("table name", &self.table)?;
        let field_count = self.fields.len();
        if !(1..=Self::MAX_FIELDS).contains(&field_count) {
            let reason =
                format!("it has {field_count} fields, and needs 1 to {}", Self::MAX_FIELDS);
            return Err(self.build_error(reason));
        }
        if self.is_multi_entry && (self.is_unique || field_count > 1) {
            return Err(self.build_error("a multi-entry index has one field, and is not unique"));
        }
        for (position, field) in self.fields.iter().enumerate() {
            // The empty name is that of an opaque row.
            if !field.is_empty() {
                Limits::check_name("field name", field)?;
            }
            if self.fields[..position].contains(field) {
                return Err(Invalid::Repeated(field.as_str().into()).into());
            }
        }
        Ok(())
    }

    pub(crate) fn build_error(&self, reason: impl Into<Box<str>>) -> Error {
        Error::InvalidIndex { index: self.name.as_str().into(), reason: reason.into() }
    }
}

/// One of a store's indexes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct IndexStatus {
    /// Its definition.
    #[serde(flatten)]
    pub index: Index,
    /// Whether its build has finished, so that it can be read.
    #[serde(rename = "ready")]
    pub is_ready: bool,
}
