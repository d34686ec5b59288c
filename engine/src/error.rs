//! The error type of the engines and the write buffer.

use std::error::Error as StdError;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

/// The result of an engine or buffer call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an engine or the write buffer failed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Error {
    /// The disk failed, or space, memory or file descriptors ran out. The same call may succeed
    /// later.
    Io(Arc<io::Error>),
    /// The engine failed for an internal reason, such as corrupt files.
    Engine(Arc<dyn StdError + Send + Sync>),
    /// The view or snapshot has been released, or its buffer is closed.
    ViewExpired,
    /// One commit staged more than the buffer can address.
    CommitTooLarge,
    /// A write was attempted on an engine or buffer that was opened read-only.
    ReadOnly,
    /// The driver does not implement [`open_read_only`](crate::Driver::open_read_only).
    ReadOnlyUnsupported {
        /// The driver's name.
        driver: Box<str>,
        /// The engine's directory.
        directory: Box<Path>,
    },
}

impl Error {
    /// Wraps an engine's own error.
    pub fn engine(cause: impl Into<Box<dyn StdError + Send + Sync>>) -> Self {
        Self::Engine(cause.into().into())
    }

    /// Adds "cannot `operation` `path`" to an I/O or engine error.
    pub(crate) fn add_context(self, operation: &str, path: &Path) -> Self {
        self.add_prefix(format!("cannot {operation} {}", path.display()))
    }

    /// Prefixes the message of an I/O or engine error, and keeps its kind and its source.
    pub(crate) fn add_prefix(self, prefix: String) -> Self {
        match self {
            Self::Io(cause) => io::Error::new(cause.kind(), PrefixedError { prefix, cause }).into(),
            Self::Engine(cause) => Self::engine(PrefixedError { prefix, cause }),
            other => other,
        }
    }
}

// Not derived: `thiserror` would give the `Arc` as the source, which a caller cannot downcast.
impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match self {
            Self::Io(cause) => Some(&**cause),
            Self::Engine(cause) => Some(&**cause),
            _ => None,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Io(cause) => {
                write!(formatter, "I/O error in the storage engine: {cause}")?;
                if let Some(remedy) = suggest_remedy(cause) {
write!(formatter, "; {remedy}")?;
}
Ok(())
            }
            Self::Engine(cause) => write!(formatter, "the storage engine failed: {cause}"),
            Self::ViewExpired => formatter.write_str(
                "this view has expired (it outlived Builder::view_lifetime, a purge or install ran, \
                 or the engine was reopened after an error) or its store is closed",
            ),
            Self::CommitTooLarge => {
                formatter.write_str("one commit changes more than 3 GiB of stored rows; split it")
            }
            Self::ReadOnly => formatter
                .write_str("the storage engine was opened read-only; reopen the store for writing"),
            Self::ReadOnlyUnsupported { driver, directory } => write!(
                formatter,
                "cannot open {} read-only: the driver {driver:?} does not implement \
                 Driver::open_read_only",
                directory.display()
            ),
        }
    }
}

fn suggest_remedy(cause: &io::Error) -> Option<&'static str> {
    Some(match cause.kind() {
        io::ErrorKind::StorageFull => "free disk space",
        io::ErrorKind::QuotaExceeded => "free disk space or raise the disk quota",
        io::ErrorKind::FileTooLarge => "raise the file size limit (ulimit -f)",
        io::ErrorKind::OutOfMemory => "free memory or raise the address space limit (ulimit -v)",
        io::ErrorKind::PermissionDenied => "check the owner and permissions of the files",
        io::ErrorKind::ReadOnlyFilesystem => "open the store read-only, or remount it writable",
        // EMFILE has no stable `ErrorKind`.
        _ if cause.to_string().contains("Too many open files") => {
            "raise the limit on open files (ulimit -n)"
        }
        _ => return None,
    })
}

impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        Self::Io(Arc::new(cause))
    }
}

#[derive(Debug)]
struct PrefixedError<E: ?Sized> {
    prefix: String,
    cause: Arc<E>,
}

impl<E: fmt::Display + ?Sized> fmt::Display for PrefixedError<E> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}: {}", self.prefix, self.cause)
    }
}

impl StdError for PrefixedError<io::Error> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.cause)
    }
}

impl StdError for PrefixedError<dyn StdError + Send + Sync> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.cause)
    }
}
