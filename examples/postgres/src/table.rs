//! A published table, and the conversion of its rows to records.

use std::collections::BTreeMap;

use applyonce::Value;
use pg_walstream::{ColumnData, ColumnInfo};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const BOOL_OID: u32 = 16;
/// `bigint`, `smallint` and `integer`.
const INTEGER_OIDS: [u32; 3] = [20, 21, 23];

pub type Tables = BTreeMap<String, Table>;

/// A row's values in column order. `None` is a TOASTed value that an update did not change.
pub type Row = Vec<Option<Value<'static>>>;

/// A row of `tables.sql`. While it stays the same, the slot sends every change to the table.
/// It is stored as JSON, so the serialized field names are fixed.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub id: u32,
    /// The qualified name, quoted as in SQL. It is also the table's name in the store.
    pub name: String,
    /// The schema and table name, unquoted.
    path: [String; 2],
    /// `pg_class.relreplident`.
    #[serde(rename = "identity")]
    replica_identity: char,
    columns: Vec<Column>,
    #[serde(rename = "key")]
    key_columns: Vec<String>,
    /// The `xmin` of each catalog row on which the published rows depend.
    #[serde(rename = "history")]
    catalog_xmins: Vec<u32>,
    /// The OID of the TOAST table, which a rewrite replaces and a truncate keeps.
    #[serde(rename = "toast")]
    toast_oid: u32,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Column {
    name: String,
    #[serde(rename = "kind")]
    type_oid: u32,
}

/// A table's data file. A truncate replaces it, and so does `SET UNLOGGED`, which the slot omits.
#[derive(PartialEq)]
pub struct Storage {
    /// `pg_class.relfilenode`.
    pub file_node: u32,
    /// The transaction that last changed the table's `pg_class` row.
    pub xmin: u32,
}

/// The publication's tables at one moment.
#[derive(Default)]
pub struct Catalog {
    pub tables: Tables,
    pub storage: BTreeMap<String, Storage>,
    /// The end of the flushed WAL just after the tables were read.
    pub flush_lsn: u64,
}

/// One column of a row, as the server sends it.
pub enum Cell<'a> {
    Null,
    Text(&'a [u8]),
    /// A TOASTed value that an update did not change.
    Unchanged,
}

impl<'a> From<&'a ColumnData> for Cell<'a> {
    fn from(data: &'a ColumnData) -> Self {
        if data.is_unchanged() {
            Self::Unchanged
        } else if data.is_null() {
            Self::Null
        } else {
            Self::Text(data.as_bytes())
        }
    }
}

impl Table {
    pub fn has_toast_table(&self) -> bool {
        self.toast_oid != 0
    }

    /// Rejects a table whose changes would not identify their record.
    pub fn from_json(json: &[u8]) -> Result<Self> {
        let table: Self =
            serde_json::from_slice(json).map_err(|_| Error::Malformed("table description"))?;
        let reason = if table.columns.is_empty() {
            "has no published column"
        } else if table.replica_identity == 'f' && table.key_columns.is_empty() {
            "has REPLICA IDENTITY FULL, and so needs a primary key that is not deferrable"
        } else if table.key_columns.iter().any(|name| table.find_column_index(name).is_none()) {
            "has a key column that is not published: it is generated, or not in the column list"
        } else {
            return Ok(table);
        };
        Err(Error::Table { name: table.name, reason })
    }

    fn find_column_index(&self, name: &str) -> Option<usize> {
        self.columns.iter().position(|column| column.name == name)
    }

    pub fn column_names(&self) -> impl Iterator<Item = &str> {
        self.columns.iter().map(|column| &*column.name)
    }

    fn has_columns(&self, received: &[ColumnInfo]) -> bool {
        let received = received.iter().map(|column| (&*column.name, column.type_id));
        let expected = self.columns.iter().map(|column| (&*column.name, column.type_oid));
        received.eq(expected)
    }

    /// Whether a Relation message describes the same columns and key as the catalog did.
    pub fn matches_relation(&self, replica_identity: u8, received: &[ColumnInfo]) -> bool {
        if !self.has_columns(received) || char::from(replica_identity) != self.replica_identity {
            return false;
        }
        // With FULL every column is flagged as a key, and with NOTHING none is.
        if matches!(self.replica_identity, 'f' | 'n') {
            return true;
        }
        received.iter().all(|column| {
            column.is_key() == self.key_columns.iter().any(|name| **name == *column.name)
        })
    }

    pub fn parse_row<'a>(&self, cells: impl Iterator<Item = Cell<'a>>) -> Result<Row> {
        self.columns.iter().zip(cells).map(|(column, cell)| column.parse_cell(cell)).collect()
    }

    /// Pairs each value that `row` has with its column's name.
    pub fn name_values(&self, row: Row) -> impl Iterator<Item = (&str, Value<'static>)> {
        self.columns.iter().zip(row).filter_map(|(column, value)| Some((&*column.name, value?)))
    }

    /// Builds the JSON array of the key's values, each from the first of `rows` that has it.
    /// Returns `None` if a value is in none of them, or if the table has no key.
    pub fn build_key(&self, rows: &[&Row]) -> Option<String> {
        if self.key_columns.is_empty() {
            return None;
        }
        let mut key = String::new();
        for name in &self.key_columns {
            let index = self.find_column_index(name)?;
            key.push(if key.is_empty() { '[' } else { ',' });
            match rows.iter().find_map(|row| row.get(index)?.as_ref())? {
                Value::Int(number) => key += &number.to_string(),
                Value::Json(text) => key += text,
                Value::Bytes(_) => return None,
            }
        }
        key.push(']');
        Some(key)
    }

    /// Builds the key of a complete new row. A published table without a key allows only inserts,
    /// so its rows are identified by `commit_lsn` and `row_number`.
    pub fn build_insert_key(&self, row: &Row, commit_lsn: u64, row_number: usize) -> String {
        self.build_key(&[row]).unwrap_or_else(|| format!("[{commit_lsn},{row_number}]"))
    }
}

impl Column {
    fn parse_cell(&self, cell: Cell) -> Result<Option<Value<'static>>> {
        let bytes = match cell {
            Cell::Unchanged => return Ok(None),
            Cell::Null => return Ok(Some(Value::Json("null".into()))),
            Cell::Text(bytes) => bytes,
        };
        let text = str::from_utf8(bytes).map_err(|_| Error::Malformed("UTF-8 in a column"))?;
        let value = if self.type_oid == BOOL_OID {
            Value::from(text == "t")
        } else if INTEGER_OIDS.contains(&self.type_oid) {
            Value::Int(text.parse().map_err(|_| Error::Malformed("integer in a column"))?)
        } else {
            Value::from(text)
        };
        Ok(Some(value))
    }
}
