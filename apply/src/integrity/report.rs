//! What a verification reports.

use std::fmt;
use std::path::PathBuf;

use applyonce_audit::log::Loss;
use applyonce_audit::{Identity, Position};
use serde::Serialize;

use crate::storage::keys;

/// What [`Store::verify`](crate::Store::verify) read and found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Verification {
    /// How many log segments it read.
    pub segments: u64,
    /// How many logged transactions it compared with the rows.
    pub transactions: u64,
    /// How many rows it decoded.
    pub rows: u64,
    /// How many problems it found.
    pub problem_count: u64,
    /// The first 100 of them.
    pub problems: Vec<Problem>,
}

impl Verification {
    /// The most problems that a report lists.
    const MAX_LISTED_PROBLEMS: usize = 100;

    /// Whether it found no problem.
    pub fn is_consistent(&self) -> bool {
        self.problem_count == 0
    }

    pub(super) fn add(&mut self, problem: Problem) {
        self.problem_count += 1;
        if self.problems.len() < Self::MAX_LISTED_PROBLEMS {
            self.problems.push(problem);
        }
    }
}

/// An inconsistency in a store. A [repair](crate::Builder::plan_repair) fixes [`Problem::Log`]; the
/// others need a backup or a peer's snapshot. No variant contains a payload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Problem {
    /// Part of the log fails its checksum, or is missing.
    Log(Loss),
    /// A transaction does not decode, although its frame's checksum is valid.
    Transaction {
        /// Its position in the log.
        position: Position,
    },
    /// A row does not decode, or breaks a rule of the format.
    Row {
        /// What is damaged.
        what: &'static str,
        /// The record that it belongs to, if there is one.
        record: Option<RecordKey>,
    },
    /// A counter's sum is not that of its add rows.
    Counter {
        /// The record.
        record: RecordKey,
        /// The counter.
        field: String,
    },
    /// An index lacks a record's entry, or has one that the record does not match. Dropping and
    /// creating the index fixes it.
    Index {
        /// The index's name.
        index: String,
        /// The record.
        record: RecordKey,
    },
    /// The file of a large value is missing, or fails its checksum.
    LargeValue {
        /// The record that it was written to.
        record: RecordKey,
        /// The file.
        file: PathBuf,
    },
    /// A logged transaction has no receipt, so it could be applied twice.
    NoReceipt {
        /// Its position in the log.
        position: Position,
        /// The transaction.
        identity: Identity,
    },
    /// A logged forget has no marker.
    NoMarker {
        /// Its position in the log.
        position: Position,
        /// The forgotten key.
        record: RecordKey,
    },
    /// A record shows neither a logged write nor anything that supersedes it.
    NotReflected {
        /// The write's position in the log.
        position: Position,
        /// The record.
        record: RecordKey,
    },
}

/// A record's table and key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct RecordKey {
    /// The table.
    pub table: String,
    /// The key.
    #[serde(with = "applyonce_audit::json::key")]
    pub key: Vec<u8>,
}

impl RecordKey {
    pub(super) fn from_row_key(key: &[u8]) -> Option<Self> {
        keys::split_key(key).map(|(table, key)| Self { table, key: key.into() })
    }
}

impl fmt::Display for RecordKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "key \"{}\" of table {:?}", self.key.escape_ascii(), self.table)
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Log(loss) => loss.fmt(f),
            Self::Transaction { position } => {
                write!(f, "position {position}: the transaction does not decode")
            }
            Self::Row { what, record: None } => write!(f, "damaged row: {what}"),
            Self::Row { what, record: Some(record) } => write!(f, "{record}: damaged row: {what}"),
            Self::Counter { record, field } => {
                write!(f, "{record}: counter {field:?} does not match its adds")
            }
            Self::Index { index, record } => {
                write!(f, "{record}: index {index:?} does not match it; drop and create the index")
            }
            Self::LargeValue { record, file } => {
                write!(f, "{record}: the large value in {} is missing or damaged", file.display())
            }
            Self::NoReceipt { position, identity } => {
                write!(f, "position {position}: {identity} has no receipt")
            }
            Self::NoMarker { position, record } => {
                write!(f, "position {position}: the forget of {record} has no marker")
            }
            Self::NotReflected { position, record } => {
                write!(f, "position {position}: {record} does not show this write")
            }
        }
    }
}
