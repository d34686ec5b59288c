//! Parses a transaction directly into its wire encoding.

use std::borrow::Cow;

use super::reader::{Member, Reader};
use super::{JsonError, Result, write};
use crate::{Header, LogKey, Provenance, Transaction, Version, Write, codec};

impl Transaction {
    /// Parses one transaction. The store checks its limits when it is applied.
    ///
    /// # Errors
    ///
    /// Fails if `text` is not JSON, or has an unknown, repeated, missing or mistyped member.
    pub fn from_json(text: &str) -> Result<Self> {
        // This fits most transactions, and bounds the allocation for a large invalid `text`.
        let encoded = Vec::with_capacity(text.len().min(4096));
        let mut members = Members { encoded, ..Members::default() };
        Reader::parse_all(text, |reader| {
            reader.read_object("a transaction", |reader, name| members.read(reader, &name))
        })?;
        members.finish()
    }

    /// Reads an object with only `writes` and `provenance`, for a node to commit as its own. The
    /// result has an empty origin, so it cannot be applied as it is.
    ///
    /// # Errors
    ///
    /// As [`from_json`](Self::from_json).
    pub fn unnumbered_from_json(text: &str) -> Result<Self> {
        let mut members = Members::default();
        members.origin.value = Some("".into());
        members.log_key.value = Some(0);
        Reader::parse_all(text, |reader| {
            reader.read_object("a transaction", |reader, name| match &*name {
                "writes" | "provenance" => members.read(reader, &name),
                other => Err(JsonError::unknown(other, "a transaction that the node numbers")),
            })
        })?;
        members.finish()
    }
}

#[derive(Default)]
struct Members<'a> {
    origin: Member<Cow<'a, str>>,
    log_key: Member<u64>,
    prev: Member<u64>,
    version: Member<u64>,
    provenance: Member<()>,
    actor: Member<Cow<'a, str>>,
    client_time: Member<i64>,
    writes: Member<()>,
    encoded: Vec<u8>,
}

impl<'a> Members<'a> {
    fn read(&mut self, reader: &mut Reader<'a>, name: &str) -> Result<()> {
        match name {
            "origin" => reader
                .read_member(&mut self.origin, name, |reader| reader.read_string("\"origin\"")),
            "log_key" => reader.read_member(&mut self.log_key, name, |reader| {
                reader.read_sequence_number("\"log_key\"", "log key")
            }),
            "prev" => reader.read_member(&mut self.prev, name, |reader| {
                reader.read_sequence_number("\"prev\"", "prev")
            }),
            "version" => reader.read_member(&mut self.version, name, |reader| {
                reader.read_sequence_number("\"version\"", "version")
            }),
            "provenance" => reader.read_member(&mut self.provenance, name, |reader| {
                reader.read_object("\"provenance\"", |reader, name| match &*name {
                    "actor" => reader.read_member(&mut self.actor, &name, |reader| {
                        reader.read_string("\"actor\"")
                    }),
                    "client_time" => reader.read_member(&mut self.client_time, &name, |reader| {
                        reader.read_integer("\"client_time\"")
                    }),
                    other => Err(JsonError::unknown(other, "the provenance")),
                })
            }),
            "writes" => reader.read_member(&mut self.writes, name, |reader| {
                transcode_writes(reader, &mut self.encoded)
            }),
            other => Err(JsonError::unknown(other, "a transaction")),
        }
    }

    fn finish(self) -> Result<Transaction> {
        let header = Header {
            origin: self.origin.require("origin")?,
            log_key: LogKey(*self.log_key.require("log_key")?),
            prev: self.prev.value.map(LogKey),
            version: self.version.value.map(Version),
            provenance: Provenance {
                actor: self.actor.value.as_deref(),
                client_time: self.client_time.value,
            },
        };
        self.writes.require("writes")?;
        // The header is encoded first, but its members may follow `writes` in the text.
        let mut encoded = self.encoded;
        let writes_bytes = encoded.len();
        header.append_to(&mut encoded);
        encoded.rotate_left(writes_bytes);
        Ok(Transaction { encoded })
    }
}

fn transcode_writes(reader: &mut Reader, out: &mut Vec<u8>) -> Result<()> {
    let mut index = 0;
    reader.read_array("\"writes\"", |reader| {
        write::transcode(reader, out)
            .map_err(|cause| JsonError::Write { index, cause: cause.into() })?;
        index += 1;
        Ok(())
    })?;
    codec::append(out, &None::<Write>);
    Ok(())
}
