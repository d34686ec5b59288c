//! The certificate of erasure for one key.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::copies::EarlierCopy;
use super::forgets::{Forget, Stage};
use crate::error::Result;
use crate::read::View;
use crate::storage::{ChangeBounds, ForgetLocation, Meta, keys, read_change_cursors, read_cursors};

const ERASED_FROM: &[&str] = &[
    "the log, where each such write is now an `erased` entry, and the log's indexes",
    "the write buffer",
    "the files of large values",
    "the engine's files, which were replaced by a copy of the live rows",
    "counter rows, index entries and cached bodies",
    "the old and new records that the change feed retains",
    "the rows and keys that hooks removed when told of the forget",
];
const NOT_COVERED: &[&str] = &[
    "the table name and key, which stay so that late writes can be refused",
    "provenance: origin, actor, times, requestor and basis",
    "writes to this key with a higher version",
    "the same data under other keys, in host metadata, or in rows that a hook kept",
    "the backups and snapshots listed, copies made by other means or from a disk that could not be written, and whatever readers were given",
    "other replicas, each of which has its own certificate",
    "freed blocks of the file system and device, swap, and the memory of the process",
];
/// A store's statement on one forgotten key. It serializes to JSON, and displays as text.
///
/// ```
/// # use applyonce::{Stage, fields};
/// # let directory = tempfile::tempdir()?;
/// # let store = applyonce::Store::builder(&directory).open()?;
/// store.write(|tx| tx.put("users", "u-17", fields! { "email": "ada@example.org" }))?;
/// store.write(|tx| tx.forget("users", "u-17", "request-12", "gdpr_art17"))?;
/// store.purge()?;
///
/// let certificate = store.view().certificate("users", "u-17")?.ok_or("never forgotten")?;
/// assert_eq!(certificate.stage, Stage::Physical);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Certificate {
    /// The node that makes the statement.
    pub node: String,
    /// Physical only if every forget of the key is.
    pub stage: Stage,
    /// The forgets of the key, oldest first.
    pub forgets: Vec<Forget>,
    /// Where the payloads no longer are; empty until the stage is physical.
    pub erased_from: Vec<String>,
    /// Backups and snapshots that may still hold them.
    pub earlier_copies: Vec<EarlierCopy>,
    /// The cursors that have not passed the key's last forget. Their readers may still hold the
    /// payloads.
    #[serde(default)]
    pub lagging_cursors: Vec<String>,
    /// What else the certificate does not cover.
    pub not_covered: Vec<String>,
}

impl View {
    /// The certificate for a key, or `None` if this store has no forget of it.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get).
    pub fn certificate(&self, table: &str, key: impl AsRef<[u8]>) -> Result<Option<Certificate>> {
        let forgets = self.forgets_of(table, &key)?;
        let Some(last_forget) = forgets.last() else { return Ok(None) };
        let stage = last_forget.stage;
        let mut earlier_copies = Vec::new();
        for recorded in self.copies() {
            let recorded = recorded?;
            if recorded.predates(last_forget) {
                earlier_copies.push(recorded.copy);
            }
        }
        let to_strings = |texts: &[&str]| texts.iter().map(ToString::to_string).collect();
        Ok(Some(Certificate {
            node: self.node.name.to_string(),
            stage,
            forgets,
            erased_from: to_strings(if stage == Stage::Physical { ERASED_FROM } else { &[] }),
            earlier_copies,
            lagging_cursors: self.list_lagging_cursors(table, key.as_ref())?,
            not_covered: to_strings(NOT_COVERED),
        }))
    }

    /// The names of the cursors that are not known to be past the last forget of a key.
    fn list_lagging_cursors(&self, table: &str, key: &[u8]) -> Result<Vec<String>> {
        let forget = ForgetLocation::read_last(&self.rows, &keys::build_record_key(table, key)?)?;
        let mut names = Vec::new();
        for (name, next_position) in read_cursors(&self.rows)? {
            if forget.log_position.is_none_or(|position| next_position <= position) {
                names.push(name);
            }
        }
        // No change feed has yielded a record of a table that was never captured.
        if ChangeBounds::load(&self.rows)?.tables.contains_key(table) {
            let cursors = read_change_cursors(&self.rows)?.into_iter();
            let lagging = cursors.filter(|(_, position)| position.number <= forget.change_number);
            names.extend(lagging.map(|(name, _)| name));
            names.sort();
            names.dedup();
        }
        Ok(names)
    }
}

/// Everything that a user supplied is quoted and escaped, so that none of it can forge a line.
impl fmt::Display for Certificate {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Some(Forget { table, key, .. }) = self.forgets.first() else { return Ok(()) };
        writeln!(f, "Certificate of erasure from node {:?}\n", self.node)?;
        match str::from_utf8(key) {
            Ok(key) => writeln!(f, "Record: key {key:?} of table {table:?}")?,
            Err(_) => writeln!(f, "Record: key \"{}\" of table {table:?}", key.escape_ascii())?,
        }
        let version = self.forgets.iter().map(|forget| forget.version).max().unwrap_or_default();
        writeln!(f, "Covers: the payload of every write to it at or below version {version}")?;
        f.write_str(match self.stage {
            Stage::Physical => "Stage:  physical. No file of this store holds those payloads.\n",
            Stage::Logical => {
                "Stage:  logical. No read yields them, but they are NOT YET ERASED from disk.\n"
            }
        })?;
        self.forgets.iter().try_for_each(|forget| write_forget(f, forget))?;

        write_list(f, "Erased from", &self.erased_from)?;
        let copies = self.earlier_copies.iter().map(|EarlierCopy { kind, label, made_at }| {
            format!("{kind:?} {label:?}, made {made_at}")
        });
        write_list(f, "Earlier backups and snapshots, NOT erased", &copies.collect::<Vec<_>>())?;
        let cursors: Vec<_> = self.lagging_cursors.iter().map(|name| format!("{name:?}")).collect();
        write_list(f, "Readers whose cursor has not passed the forget, NOT erased", &cursors)?;
        write_list(f, "Not covered", &self.not_covered)
    }
}

fn write_forget(f: &mut fmt::Formatter, forget: &Forget) -> fmt::Result {
    writeln!(
        f,
        "\nRequest {}, at version {}, in {}",
        forget.number, forget.version, forget.identity
    )?;
    for (name, text) in
        [("requestor", &forget.requestor), ("basis", &forget.basis), ("actor", &forget.actor)]
    {
        if let Some(text) = text {
            writeln!(f, "  {name:<10} {text:?}")?;
        }
    }
    writeln!(f, "  hidden     {}", forget.requested_at)?;
    let Some(purge) = &forget.purge else { return writeln!(f, "  purged     not yet") };
    writeln!(
        f,
        "  purged     {} ({} of {} log segments rewritten; {} files replaced)",
        purge.finished_at, purge.segments_rewritten, purge.segments_checked, purge.engine
    )
}

fn write_list(f: &mut fmt::Formatter, title: &str, items: &[impl fmt::Display]) -> fmt::Result {
    if !items.is_empty() {
        writeln!(f, "\n{title}:")?;
    }
    items.iter().try_for_each(|item| writeln!(f, "  - {item}"))
}
