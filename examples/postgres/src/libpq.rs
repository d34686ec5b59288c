//! A blocking connection on libpq, and the crate's only unsafe code.
//!
//! `pg_walstream`'s own libpq connection is not used: it reads once per edge-triggered readiness
//! event, so it hangs on a message that spans several TLS records or fills the TCP window.
#![expect(unsafe_code, reason = "calls libpq")]

use std::ffi::{CStr, CString, c_char, c_int};
use std::time::Duration;
use std::{ptr, slice};

use pq_sys::{self as pq, ConnStatusType, ExecStatusType};

/// `PG_DIAG_SQLSTATE`.
const SQLSTATE_FIELD: c_int = b'C' as c_int;

type Result<T = ()> = std::result::Result<T, ServerError>;

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    /// libpq reports no SQLSTATE for a failed connection attempt.
    #[error("{0}")]
    Connect(String),
    #[error("connection lost: {0}")]
    Io(String),
    #[error("[{sqlstate}] {message}")]
    Response { sqlstate: String, message: String },
    #[error("a connection string or statement contains a NUL byte")]
    NulByte,
}

impl ServerError {
    pub fn sqlstate(&self) -> Option<&str> {
        match self {
            Self::Response { sqlstate, .. } => Some(sqlstate),
            _ => None,
        }
    }
}

/// The values of one row as text, with NULL as the empty string.
pub type TextRow = Vec<String>;

enum CopyData {
    Message(Vec<u8>),
    Incomplete,
    End,
}

/// The pointer is owned, and valid until drop. libpq treats a null pointer as a failed connection.
pub struct Connection(*mut pq::PGconn);

impl Connection {
    /// Connects with UTF-8 as the client encoding, on which the quoting of literals depends.
    pub fn connect(connection_string: &str) -> Result<Self> {
        let connection_string = to_c_string(connection_string)?;
        // SAFETY: the argument is a C string.
        let connection = Self(unsafe { pq::PQconnectdb(connection_string.as_ptr()) });
        // SAFETY: see `Connection`.
        if unsafe { pq::PQstatus(connection.0) } != ConnStatusType::CONNECTION_OK {
            return Err(ServerError::Connect(connection.get_error_message()));
        }
        // SAFETY: see `Connection`; the encoding is a C string.
        if unsafe { pq::PQsetClientEncoding(connection.0, c"UTF8".as_ptr()) } != 0 {
            return Err(ServerError::Io(connection.get_error_message()));
        }
        Ok(connection)
    }

    /// The server's `server_version_num`.
    pub fn server_version(&self) -> i32 {
        // SAFETY: see `Connection`.
        unsafe { pq::PQserverVersion(self.0) }
    }

    /// Runs `statement` and returns its rows. A `COPY` or `START_REPLICATION` is only started.
    pub fn execute(&mut self, statement: &str) -> Result<Vec<TextRow>> {
        let statement = to_c_string(statement)?;
        // SAFETY: see `Connection`; the statement is a C string.
        let result = QueryResult(unsafe { pq::PQexec(self.0, statement.as_ptr()) });
        self.check_result(&result)?;
        Ok(result.to_rows())
    }

    /// Blocks for the next row of a `COPY TO STDOUT`. Returns `None` after the last.
    pub fn read_copy_row(&mut self) -> Result<Option<Vec<u8>>> {
        match self.get_copy_data(true)? {
            CopyData::Message(row) => Ok(Some(row)),
            CopyData::Incomplete | CopyData::End => Ok(None),
        }
    }

    /// Returns the next message of the replication stream, or `None` if one read of the socket does
    /// not complete it. Never blocks on an open stream.
    pub fn try_read_message(&mut self) -> Result<Option<Vec<u8>>> {
        let mut data = self.get_copy_data(false)?;
        if matches!(data, CopyData::Incomplete) {
            // SAFETY: see `Connection`.
            self.check_io(unsafe { pq::PQconsumeInput(self.0) } == 1)?;
            data = self.get_copy_data(false)?;
        }
        match data {
            CopyData::Message(message) => Ok(Some(message)),
            CopyData::Incomplete => Ok(None),
            CopyData::End => Err(ServerError::Io("the server ended the stream".into())),
        }
    }

