//! Connection strings, and the session settings of every connection.

use crate::error::{Error, Result};
use crate::libpq::{Connection, ServerError};

/// Startup options, which take precedence over the defaults of the server, database and role.
/// [`Connection::connect`] sets `client_encoding`.
const SESSION_SETTINGS: &[&str] = &[
    // The text format of values and of table names.
    "DateStyle=ISO",
    "IntervalStyle=postgres",
    "TimeZone=UTC",
    "lc_monetary=C",
    "extra_float_digits=1",
    "bytea_output=hex",
    "search_path=pg_catalog",
    "quote_all_identifiers=off",
    // A copy parses the text of the row filter, and must select the same rows as the slot, or fail.
    "standard_conforming_strings=on",
    "array_nulls=on",
    "transform_null_equals=off",
    "gin_fuzzy_search_limit=0",
    "row_security=off",
    // Slot creation waits for running transactions, and a copy is one long transaction.
    "statement_timeout=0",
    "lock_timeout=0",
    "idle_in_transaction_session_timeout=0",
    "idle_session_timeout=0",
    // PostgreSQL's default. With 0, the sender of a dead connection would not release the slot.
    "wal_sender_timeout=60s",
    // A deferrable catalog query would block, and delay status updates.
    "default_transaction_deferrable=off",
    "client_min_messages=warning",
    "jit=off",
];

/// The first version with `transaction_timeout`. Older servers reject it as a startup option.
const TRANSACTION_TIMEOUT_VERSION: i32 = 170_000;
const MIN_SERVER_VERSION: i32 = 150_000;

/// The server, publication and slot to follow.
#[derive(clap::Args)]
pub struct Upstream {
    /// A libpq connection string or URI. Put the password in ~/.pgpass or PGPASSWORD
    connection: String,
    /// The publication to follow
    #[arg(long, value_name = "NAME")]
    pub publication: String,
    /// The replication slot, which the follower creates
    #[arg(long, value_name = "NAME", default_value = "applyonce", value_parser = parse_slot_name)]
    pub slot: String,
}

/// Connection strings that include the session settings for one server's version.
pub struct ConnectionStrings {
    pub query: String,
    pub replication: String,
}

fn parse_slot_name(name: &str) -> Result<String, &'static str> {
    let is_allowed = |byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
    if (1..64).contains(&name.len()) && name.bytes().all(is_allowed) {
        Ok(name.into())
    } else {
        Err("a slot name has 1 to 63 characters from a-z, 0-9 and _")
    }
}

impl Upstream {
    /// Connects once to read the server's version, on which the session settings depend.
    pub fn resolve_connection_strings(&self) -> Result<ConnectionStrings> {
        self.validate_connection_string()?;
        let mut settings = SESSION_SETTINGS.to_vec();
        let version = match open_connection(&self.build_connection_string("false", &settings)) {
            Ok(connection) => connection.server_version(),
            // `transaction_timeout` is not disabled yet, and can terminate the query that sets the encoding.
            Err(error) if error.to_string().contains("transaction timeout") => {
                TRANSACTION_TIMEOUT_VERSION
            }
            Err(error) => return Err(error),
        };
        if version < MIN_SERVER_VERSION {
            return Err(Error::UnsupportedVersion(version / 10_000));
        }
        if version >= TRANSACTION_TIMEOUT_VERSION {
            settings.push("transaction_timeout=0");
        }
        Ok(ConnectionStrings {
            query: self.build_connection_string("false", &settings),
            replication: self.build_connection_string("database", &settings),
        })
    }

    fn validate_connection_string(&self) -> Result {
        if self.connection.contains("options=") {
            return Err(Error::ConnectionString("cannot set `options`, which the follower sets"));
        }
        // libpq would parse the end of the password as the host, and print it in its errors.
        if let Some((_, after_scheme)) = self.connection.split_once("://")
            && let Some(authority) = after_scheme.split('?').next()
            && authority.matches('@').count() > 1
        {
            return Err(Error::ConnectionString("has more than one @; encode the others as %40"));
        }
        Ok(())
    }

    fn build_connection_string(&self, replication_mode: &str, settings: &[&str]) -> String {
        let base = self.connection.trim();
        let options = format!("-c{}", settings.join(" -c"));
        if !base.starts_with("postgres://") && !base.starts_with("postgresql://") {
            return format!("{base} replication={replication_mode} options='{options}'");
        }
        let separator = if base.contains('?') { '&' } else { '?' };
        let options = options.replace(' ', "%20").replace('=', "%3D");
        format!("{base}{separator}replication={replication_mode}&options={options}")
    }
}

/// Connects. libpq's syntax errors quote the connection string, so they are not passed on.
pub fn open_connection(connection_string: &str) -> Result<Connection> {
    const SAFE_MESSAGES: [&str; 2] = ["connection to server", "could not translate"];
    match Connection::connect(connection_string) {
        Err(ServerError::Connect(message))
            if !SAFE_MESSAGES.iter().any(|fragment| message.contains(fragment)) =>
        {
            let reason = "is invalid; psql prints the reason, which may show the password";
            Err(Error::ConnectionString(reason))
        }
        result => Ok(result?),
    }
}
