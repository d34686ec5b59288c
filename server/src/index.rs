//! Index definitions and queries in the text forms that the config, the routes and the commands
//! share.

use std::ops::Bound;

use applyonce::index::{Index, IndexScan};
use applyonce::{Invalid, Value};
use serde::{Deserialize, Serialize};

/// An index without its name: an `[indexes.NAME]` table, or the body of `PUT /v1/indexes/{name}`.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct IndexConfig {
    /// The table whose records it holds.
    pub table: String,
    /// The fields that it sorts by.
    pub fields: Vec<String>,
    /// Whether it refuses local duplicates.
    #[serde(default)]
    pub unique: bool,
    /// Whether it indexes each element of an array.
    #[serde(default)]
    pub multi_entry: bool,
}

impl IndexConfig {
    /// The definition of the index called `name`.
    pub fn build_index(&self, name: &str) -> Index {
        let mut index = Index::new(name, &self.table, &self.fields);
        index.is_unique = self.unique;
        index.is_multi_entry = self.multi_entry;
        index
    }
}

/// Why a query's value is invalid. The message does not quote the value.
#[derive(Debug, thiserror::Error)]
#[error("`{parameter}` must be a JSON value, such as 42 or \"text\" with its quotes: {cause}")]
pub struct InvalidValue {
    parameter: &'static str,
    #[source]
    cause: Invalid,
}

/// Parses the JSON `text` of `parameter`. Bare text is refused, so that `007` and `true` are never
/// taken for another type than was meant.
///
/// # Errors
/// If `text` is not a JSON value.
pub fn parse_value(parameter: &'static str, text: &str) -> Result<Value<'static>, InvalidValue> {
    Value::json(text).map(Value::into_owned).map_err(|cause| InvalidValue { parameter, cause })
}

/// The conditions of an index scan. All but `equal` apply to the field after the equal ones.
#[derive(Clone, Debug)]
pub struct IndexQuery {
    /// The values of the leading fields.
    pub equal: Vec<Value<'static>>,
    /// The lowest value.
    pub from: Option<Value<'static>>,
    /// The value that all must be below.
    pub to: Option<Value<'static>>,
    /// The highest value. It is ignored if there is a `to`.
    pub through: Option<Value<'static>>,
    /// The string or bytes that the value begins with.
    pub prefix: Option<Value<'static>>,
    /// Whether the order is descending.
    pub is_reverse: bool,
}

impl IndexQuery {
    /// Applies the conditions to `scan`.
    pub fn narrow<'a>(&self, scan: IndexScan<'a>) -> IndexScan<'a> {
        let mut scan = self.equal.iter().cloned().fold(scan, IndexScan::equal);
        let start = self.from.clone().map_or(Bound::Unbounded, Bound::Included);
        let end = match (&self.to, &self.through) {
            (Some(to), _) => Bound::Excluded(to.clone()),
            (None, through) => through.clone().map_or(Bound::Unbounded, Bound::Included),
        };
        if start != Bound::Unbounded || end != Bound::Unbounded {
            scan = scan.range((start, end));
        }
        if let Some(prefix) = &self.prefix {
            scan = scan.prefix(prefix.clone());
        }
        if self.is_reverse { scan.reverse() } else { scan }
    }
}
