//! The follower's errors.

use applyonce::Invalid;
use pg_walstream::{Lsn, ReplicationError};

use crate::libpq::ServerError;

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] applyonce::Error),
    #[error(transparent)]
    Server(#[from] ServerError),
    /// An LSN that cannot be parsed, or a name that cannot be quoted.
    #[error(transparent)]
    Syntax(#[from] ReplicationError),
    #[error("the connection string {0}")]
    ConnectionString(&'static str),
    #[error("malformed {0}")]
    Malformed(&'static str),
    #[error("cannot parse a replication message: {0}")]
    InvalidMessage(ReplicationError),
    #[error("the server is PostgreSQL {0}; 15 or later is required")]
    UnsupportedVersion(i32),
    #[error("publication {name:?} {reason}")]
    Publication { name: String, reason: &'static str },
    #[error("table {name} {reason}")]
    Table { name: String, reason: &'static str },
    #[error("table {0} changed during its copy")]
    ChangedDuringCopy(String),
    #[error("slot {name:?} {reason}")]
    Slot { name: String, reason: &'static str },
    #[error("the store holds other data; give the follower its own directory")]
    ForeignStore,
    #[error("the store follows {stored}, not {requested}; --recopy replaces its tables")]
    UpstreamMismatch { stored: String, requested: String },
    #[error(
        "the store (LSN {store_lsn}) is ahead of the server (LSN {server_lsn}): the server was \
         rolled back, or another program wrote to the store. Follow into a new directory, or run \
         once with --recopy after the server has passed LSN {store_lsn}"
    )]
    StoreAhead { store_lsn: Lsn, server_lsn: Lsn },
    #[error(
        "the store has diverged from the server: the server was rolled back, or another program \
         wrote to the store. Run once with --recopy"
    )]
    Diverged,
    #[error("table {table} at LSN {lsn}: {cause}. {remedy}")]
    LimitExceeded { table: String, lsn: Lsn, cause: Invalid, remedy: &'static str },
    #[error(
        "{location} has text that the server cannot convert to UTF-8: {cause}. Correct the value \
         or unpublish its column, and then run once with --recopy"
    )]
    InvalidEncoding { location: String, cause: ServerError },
    #[error(
        "the publication was missing at a change that the slot has not sent yet; run once with \
         --recopy"
    )]
    PublicationWasMissing,
}

impl Error {
    pub fn from_exceeded_limit(table: &str, lsn: u64, cause: Invalid) -> Self {
        let remedy = match cause {
            Invalid::TooLong { what: "key", .. } => {
                "Shorten the key or unpublish the table, and then run once with --recopy"
            }
            _ => {
                "Raise --transaction-mib or --value-mib. To skip a transaction, or a row that has \
                 since been changed, run once with --recopy"
            }
        };
        Self::LimitExceeded { table: table.into(), lsn: Lsn::new(lsn), cause, remedy }
    }

    /// Converts an error of the replication stream.
    pub fn from_stream_error(cause: ServerError) -> Self {
        // The server decodes each change with the catalog as it was at that change.
        let message = cause.to_string();
        if message.contains("publication \"") && message.contains("does not exist") {
            return Self::PublicationWasMissing;
        }
        Self::from_row_error(cause, "a change in the slot")
    }

    /// Converts an error that the server raised while it was sending the rows of `location`.
    pub fn from_row_error(cause: ServerError, location: &str) -> Self {
        match cause.sqlstate() {
            // character_not_in_repertoire, untranslatable_character
            Some("22021" | "22P05") => Self::InvalidEncoding { location: location.into(), cause },
            _ => cause.into(),
        }
    }
}
