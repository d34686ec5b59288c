//! Setting a field to a value that was written from a stream.

use std::sync::Arc;

use applyonce_audit::{Op, Patch, Write};

use super::Draft;
use crate::error::{Error, Result};
use crate::write::StagedValue;

impl Draft<'_> {
    /// Patches the record so that `field` has the bytes of `value`. To replace the whole record,
    /// [`put`](Self::put) its other fields first.
    ///
    /// The log's readers get an ordinary `set` with the bytes. In [`writes`](Self::writes), a large
    /// value is a placeholder that no other transaction accepts.
    ///
    /// # Errors
    ///
    /// [`Error::Mismatch`] if another store has staged `value`; otherwise as [`write`](Self::write).
    pub fn set_staged(
        &mut self,
        table: &str,
        key: impl AsRef<[u8]>,
        field: &str,
        value: StagedValue,
    ) -> Result<()> {
        let key = key.as_ref();
        let patch = Patch::new().set(field, value.value);
        let Some(file) = value.file else { return self.patch(table, key, patch) };
        let values = &self.committer.node().values;
        if !Arc::ptr_eq(&file.files, values) {
            let remembered = values.get_directory().display().to_string().into();
            let given = "that of another handle".into();
            return Err(Error::Mismatch { what: "directory of staged values", remembered, given });
        }
        let names_only = Patch::new().unset(field);
        let limits = self.committer.settings().limits;
        limits.check_write(&Write::new(table, key, Op::Patch(names_only.as_ref())))?;
        self.push_checked_write(Write::new(table, key, Op::Patch(patch.as_ref())))?;
        self.staged_values.push(file);
        Ok(())
    }
}
