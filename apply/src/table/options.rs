//! The options of one table, as a program declares them.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use applyonce_audit::Value;

use crate::error::BoxError;
use crate::merge::MergeFn;
use crate::storage::StoredTable;

/// The options of one table. The store remembers them, so that every program applies them.
///
/// ```
/// # use applyonce::{Store, TableOptions, WriteOutcome, Transaction};
/// # let directory = tempfile::tempdir()?;
/// let options = TableOptions::new().update_only();
/// let store = Store::builder(&directory).table("users", options).open()?;
///
/// let outcome = store.apply(Transaction::new("b", 1).add("users", "ada", "logins", 1))?;
/// assert_eq!(outcome.writes(), [WriteOutcome::NoRecord]);
/// assert!(!store.get("users", "ada")?.exists());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct TableOptions {
    pub(crate) stored: StoredTable,
    pub(crate) merge_call: Option<Arc<MergeFn>>,
}

impl TableOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes a patch change only a record that exists, so that a late patch cannot bring back part
    /// of a deleted one. Give every replica the same. It can be changed only on an empty table.
    pub fn update_only(self) -> Self {
        self.set_update_only(true)
    }

    /// Turns [`update_only`](Self::update_only) on or off.
    pub fn set_update_only(mut self, is_update_only: bool) -> Self {
        self.stored.is_update_only = is_update_only;
        self
    }

    /// Records each change with the old and the new record, for a change feed.
    pub fn capture_changes(self) -> Self {
        self.set_capture_changes(true)
    }

    /// Turns [`capture_changes`](Self::capture_changes) on or off.
    pub fn set_capture_changes(mut self, captures_changes: bool) -> Self {
        self.stored.captures_changes = captures_changes;
        self
    }

    /// Sets the function for the table's `merge` edits. Give every replica the same. A table can
    /// get its first function at any time, but another only while it is empty.
    pub fn merge(mut self, function: MergeFunction) -> Self {
        self.stored.merge_function = Some(function.name);
        self.stored.is_commutative = function.is_commutative;
        self.merge_call = Some(function.call);
        self
    }

    /// Sets the fields that every node holds of a record, also outside its residency and after an
    /// eviction; none by default. Give every replica the same. They can be changed only while no
    /// record of the table has a residency or is evicted.
    pub fn stub_fields(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let names: BTreeSet<Box<str>> =
            names.into_iter().map(|name| name.as_ref().into()).collect();
        self.stored.stub_fields = names.into_iter().collect();
        self
    }

    /// Declares that the bodies are copies of data that lives elsewhere, so that
    /// [eviction](crate::Store::evict) may drop the last one. Give every replica the same.
    pub fn cache(self) -> Self {
        self.set_cache(true)
    }

    /// Turns [`cache`](Self::cache) on or off. It cannot be turned off while a record is evicted.
    pub fn set_cache(mut self, is_cache: bool) -> Self {
        self.stored.is_cache = is_cache;
        self
    }

    /// Limits the disk space of the table's [fills](crate::Store::fill) on this node, and in a
    /// [cache](Self::cache) also of its bodies. The store evicts the least recently used ones.
    /// Replicas can have different budgets.
    pub fn budget_bytes(self, bytes: u64) -> Self {
        self.set_budget_bytes(Some(bytes))
    }

    /// Sets or removes the [budget](Self::budget_bytes).
    pub fn set_budget_bytes(mut self, bytes: Option<u64>) -> Self {
        self.stored.budget_bytes = bytes;
        self
    }

    /// The [budget](Self::budget_bytes).
    pub fn get_budget_bytes(&self) -> Option<u64> {
        self.stored.budget_bytes
    }

    /// The [stub fields](Self::stub_fields), sorted.
    pub fn get_stub_fields(&self) -> impl Iterator<Item = &str> {
        self.stored.stub_fields.iter().map(|name| &**name)
    }

    /// Whether the table is a [cache](Self::cache).
    pub fn is_cache(&self) -> bool {
        self.stored.is_cache
    }

    /// Whether patches are [update-only](Self::update_only).
    pub fn is_update_only(&self) -> bool {
        self.stored.is_update_only
    }

    /// Whether changes are [captured](Self::capture_changes).
    pub fn captures_changes(&self) -> bool {
        self.stored.captures_changes
    }

    /// The name of the [merge function](Self::merge).
    pub fn merge_function(&self) -> Option<&str> {
        self.stored.merge_function.as_deref()
    }
}

impl From<StoredTable> for TableOptions {
    fn from(stored: StoredTable) -> Self {
        Self { stored, merge_call: None }
    }
}

impl fmt::Debug for TableOptions {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_tuple("TableOptions").field(&self.stored).finish()
    }
}

/// A named, pure function that combines a field's value with the operand of a `merge` edit.
#[derive(Clone)]
#[must_use]
pub struct MergeFunction {
    name: Box<str>,
    is_commutative: bool,
    pub(super) call: Arc<MergeFn>,
}

impl MergeFunction {
    /// `function` gets the field's name, its value if it has one, and the operand. An error or a
    /// panic refuses the operand, and leaves the field as it is.
    ///
    /// The store calls it again for the same operand after a late write or a crash, so equal
    /// arguments must give an equal result, byte for byte, in every program that uses `name`.
    pub fn new(
        name: &str,
        function: impl Fn(&str, Option<&Value>, &Value) -> Result<Value<'static>, BoxError>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self { name: name.into(), is_commutative: false, call: Arc::new(function) }
    }

    /// Declares that the order of operands changes neither the result's bytes nor which operands
    /// are refused. A late operand then costs one call.
    pub fn commutative(mut self) -> Self {
        self.is_commutative = true;
        self
    }
}

impl fmt::Debug for MergeFunction {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("MergeFunction").field("name", &self.name).finish_non_exhaustive()
    }
}
