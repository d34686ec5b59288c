//! The crate's error type.

use std::io;
use std::path::{Path, PathBuf};

use applyonce::BoxError;

/// A result whose error is [`Error`] by default.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// Why a node could not be configured, started or reached. No message contains a secret.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The store failed.
    #[error(transparent)]
    Store(#[from] applyonce::Error),
    /// Replication failed.
    #[error(transparent)]
    Mesh(#[from] applyonce_mesh::Error),
    /// The fence failed.
    #[error(transparent)]
    Fence(#[from] applyonce_fence::Error),
    /// A key or certificate could not be generated.
    #[error("cannot generate a certificate: {0}")]
    Certificate(#[from] rcgen::Error),
    /// A config file could not be parsed.
    #[error("{}: line {line}: not a node's config: {message}", path.display())]
    Config {
        /// The config file.
        path: PathBuf,
        /// The line number, from 1.
        line: usize,
        /// The parser's message, without the text of the line.
        message: String,
    },
    /// A node's TLS files are invalid.
    #[error("{}: its TLS files cannot be used: {cause}", path.display())]
    Tls {
        /// The config file that names them.
        path: PathBuf,
        /// The error from loading them.
        #[source]
        cause: BoxError,
    },
    /// A node did not respond to the client's first request.
    #[error(
        "node {node} does not respond at {url}: {cause}; if it is stopped, pass its store directory"
    )]
    Unreachable {
        /// The node's name.
        node: String,
        /// The node's HTTP address.
        url: String,
        /// The connection error or timeout.
        #[source]
        cause: io::Error,
    },
    /// A request to a node failed.
    #[error("node {node}: {cause}")]
    Request {
        /// The node's name.
        node: String,
        /// The `code` of the error response; empty if there was none.
        code: String,
        /// The message of the error response, or the transport error.
        #[source]
        cause: BoxError,
    },
    /// The Cargo feature for this engine is not enabled.
    #[error("this build lacks the engine {0:?}; build it with `--features {0}`")]
    MissingEngine(Box<str>),
    /// The config has `[fence.etcd]`, but the Cargo feature `etcd` is not enabled.
    #[error("this build lacks the etcd witness; build it with `--features etcd`")]
    MissingEtcd,
    /// A system call failed.
    #[error("{context}: {cause}")]
    Io {
        /// The path or the operation.
        context: String,
        /// The system's error.
        #[source]
        cause: io::Error,
    },
    /// A file's content, owner or existence prevents the operation.
    #[error("{}: {reason}", path.display())]
    InvalidFile {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: &'static str,
    },
}

impl Error {
    pub(crate) fn invalid_file(path: &Path, reason: &'static str) -> Self {
        Self::InvalidFile { path: path.into(), reason }
    }

    /// Returns a function for `map_err` that adds `context` to an I/O error.
    pub(crate) fn with_context(context: impl ToString) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { context: context.to_string(), cause }
    }
}
