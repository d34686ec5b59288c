//! Adding the operation and the path to an I/O error.

use std::fmt::Display;
use std::io;
use std::path::Path;

#[derive(Debug, thiserror::Error)]
#[error("could not {operation}: {source}")]
struct OperationError {
    operation: String,
    source: io::Error,
}

/// The error keeps its kind, and has the original as its source.
pub trait IoContext<T>: Sized {
    /// `operation` completes the sentence "could not …".
    fn with_operation(self, operation: impl Display) -> io::Result<T>;

    fn with_path(self, verb: &str, path: &Path) -> io::Result<T> {
        self.with_operation(format_args!("{verb} {}", path.display()))
    }
}

impl<T> IoContext<T> for io::Result<T> {
    fn with_operation(self, operation: impl Display) -> Self {
        self.map_err(|source| {
            let operation = operation.to_string();
            io::Error::new(source.kind(), OperationError { operation, source })
        })
    }
}
