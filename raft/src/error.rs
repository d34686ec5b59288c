//! The state machine's error type.

use std::io;
use std::path::PathBuf;

/// The result of a state machine's call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a state machine failed. openraft gets it inside an [`io::Error`], and stops the node.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The store has writes that other replicas may lack, and that could override those of the Raft
    /// log.
    #[error("the store has writes that did not come from the Raft log; use an empty directory")]
    ForeignWrites,
    /// An entry was applied a second time. Its first response is not stored.
    #[error("the store has already applied the entry with index {0}")]
    AlreadyApplied(u64),
    /// The file is not the snapshot that openraft's metadata describes. Nothing has been installed.
    #[error("the file is not the snapshot of {0}")]
    WrongSnapshot(String),
    /// A log id or a membership cannot be converted to or from JSON.
    #[error("cannot convert the applied log id or the membership to or from JSON: {0}")]
    Json(#[from] serde_json::Error),
    /// Reading or writing a snapshot file failed.
    #[error("I/O error on a snapshot file: {0}")]
    File(#[from] io::Error),
    /// A snapshot file cannot be created in the scratch directory.
    #[error("cannot create a snapshot file in {}: {source}", directory.display())]
    ScratchDirectory {
        /// The directory passed to [`StateMachine::open`](crate::StateMachine::open).
        directory: PathBuf,
        /// The operating system's error.
        source: io::Error,
    },
    /// The store failed.
    #[error(transparent)]
    Store(#[from] applyonce::Error),
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        Self::other(error)
    }
}
