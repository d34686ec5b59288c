//! Checks on opening a store, shared by the node and the commands.

use std::path::Path;

use applyonce::Store;

use crate::error::{Error, Result};

/// Converts the result of opening a store, adding `path` to I/O errors.
///
/// # Errors
/// If `opened` is an error.
pub fn add_path_context<T>(path: &Path, opened: applyonce::Result<T>) -> Result<T> {
    opened.map_err(|error| match error {
        applyonce::Error::MissingEngine(engine) => Error::MissingEngine(engine),
        applyonce::Error::Io(cause) => {
            Error::with_context(path.display())(std::io::Error::other(cause))
        }
        other => other.into(),
    })
}

/// Checks that `store` was opened for writing.
///
/// # Errors
/// If its directory is write-protected or belongs to another user.
pub fn check_not_read_only(store: &Store) -> Result {
    match store.check_health() {
        Err(error @ applyonce::Error::ReadOnly { .. }) => Err(error.into()),
        _ => Ok(()),
    }
}
