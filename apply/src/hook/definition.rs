//! What a host declares about a hook.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use applyonce_audit::{Invalid, Limits};
use applyonce_engine::KeyRange;

use super::change::Change;
use super::rows::HookRows;
use crate::error::BoxError;
use crate::storage::Keyspace;

type HookFn = dyn Fn(&Change, &mut HookRows) -> Result<(), BoxError> + Send + Sync;

/// A function of the host that runs inside each commit that visibly changes or forgets a record.
///
/// ```
/// # use applyonce::{Hook, fields};
/// # let directory = tempfile::tempdir()?;
/// # let store = applyonce::Store::builder(&directory).open()?;
/// let has_customer = Hook::new("has_customer", 1, |change, rows| {
///     let Some(customer) = change.new.field("customer") else { return Ok(()) };
///     let key = customer.as_str().ok_or("the customer is not a string")?;
///     if change.is_local() && !rows.get_record("customers", &*key)?.exists() {
///         return Err("no such customer".into());
///     }
///     Ok(())
/// });
/// store.add_hook(has_customer.tables(["orders"]))?;
///
/// assert!(store.write(|tx| tx.put("orders", "1", fields! { "customer": "ada" })).is_err());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Hook {
    pub(crate) name: Box<str>,
    pub(crate) version: u32,
    /// `None` for all tables.
    pub(crate) tables: Option<BTreeSet<Box<str>>>,
    pub(super) function: Arc<HookFn>,
}

impl Hook {
    /// A hook on all tables. The store remembers `name` and `version`. A higher version clears the
    /// hook's rows, and calls `function` for each existing record.
    pub fn new(
        name: &str,
        version: u32,
        function: impl Fn(&Change, &mut HookRows) -> Result<(), BoxError> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), version, tables: None, function: Arc::new(function) }
    }

    /// Limits the hook to `tables`, so that writes to other tables do not pay for it. Another list
    /// rebuilds its rows, as a higher version does.
    ///
    /// It is not called for forgets in other tables either, so list every table whose payloads it
    /// copies into its rows.
    pub fn tables(mut self, tables: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.tables = Some(tables.into_iter().map(|table| table.as_ref().into()).collect());
        self
    }

    pub(crate) fn validate(&self) -> Result<(), Invalid> {
        Limits::check_name("hook name", &self.name)?;
        self.tables.iter().flatten().try_for_each(|table| Limits::check_name("table name", table))
    }

    pub(super) fn observes_table(&self, table: &str) -> bool {
        self.tables.as_ref().is_none_or(|tables| tables.contains(table))
    }

    /// The row keys of its tables, in order.
    pub(crate) fn list_record_ranges(&self) -> Vec<KeyRange> {
        match &self.tables {
            None => vec![Keyspace::Records.full_range()],
            Some(tables) => tables.iter().map(|name| Keyspace::Records.name_range(name)).collect(),
        }
    }
}

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Hook")
            .field("name", &self.name)
            .field("version", &self.version)
            .field("tables", &self.tables)
            .finish_non_exhaustive()
    }
}
