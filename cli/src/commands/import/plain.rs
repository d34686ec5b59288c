//! A database's plain export: one JSON object a line, with the key in one of its members.

use std::ops::Bound;

use applyonce::{Fields, JsonError, Limits, Op, Stamp, Store, Transaction, Value};
use serde::Deserialize;

use super::line::RecordStamp;
use crate::error::{Error, Result};

/// Lower than the version of any write, so that the import never replaces one.
const DEFAULT_VERSION: u64 = 1;
/// The records that are counted under one view, which must not expire meanwhile.
const RECORDS_PER_VIEW: usize = 100_000;

/// The options that select a plain export.
#[derive(clap::Args)]
pub struct PlainOptions {
    /// Read one JSON object a line, as a database exports its rows, into this table
    #[arg(long, requires = "key")]
    table: Option<String>,
    /// The member of each object that holds its key: a string, a number or {"$oid": …}
    #[arg(long, value_name = "FIELD", requires = "table")]
    key: Option<String>,
}

impl PlainOptions {
    pub fn check_table(&self) -> Result {
        Ok(self.table.as_ref().map_or(Ok(()), |table| Limits::check_name("table name", table))?)
    }
}

/// Converts the lines of a plain export, and counts those that the table will not hold.
pub struct PlainExport<'a> {
    store: &'a Store,
    table: &'a str,
    key_field: &'a str,
    origin: &'a str,
    version: u64,
    /// Whether the table had records before this run, which can supersede a line.
    has_records: bool,
    line_count: u64,
    superseded_count: u64,
}

impl<'a> PlainExport<'a> {
    /// Returns `None` if `options` do not select a plain export.
    pub fn new(
        store: &'a Store,
        options: &'a PlainOptions,
        stamp: &'a RecordStamp,
    ) -> Result<Option<Self>> {
        let (Some(table), Some(key_field)) = (&options.table, &options.key) else {
            return Ok(None);
        };
        Ok(Some(Self {
            store,
            table,
            key_field,
            origin: &stamp.origin,
            version: stamp.version.unwrap_or(DEFAULT_VERSION),
            has_records: store.view().scan(table).take(1).next().transpose()?.is_some(),
            line_count: 0,
            superseded_count: 0,
        }))
    }

    pub fn parse(&mut self, line_number: u64, line: &str) -> Result<Transaction> {
        let fields = Fields::from_json(line).map_err(|error| match error {
            JsonError::Syntax { .. } => Error::NotPlainJsonLines(error.to_string().into()),
            JsonError::Type { .. } => Error::NotPlainJsonLines("not a JSON object".into()),
            other => other.into(),
        })?;
        let value = fields.as_ref().get(self.key_field);
        let value = value.ok_or_else(|| Error::KeyFieldMissing(self.key_field.into()))?;
        let key = convert_key(&value).ok_or_else(|| Error::KeyFieldType(self.key_field.into()))?;
        Limits::check_key(&key)?;

        let transaction = Transaction::new(self.origin, line_number).version(self.version);
        let transaction = transaction.put(self.table, &key, &fields);
        self.line_count += 1;
        if self.has_records && self.is_superseded(&transaction)? {
            self.superseded_count += 1;
        }
        Ok(transaction)
    }

    /// Whether the store has other fields for the key of `transaction`, under a stamp that its put
    /// does not exceed.
    fn is_superseded(&self, transaction: &Transaction) -> Result<bool> {
        let header = transaction.header();
        let stamp = Stamp {
            version: self.version.into(),
            is_forget: false,
            origin: header.origin.into(),
            log_key: header.log_key,
            index: 0,
        };
        let Some(write) = transaction.writes().next() else { return Ok(false) };
        let Op::Put { fields, .. } = write.op else { return Ok(false) };
        let stored = self.store.get(self.table, write.key)?;
        Ok(stored.stamp() >= Some(stamp) && stored.try_fields()? != Some(fields))
    }

    /// A lower bound on the lines that the table lacks, once the import is finished.
    pub fn count_discarded_lines(&self) -> Result<u64> {
        let mut imported_count = 0;
        let mut start = Bound::Unbounded;
        loop {
            let scan = self.store.view().scan(self.table).range((start, Bound::Unbounded));
            let mut last_record = None;
            for record in scan.take(RECORDS_PER_VIEW) {
                let record = last_record.insert(record?);
                // Collection keeps only the version of a stamp.
                let version = record.stamp().map(|stamp| stamp.version.0);
                imported_count += u64::from(version == Some(self.version));
            }
            let Some(last_record) = last_record else { break };
            start = Bound::Excluded(last_record.key().to_vec());
        }
        Ok(self.superseded_count.max(self.line_count.saturating_sub(imported_count)))
    }
}

/// The wrappers in which MongoDB's Extended JSON writes identifiers and integers.
#[derive(Deserialize)]
enum ExtendedKey {
    #[serde(rename = "$oid", alias = "$numberLong", alias = "$numberInt", alias = "$uuid")]
    Text(String),
}

/// A key is the text of its value, so that the command line and HTTP can name it.
fn convert_key(value: &Value) -> Option<Vec<u8>> {
    match value {
        Value::Int(number) => Some(number.to_string().into()),
        Value::Bytes(bytes) => Some(bytes.to_vec()),
        Value::Json(text) if text.starts_with('{') => {
            let ExtendedKey::Text(text) = serde_json::from_str(text).ok()?;
            Some(text.into())
        }
        Value::Json(text) if value.as_f64().is_some() => Some(text.as_bytes().into()),
        Value::Json(_) => Some(value.as_str()?.as_bytes().into()),
    }
}
