//! Errors as JavaScript gets them, and the boundary that no panic crosses.

use std::panic::{self, AssertUnwindSafe};
use std::{fmt, io};

use applyonce::{Error, Identity, Invalid, Versions, engine};

use crate::output::Output;

pub type Result<T, E = Failure> = std::result::Result<T, E>;

/// The members of a `StoreError`.
#[derive(Clone, Debug)]
pub struct Failure {
    pub code: &'static str,
    pub message: String,
    pub is_retryable: bool,
    /// The transaction whose outcome is unknown.
    pub identity: Option<Box<Identity>>,
}

impl Failure {
    pub fn new(code: &'static str, message: impl fmt::Display) -> Self {
        Self { code, message: message.to_string(), is_retryable: false, identity: None }
    }

    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new("ERR_INVALID", message)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            code: get_code(&error),
            message: decode_float_versions(&error.to_string()),
            is_retryable: error.is_retryable(),
            identity: match error {
                Error::OutcomeUnknown { identity, .. } => identity,
                _ => None,
            },
        }
    }
}

impl From<Invalid> for Failure {
    fn from(error: Invalid) -> Self {
        Error::from(error).into()
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Error::from(error).into()
    }
}

impl From<napi::Error> for Failure {
    fn from(error: napi::Error) -> Self {
        Self::new("ERR_INTERNAL", error)
    }
}

impl From<serde_json::Error> for Failure {
    fn from(error: serde_json::Error) -> Self {
        // The position is in text that the caller never saw.
        let message = error.to_string();
        Self::invalid(message.split(" at line ").next().unwrap_or_default())
    }
}

/// The message is the failure as JSON, from which `errors.ts` builds a `StoreError`.
impl From<Failure> for napi::Error {
    fn from(failure: Failure) -> Self {
        let mut output = Output::new(Versions::default());
        output.write_failure(&failure);
        Self::from_reason(output.finish())
    }
}

/// The codes are part of the package's API, and `errors.ts` lists them.
#[warn(clippy::wildcard_enum_match_arm)]
fn get_code(error: &Error) -> &'static str {
    match error {
        Error::Invalid(_)
        | Error::Row(_)
        | Error::Key(_)
        | Error::IdentityFixed
        | Error::InvalidIndex { .. }
        | Error::ExpiryWithoutClock
        | Error::BadBody
        | Error::NotImportable(_) => "ERR_INVALID",
        Error::IdentityConflict { .. } => "ERR_IDENTITY_CONFLICT",
        Error::VersionAhead { .. } => "ERR_VERSION_AHEAD",
        Error::BelowHorizon { .. } | Error::UnsharedBelowHorizon { .. } => "ERR_BELOW_HORIZON",
        Error::NotANumber { .. } => "ERR_NOT_A_NUMBER",
        Error::MergeRefused { .. } | Error::NoMergeFunction(_) => "ERR_MERGE_REFUSED",
        Error::TableMismatch { .. } | Error::Mismatch { .. } => "ERR_MISMATCH",
        Error::TableNotEmpty { .. } => "ERR_TABLE_NOT_EMPTY",
        Error::LastCopy { .. } => "ERR_LAST_COPY",
        Error::Panicked => "ERR_PANIC",
        Error::BadStream(_) => "ERR_BAD_STREAM",
        Error::NoRoomToPurge { .. } => "ERR_NO_SPACE",
        Error::InstallGaveWay => "ERR_INSTALL_CANCELLED",
        Error::OutcomeUnknown { .. } => "ERR_OUTCOME_UNKNOWN",
        Error::UnknownIndex(_) => "ERR_UNKNOWN_INDEX",
        Error::IndexNotReady(_) => "ERR_INDEX_NOT_READY",
        Error::UniqueViolation { .. } => "ERR_UNIQUE_VIOLATION",
        Error::Changed => "ERR_CHANGED",
        Error::Fenced { .. } => "ERR_FENCED",
        Error::Follower
        | Error::ReadOnly { .. }
        | Error::MissingHook { .. }
        | Error::MissingMergeFunction { .. } => "ERR_READ_ONLY",
        Error::NeedsSnapshot { .. } => "ERR_NEEDS_SNAPSHOT",
        Error::ChangesUnavailable { .. } => "ERR_CHANGES_UNAVAILABLE",
        Error::NotCaptured { .. } => "ERR_NOT_CAPTURED",
        Error::InUse(_) => "ERR_IN_USE",
        Error::NotAStore { .. } => "ERR_NOT_A_STORE",
        Error::AlreadyAStore(_) => "ERR_ALREADY_A_STORE",
        Error::Format(_) | Error::MissingEngine(_) => "ERR_UNSUPPORTED",
        Error::Closed => "ERR_CLOSED",
        Error::Engine(engine::Error::ViewExpired) => "ERR_VIEW_EXPIRED",
        Error::DamagedRow(_)
        | Error::DamagedRecord { .. }
        | Error::DamagedValue(_)
        | Error::ValueUnavailable(_)
        | Error::Log(_)
        | Error::Engine(_)
        | Error::Io(_) => "ERR_STORAGE",
        // The package offers no hook, write closure or ordered source.
        Error::Hook { .. }
        | Error::UnknownHook(_)
        | Error::Aborted(_)
        | Error::Reentered
        | Error::SourceAhead(_) => "ERR_INTERNAL",
        // `Error` is non-exhaustive. Clippy reports a variant that reaches this arm, provided that
        // the wildcard is not part of an or-pattern.
        _ => "ERR_INTERNAL",
    }
}

/// Replaces each encoded float version in `message` by the number that the host knows. As integers
/// they are above 4 * 10^18, which no other unit reaches.
fn decode_float_versions(message: &str) -> String {
    let mut decoded = String::with_capacity(message.len());
    for token in message.split_inclusive(|character: char| !character.is_ascii_digit()) {
        let digits = token.trim_end_matches(|character: char| !character.is_ascii_digit());
        let encoded = digits.parse().ok().filter(|number| *number > 1 << 62);
        match encoded.and_then(Versions::decode_float) {
            Some(number) => decoded.push_str(&format!("{number}{}", &token[digits.len()..])),
            None => decoded.push_str(token),
        }
    }
    decoded
}

/// Runs `work`, and turns its panic into a failure. A panic that reached Node.js would abort it.
pub fn catch_panic<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        Err(Failure::new("ERR_PANIC", "the addon panicked; standard error has the location"))
    })
}

/// Runs the body of an export.
pub fn run_export<T>(work: impl FnOnce() -> Result<T>) -> napi::Result<T> {
    Ok(catch_panic(work)?)
}

/// In a debug build, panics if `name` is the one that the tests use to inject a panic.
pub fn check_injected_panic(name: &str) {
    debug_assert!(name != "\0inject a panic", "injected panic");
}
