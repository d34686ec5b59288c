//! The errors of all commands.

use std::io;
use std::str::Utf8Error;

use applyonce::Position;

pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// Why a command failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] applyonce::Error),
    #[error(transparent)]
    Json(#[from] applyonce::JsonError),
    #[error(transparent)]
    Invalid(#[from] applyonce::Invalid),
    #[error(transparent)]
    Mesh(#[from] applyonce_mesh::Error),
    #[error(transparent)]
    Fence(#[from] applyonce_fence::Error),
    #[error(transparent)]
    Server(#[from] applyonce_server::Error),
    #[error(transparent)]
    IndexValue(#[from] applyonce_server::index::InvalidValue),
    #[error(transparent)]
    Chaos(#[from] applyonce_chaos::Error),
    #[error(
        "the forget is not acknowledged; it completes when those members return or are removed"
    )]
    NotAcknowledged,
    #[error("{name}: {cause}")]
    File {
        name: String,
        #[source]
        cause: io::Error,
    },
    #[error("{input}: line {line}: {cause}")]
    Line {
        input: String,
        line: u64,
        #[source]
        cause: Box<Error>,
    },
    #[error("the line is longer than the limit of {0} bytes, which --max-line-bytes sets")]
    LineTooLong(usize),
    #[error("{0} (each line must be one whole transaction, and end in LF or CRLF)")]
    NotJsonLines(#[source] applyonce::JsonError),
    #[error("not UTF-8 text at byte {}; convert the input to UTF-8", .0.valid_up_to() + 1)]
    NotUtf8(#[from] Utf8Error),
    #[error("with --base64, the key must be standard, padded base64")]
    KeyNotBase64,
    #[error("the record {record_key} is {state}, and has no field {field:?}")]
    NoField { record_key: String, state: &'static str, field: String },
    #[error("{0} already exists; choose another name, or replace it with --force")]
    Exists(String),
    #[error("{name}: {reason}")]
    Unusable { name: String, reason: &'static str },
    /// A failure whose message has no parameters.
    #[error("{0}")]
    Message(&'static str),
    #[error("not a record as `dump` prints it: {0}")]
    NotARecord(Box<str>),
    #[error(
        "expected a transaction, with \"origin\", \"log_key\" and \"writes\", or a record as `dump` \
         prints it, with \"table\", \"key\", \"state\" and \"fields\"; to load a database's export \
         of one JSON object a line, add --table TABLE --key FIELD"
    )]
    UnknownLineShape,
    #[error(
        "{0} (each line must be one whole object; export without pretty-printing, headers or an \
         enclosing array)"
    )]
    NotPlainJsonLines(Box<str>),
    #[error("the object has no member {0:?}, which --key names")]
    KeyFieldMissing(Box<str>),
    #[error("the key, {0:?}, must be a string, a number or {{\"$oid\": …}}")]
    KeyFieldType(Box<str>),
    /// The store has rejected a batch of imported lines, so the line number is unknown.
    #[error("{0} (in one of the lines read since the import was last saved)")]
    ImportBatch(#[source] applyonce::Error),
    #[error("position {position} is past the end of the log, whose next position is {next}")]
    PositionPastEnd { position: Position, next: Position },
    /// The result of `diff`, which has printed the differences.
    #[error("the stores differ")]
    StoresDiffer,
    /// A failure of `diff`, whose exit code must differ from that of `StoresDiffer`.
    #[error(transparent)]
    DiffFailed(Box<Error>),
    /// The reader has closed the pipe. The exit code is 0.
    #[error("standard output is closed")]
    OutputClosed,
}

impl Error {
    pub fn unusable(name: impl ToString, reason: &'static str) -> Self {
        Self::Unusable { name: name.to_string(), reason }
    }

    /// Returns a function for `map_err` that adds the file `name` to an I/O error.
    pub fn in_file(name: impl ToString) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { name: name.to_string(), cause }
    }
}