    /// Returns whether the socket became readable within `timeout`. The TLS library can buffer input
    /// that the socket no longer shows, so the caller must read after a timeout too.
    pub fn wait_for_input(&self, timeout: Duration) -> bool {
        // SAFETY: see `Connection`.
        let socket = unsafe { pq::PQsocket(self.0) };
        let mut request = libc::pollfd { fd: socket, events: libc::POLLIN, revents: 0 };
        let timeout_ms = c_int::try_from(timeout.as_millis()).unwrap_or(c_int::MAX);
        // SAFETY: `request` is one valid `pollfd`. The next read reports any error of the socket.
        unsafe { libc::poll(&raw mut request, 1, timeout_ms) > 0 }
    }

    /// Sends one message on the replication stream.
    pub fn send_message(&mut self, message: &[u8]) -> Result {
        let length = c_int::try_from(message.len()).unwrap_or(c_int::MAX);
        // SAFETY: see `Connection`; `message` has at least `length` bytes.
        let is_sent = unsafe {
            pq::PQputCopyData(self.0, message.as_ptr().cast(), length) == 1
                && pq::PQflush(self.0) == 0
        };
        self.check_io(is_sent)
    }

    /// Returns `Incomplete` only if `is_blocking` is false.
    fn get_copy_data(&mut self, is_blocking: bool) -> Result<CopyData> {
        let mut buffer = ptr::null_mut();
        // SAFETY: see `Connection`; `buffer` is a valid output parameter.
        let length = unsafe { pq::PQgetCopyData(self.0, &raw mut buffer, (!is_blocking).into()) };
        match length {
            // SAFETY: libpq has allocated `length` bytes at `buffer`, which the caller must free.
            1.. => unsafe {
                let message = slice::from_raw_parts(buffer.cast::<u8>(), length as usize).to_vec();
                pq::PQfreemem(buffer.cast());
                Ok(CopyData::Message(message))
            },
            0 => Ok(CopyData::Incomplete),
            -1 => {
                // SAFETY: see `Connection`.
                self.check_result(&QueryResult(unsafe { pq::PQgetResult(self.0) }))?;
                Ok(CopyData::End)
            }
            _ => Err(ServerError::Io(self.get_error_message())),
        }
    }

    fn check_result(&self, result: &QueryResult) -> Result {
        use ExecStatusType::{PGRES_BAD_RESPONSE, PGRES_FATAL_ERROR};
        // SAFETY: see `QueryResult`.
        let status = unsafe { pq::PQresultStatus(result.0) };
        if !matches!(status, PGRES_FATAL_ERROR | PGRES_BAD_RESPONSE) {
            return Ok(());
        }
        // SAFETY: see `QueryResult`; the field is null or a C string that `result` owns.
        let sqlstate = unsafe { copy_string(pq::PQresultErrorField(result.0, SQLSTATE_FIELD)) };
        let message = self.get_error_message();
        if sqlstate.is_empty() {
            return Err(ServerError::Io(message));
        }
        Err(ServerError::Response { sqlstate, message })
    }

    fn check_io(&self, has_succeeded: bool) -> Result {
        if has_succeeded { Ok(()) } else { Err(ServerError::Io(self.get_error_message())) }
    }

    fn get_error_message(&self) -> String {
        // SAFETY: see `Connection`; the message is a C string that the connection owns.
        unsafe { copy_string(pq::PQerrorMessage(self.0)) }.trim_end().into()
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: the pointer is owned, and not used again.
        unsafe { pq::PQfinish(self.0) }
    }
}

/// The pointer is owned, and valid until drop. libpq treats a null pointer as a fatal error.
struct QueryResult(*mut pq::PGresult);

impl QueryResult {
    fn to_rows(&self) -> Vec<TextRow> {
        // SAFETY: see `QueryResult`; the indexes are in range, and each value is a C string.
        unsafe {
            let copy_row = |row| {
                let columns = 0..pq::PQnfields(self.0);
                columns.map(|column| copy_string(pq::PQgetvalue(self.0, row, column))).collect()
            };
            (0..pq::PQntuples(self.0)).map(copy_row).collect()
        }
    }
}

impl Drop for QueryResult {
    fn drop(&mut self) {
        // SAFETY: the pointer is owned, and not used again.
        unsafe { pq::PQclear(self.0) }
    }
}

fn to_c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| ServerError::NulByte)
}

/// # Safety
///
/// `pointer` must be null, which gives the empty string, or point to a C string.
unsafe fn copy_string(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: guaranteed by the caller.
    unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned()
}
