//! The arguments that identify a record, and committing one write to it.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::OsStrExt;

use applyonce::{Draft, Identity, Limits, Store, Version, Write, WriteOutcome};
use applyonce_server::client::build_record_path;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;

use crate::closing;
use crate::error::{Error, Result};
use crate::escape::escape_line_feeds;
use crate::output::Output;

/// The table and key of one record.
#[derive(clap::Args)]
pub struct RecordArgs {
    /// The record's table
    pub table: String,
    /// The record's key
    #[arg(allow_negative_numbers = true)]
    key: OsString,
    /// KEY is bytes, written in base64
    #[arg(long)]
    base64: bool,
}

impl RecordArgs {
    pub fn decode_key(&self) -> Result<Vec<u8>> {
        decode_key(self.key.as_bytes(), self.base64)
    }

    /// The record's path in a node's API, followed by `suffix`.
    pub fn build_path(&self, suffix: &str) -> Result<String> {
        Limits::check_name("table name", &self.table)?;
        let key = decode_valid_key(self.key.as_bytes(), self.base64)?;
        Ok(build_record_path(&self.table, &key) + suffix)
    }
}

/// As [`decode_key`], and checks the key against the limits.
pub fn decode_valid_key(text: &[u8], is_base64: bool) -> Result<Vec<u8>> {
    let key = decode_key(text, is_base64)?;
    Limits::check_key(&key)?;
    Ok(key)
}

pub fn decode_key(key: &[u8], is_base64: bool) -> Result<Vec<u8>> {
    if is_base64 {
        BASE64_STANDARD.decode(key).map_err(|_| Error::KeyNotBase64)
    } else {
        Ok(key.to_vec())
    }
}

/// Commits `write` as a transaction of this node, reports it and closes the store.
pub fn commit_write(store: Store, write: Write, output: &mut Output) -> Result {
    commit_draft(store, |draft| draft.write(write), output)
}

/// As [`commit_write`], for the one write that `build` makes.
pub fn commit_draft(
    store: Store,
    build: impl FnOnce(&mut Draft) -> applyonce::Result<()>,
    output: &mut Output,
) -> Result {
    let committed = store.write(build)?;
    let outcome =
        committed.commit.and_then(|commit| commit.writes().first().map(WriteOutcome::name));
    let report = WriteReport { identity: committed.identity, version: committed.version, outcome };
    closing::finish_write(store, report, output)
}

#[derive(Serialize)]
struct WriteReport {
    #[serde(flatten)]
    identity: Option<Identity>,
    version: Version,
    outcome: Option<&'static str>,
}

impl fmt::Display for WriteReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let outcome = self.outcome.filter(|name| *name != WriteOutcome::Applied.name());
        write!(f, "{} at version {}", outcome.unwrap_or("committed"), self.version)?;
        if let Some(identity) = &self.identity {
            write!(f, ", as {}", escape_line_feeds(&identity.to_string()))?;
        }
        Ok(())
    }
}

/// A node's result for the write.
#[derive(Serialize)]
pub struct QuorumReport(pub serde_json::Value);

impl fmt::Display for QuorumReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let [version, acks, needed] = ["version", "acks", "needed"].map(|name| &self.0[name]);
        write!(
            f,
            "committed at version {version}; held by {acks} of the {needed} members of its quorum"
        )
    }
}
