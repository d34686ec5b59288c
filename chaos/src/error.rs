//! The errors that end a cycle or a campaign.

use applyonce::BoxError;

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// The reason why a cycle or a campaign ended early.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A field of the [`Plan`](crate::Plan) is out of range.
    #[error("invalid plan: {0}")]
    InvalidPlan(String),
    /// A node violated a requirement. Within a cycle, this fails only that cycle.
    #[error("{0}")]
    CheckFailed(String),
    /// An operation of the campaign itself failed.
    #[error("{context}: {source}")]
    Io {
        /// The operation or path.
        context: String,
        /// The underlying error.
        source: BoxError,
    },
    /// An external command failed.
    #[error("`{command}` failed: {stderr}")]
    Command {
        /// The program and its arguments.
        command: String,
        /// The command's standard error.
        stderr: String,
    },
    /// A prerequisite of privileged fault injection is missing.
    #[error("--privileged needs Linux, root, unshare, nsenter, ip, nft and libfaketime: {0}")]
    Unprivileged(#[source] Box<Error>),
    /// The process received SIGINT or SIGTERM.
    #[error("interrupted")]
    Interrupted,
}

impl Error {
    /// Returns a function for `map_err` that wraps an error in [`Error::Io`].
    pub(crate) fn with_context<E: Into<BoxError>>(
        context: impl ToString,
    ) -> impl FnOnce(E) -> Self {
        move |source| Self::Io { context: context.to_string(), source: source.into() }
    }
}
