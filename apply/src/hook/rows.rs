//! The rows that a hook keeps.

use std::fmt;
use std::sync::Arc;

use applyonce_audit::Invalid;
use applyonce_engine::Rows;

use super::change::Cause;
use crate::error::{BoxError, Result};
use crate::record::{HookTime, LocalNode, Record, Scan};
use crate::storage::{Journal, Keyspace};

type CheckFn = dyn FnOnce(&HookRows) -> Result<(), BoxError> + Send;

/// A check that a hook has deferred to the end of the transaction.
pub struct EndCheck {
    pub hook: Box<str>,
    pub cause: Cause,
    pub check: Box<CheckFn>,
}

/// One hook's own rows: an ordered map of bytes that commits atomically with the change.
pub struct HookRows<'a> {
    hook: &'a str,
    node: &'a Arc<LocalNode>,
    cause: Cause,
    journal: &'a mut Journal,
    end_checks: &'a mut Vec<EndCheck>,
}

impl<'a> HookRows<'a> {
    pub(super) fn new(
        hook: &'a str,
        node: &'a Arc<LocalNode>,
        cause: Cause,
        journal: &'a mut Journal,
        end_checks: &'a mut Vec<EndCheck>,
    ) -> Self {
        Self { hook, node, cause, journal, end_checks }
    }

    /// The maximum length of a hook row's key, which is more than that of a table name and a record
    /// key together.
    pub const KEY_BYTES: usize = 1600;

    /// The value of `key`.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if `key` exceeds [`KEY_BYTES`](Self::KEY_BYTES),
    /// or a storage error.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        get_hook_row(&self.journal.buffer, self.hook, key.as_ref())
    }

    /// Sets `key` to `value`.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get).
    pub fn put(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        self.set(key.as_ref(), Some(value.as_ref()))
    }

    /// Removes `key`, if it is there.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get).
    pub fn delete(&mut self, key: impl AsRef<[u8]>) -> Result<()> {
        self.set(key.as_ref(), None)
    }

    /// The keys and values, in byte order of the keys.
    pub fn scan(&self) -> Scan<'_, (Vec<u8>, Vec<u8>)> {
        Scan::new_raw(&self.journal.buffer, Keyspace::HookRows, self.hook)
    }

    /// A record of any table.
    ///
    /// Within a transaction it has the changes that the hooks have been called for so far, and in
    /// [`check_at_end`](Self::check_at_end) all of them. During an install it has its final state.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`](crate::Error::Invalid) if `table` or `key` exceeds the limits, or a
    /// storage error.
    pub fn get_record(&self, table: &str, key: impl AsRef<[u8]>) -> Result<Record> {
        let rows = &self.journal.buffer;
        Record::read(rows, self.node, table, key.as_ref(), &HookTime(rows))
    }

    /// The records of `table` that exist, as [`get_record`](Self::get_record) sees them.
    pub fn scan_records(&self, table: &str) -> Scan<'_, Record> {
        let rows = &self.journal.buffer;
        Scan::records(rows, Arc::clone(self.node), Some(table), HookTime(rows))
    }

    /// Runs `check` once the hooks have seen all of the transaction's changes. An error from it
    /// fails the transaction, as one from the hook does.
    ///
    /// A constraint across records belongs here, since a transaction may break it with one
    /// write and restore it with the next. A backfill or an install has no transactions, so
    /// there `check` runs when the hook returns.
    pub fn check_at_end(
        &mut self,
        check: impl FnOnce(&HookRows) -> Result<(), BoxError> + Send + 'static,
    ) {
        let check = Box::new(check);
        self.end_checks.push(EndCheck { hook: self.hook.into(), cause: self.cause, check });
    }

    fn set(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<()> {
        check_hook_key(key)?;
        self.journal.set(&Keyspace::HookRows.build_key(self.hook, key), value)
    }
}

impl fmt::Debug for HookRows<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("HookRows").field("hook", &self.hook).finish_non_exhaustive()
    }
}
pub fn check_hook_key(key: &[u8]) -> Result<(), Invalid> {
    let limit = HookRows::KEY_BYTES;
    if key.len() > limit {
        return Err(Invalid::TooLong { what: "key of a hook's row", bytes: key.len(), limit });
    }
    Ok(())
}

pub fn get_hook_row(rows: &impl Rows, hook: &str, key: &[u8]) -> Result<Option<Vec<u8>>> {
    check_hook_key(key)?;
    Ok(rows.get(&Keyspace::HookRows.build_key(hook, key))?)
}
