//! The log's errors.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::Position;

/// The result of a log call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the log failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An I/O call failed. The error names the operation and the path.
    #[error("log I/O failed: {0}")]
    Io(#[source] Arc<io::Error>),
    /// Synced bytes are corrupt or missing.
    #[error(transparent)]
    Damaged(Box<Damage>),
    /// A segment was written by a later release.
    #[error("{} has log format {format}, which this release cannot read; upgrade", file.display())]
    Format {
        /// The segment.
        file: Box<Path>,
        /// Its format.
        format: u32,
    },
    /// The position is no longer in the log.
    #[error("the log no longer holds position {requested}; it starts at {first}")]
    Pruned {
        /// The requested position.
        requested: Position,
        /// The first position in the log.
        first: Position,
    },
    /// A repair would have to fill a gap of more than 2^28 positions.
    #[error(
        "more than 2^28 positions are missing after the start of {}, which is too many to fill; \
         restore a backup, or move that segment and the older ones away",
        .0.display()
    )]
    TooMuchLost(Box<Path>),
    /// One commit's entries do not fit into a frame.
    #[error("one commit would log more than 2 GiB; split it")]
    TooLarge,
    /// The log in this directory was opened read-only.
    #[error("the log in {} is open read-only", .0.display())]
    ReadOnly(Box<Path>),
    /// The log has been closed.
    #[error("the store is closed")]
    Closed,
}

/// The location and kind of corruption in the log.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the log is damaged: {}, offset {offset}: {problem}. Restore a backup, or run \
     `applyonce repair` to see what would have to be dropped",
    file.display()
)]
pub struct Damage {
    /// The segment file, or the log's directory if a file is missing.
    pub file: PathBuf,
    /// The offset of the first byte that may be corrupt.
    pub offset: u64,
    /// A description of the corruption.
    pub problem: &'static str,
}

impl Error {
    pub(crate) fn damaged(file: &Path, offset: u64, problem: &'static str) -> Self {
        Self::Damaged(Box::new(Damage { file: file.into(), offset, problem }))
    }
}

impl From<io::Error> for Error {
    fn from(cause: io::Error) -> Self {
        Self::Io(Arc::new(cause))
    }
}
