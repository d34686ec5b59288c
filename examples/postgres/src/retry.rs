//! Which errors are retried.

use crate::error::Error;
use crate::libpq::ServerError;

/// Every other SQLSTATE would recur in the next session.
const TRANSIENT_SQLSTATES: &[&str] = &[
    "08000", // connection_exception
    "08003", // connection_does_not_exist
    "08006", // connection_failure
    "40001", // serialization_failure
    "40P01", // deadlock_detected
    "53000", // insufficient_resources
    "53100", // disk_full
    "53200", // out_of_memory
    "53300", // too_many_connections
    "55006", // object_in_use: the previous session's sender still holds the slot
    "55P03", // lock_not_available
    "57014", // query_canceled: timeouts are disabled, so by an administrator
    "57P01", // admin_shutdown
    "57P02", // crash_shutdown
    "57P03", // cannot_connect_now
];

/// libpq gives no SQLSTATE for a failed connection attempt, so those are classified by message.
const TRANSIENT_CONNECT_MESSAGES: &[&str] = &[
    "the database system is",
    "too many",
    "connection slots are reserved",
    "max_wal_senders",
    "terminating connection",
    "server closed the connection",
    "could not receive data",
    "could not send data",
];
const PERMANENT_CONNECT_MESSAGES: &[&str] = &[
    "authentication failed",
    "unsupported",
    "does not exist",
    "pg_hba.conf",
    "not permitted to log in",
    "permission denied",
    "must be superuser",
    "not currently accepting connections",
    "no password supplied",
    "certificate",
    "SSL was required",
    "parameter \"",
];

/// Whether `error` can clear without a change to the data, schema, configuration or arguments.
pub fn is_transient(error: &Error) -> bool {
    match error {
        Error::ChangedDuringCopy(_) => true,
        Error::Server(cause) => is_transient_server_error(cause),
        _ => false,
    }
}

fn is_transient_server_error(error: &ServerError) -> bool {
    match error {
        ServerError::Response { sqlstate, .. } => TRANSIENT_SQLSTATES.contains(&sqlstate.as_str()),
        ServerError::Io(_) => true,
        ServerError::NulByte => false,
        // One message can cover several attempts (per host, with and without TLS), and one
        // transient failure among them suffices. An unknown message is retried, because it can be
        // a translation of "the database system is starting up".
        ServerError::Connect(message) => {
            contains_any(message, TRANSIENT_CONNECT_MESSAGES)
                || !contains_any(message, PERMANENT_CONNECT_MESSAGES)
        }
    }
}

fn contains_any(message: &str, fragments: &[&str]) -> bool {
    fragments.iter().any(|fragment| message.contains(fragment))
}
