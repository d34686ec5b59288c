//! One line of an import: a transaction, or a record that needs a stamp.

use std::collections::BTreeMap;

use applyonce::{JsonError, Limits, Transaction};
use clap::value_parser;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::error::{Error, Result};
use crate::ingest::convert_json_error;

const RECORD_MEMBERS: [&str; 6] = ["table", "key", "state", "fields", "residency", "expires_at"];

/// The stamp of record lines. Their log key is the line number, so the later of two
/// lines for one key wins.
#[derive(clap::Args)]
pub struct RecordStamp {
    /// The version of lines that are records. Only a higher version replaces them. Records of `dump`
    /// require it; with --table the default is 1
    #[arg(long, value_parser = value_parser!(u64).range(1..=Limits::HIGHEST_NUMBER))]
    pub version: Option<u64>,
    /// The origin of lines that are records
    #[arg(long, default_value = "import")]
    pub origin: String,
}

/// The members stay unparsed, so that serde's errors cannot quote them.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Record<'a> {
    #[serde(borrow)]
    table: &'a RawValue,
    key: &'a RawValue,
    state: &'a RawValue,
    fields: Option<&'a RawValue>,
    residency: Option<&'a RawValue>,
    expires_at: Option<&'a RawValue>,
}

/// A record as a transaction, so that one parser validates both kinds of line.
#[derive(Serialize)]
struct StampedRecord<'a> {
    origin: &'a str,
    log_key: u64,
    version: u64,
    writes: [Write<'a>; 1],
}

#[derive(Serialize)]
struct Write<'a> {
    op: &'a str,
    table: &'a RawValue,
    key: &'a RawValue,
    fields: Option<&'a RawValue>,
    residency: Option<&'a RawValue>,
    expires_at: Option<&'a RawValue>,
}

impl RecordStamp {
    pub fn parse(&self, line_number: u64, line: &str) -> Result<Transaction> {
        let parsed = self.parse_known_shape(line_number, line);
        if parsed.is_err() && has_unknown_shape(line) {
            Err(Error::UnknownLineShape)
        } else {
            parsed
        }
    }

    fn parse_known_shape(&self, line_number: u64, line: &str) -> Result<Transaction> {
        match Transaction::from_json(line) {
            Err(JsonError::Unknown { member, .. }) if RECORD_MEMBERS.contains(&&*member) => self
                .stamp_record(
                    line_number,
                    serde_json::from_str(line).map_err(convert_serde_error)?,
                ),
            parsed => parsed.map_err(convert_json_error),
        }
    }

    fn stamp_record(&self, log_key: u64, record: Record) -> Result<Transaction> {
        let Record { table, key, state, fields, residency, expires_at } = record;
        let op = match state.get() {
            r#""live""# => "put",
            r#""stub""# => "invalidate",
            r#""relocated""# => {
                return Err(Error::Message(
                    "a relocated record has no body; dump a store in its residency, or use a snapshot",
                ));
            }
            _ => return Err(Error::Message(r#""state" must be "live" or "stub""#)),
        };
        let version = self.version.ok_or(Error::Message(
            "a record has no stamp, so it needs --version; with 1, any later write replaces it",
        ))?;
        let writes = [Write { op, table, key, fields, residency, expires_at }];
        let stamped = StampedRecord { origin: &self.origin, log_key, version, writes };
        let text = serde_json::to_string(&stamped).map_err(convert_serde_error)?;
        Transaction::from_json(&text).map_err(|error| match error {
            JsonError::Write { cause, .. } => (*cause).into(),
            other => other.into(),
        })
    }
}

/// Whether `line` is a JSON object that does not resemble a transaction or a record. One missing or
/// misspelled member is not enough for that, and has a more specific error.
fn has_unknown_shape(line: &str) -> bool {
    let Ok(members) = serde_json::from_str::<BTreeMap<String, IgnoredAny>>(line) else {
        return false;
    };
    let count_present =
        |names: &[&str]| names.iter().filter(|name| members.contains_key(**name)).count();
    count_present(&["origin", "log_key", "writes"]) < 2 && count_present(&RECORD_MEMBERS) < 3
}

/// Serde sees one line at a time, so its own line number would mislead.
fn convert_serde_error(error: serde_json::Error) -> Error {
    Error::NotARecord(error.to_string().replace(" at line 1 column ", " at byte ").into())
}
