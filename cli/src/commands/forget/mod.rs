//! `applyonce forget`, which forgets and purges records.

mod cluster;
mod key_file;
mod warning;

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use applyonce::{Stage, State, Store};
use applyonce_server::api::ForgetRequestBody;
use clap::builder::NonEmptyStringValueParser;
use serde::Serialize;

use self::warning::warn_of_unknown_keys;
use super::purge::run_purge;
use crate::error::{Error, Result};
use crate::input::Input;
use crate::output::{Output, format_count};
use crate::source::{Source, StoreOrNode};
use crate::store::VersionOptions;
use crate::{closing, progress, record};

const KEYS_PER_TRANSACTION: usize = 1000;

/// Forget records, and erase their payloads from the store's files
///
/// This cannot be undone. The keys, provenance and requestor are kept. It is safe to repeat.
/// Through a running node it reaches every member, and fails if one of them has not confirmed it.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("key_source").required(true))]
#[command(override_usage = "applyonce forget [OPTIONS] --requestor <REQUESTOR> --basis <BASIS> \
                            <STORE|CONFIG> <TABLE> <KEY|--keys <FILE>>")]
pub struct Args {
    #[command(flatten)]
    source: StoreOrNode,
    /// The records' table
    table: String,
    /// The key of one record
    #[arg(allow_negative_numbers = true, group = "key_source")]
    key: Option<OsString>,
    /// A file with one key on each line and nothing else; `-` is standard input
    #[arg(long, value_name = "FILE", group = "key_source")]
    keys: Option<PathBuf>,
    /// Each key is bytes, written in base64
    #[arg(long)]
    base64: bool,
    /// The requestor, such as a request's number. It is kept permanently, so omit personal data
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    requestor: String,
    /// The legal basis, such as gdpr_art17
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    basis: String,
    /// Return after logical erasure, and leave physical erasure to a later purge
    #[arg(long)]
    no_purge: bool,
    #[command(flatten)]
    versions: VersionOptions,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let keys = match &self.keys {
            Some(file) => key_file::read_keys(&Input::new(file)?, self.base64)?,
            None => self
                .key
                .iter()
                .map(|key| record::decode_valid_key(key.as_bytes(), self.base64))
                .collect::<Result<_>>()?,
        };
        let store = match self.source.open_with(|builder| self.versions.configure(builder))? {
            Source::Store(store) => store,
            Source::Node(_) if self.no_purge => {
                return Err(Error::Message("a cluster always purges, so omit --no-purge"));
            }
            Source::Node(client) => {
                let body = ForgetRequestBody { requestor: self.requestor, basis: self.basis };
                return cluster::forget_keys(&client, &self.table, &keys, &body, output);
            }
        };
        let unknown_keys = self.forget_keys(&store, &keys)?;
        let purged = if self.no_purge { Ok(()) } else { run_purge(&store).map(drop) };
        let stage = if self.no_purge || purged.is_err() { Stage::Logical } else { Stage::Physical };
        let report = Report { forgotten: keys.len() as u64, unknown_keys, stage };
        let finished = closing::finish_write(store, report, output);
        purged?;
        finished
    }

    /// Returns the number of keys whose record was absent.
    fn forget_keys(&self, store: &Store, keys: &[Vec<u8>]) -> Result<u64> {
        let _spinner = progress::start_spinner("forgetting");
        let mut unknown_keys = 0;
        for keys in keys.chunks(KEYS_PER_TRANSACTION) {
            store.write(|draft| {
                // Read every key first: a read after a write makes the draft stage that write twice.
                for key in keys {
                    unknown_keys +=
                        u64::from(draft.get(&self.table, key)?.state() == State::Absent);
                }
                keys.iter().try_for_each(|key| {
                    draft.forget(&self.table, key, &self.requestor, &self.basis)
                })
            })?;
        }
        Ok(unknown_keys)
    }
}

#[derive(Serialize)]
struct Report {
    forgotten: u64,
    /// Keys with neither record nor tombstone, which may be misspelt.
    unknown_keys: u64,
    stage: Stage,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let erased = if self.stage == Stage::Physical { " and erased from disk" } else { "" };
        writeln!(f, "{} forgotten{erased}", format_count(self.forgotten, "key"))?;
        warn_of_unknown_keys(f, self.unknown_keys)
    }
}
