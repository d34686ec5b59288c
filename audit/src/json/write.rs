//! Reading one write.

use std::borrow::Cow;

use super::error::truncate_name;
use super::parts::PatchMembers;
use super::reader::{Member, Reader};
use super::{JsonError, Result};
use crate::{Fields, Op, Residency, Version, Write};

/// Every member that some op has, since `op` itself may come last.
#[derive(Default)]
struct Members<'a> {
    op: Member<Cow<'a, str>>,
    table: Member<Cow<'a, str>>,
    key: Member<Cow<'a, [u8]>>,
    version: Member<u64>,
    fields: Member<Fields>,
    residency: Member<Residency>,
    requestor: Member<Cow<'a, str>>,
    basis: Member<Cow<'a, str>>,
    forgotten_at: Member<u64>,
    expires_at: Member<u64>,
    projected: Member<bool>,
    /// The outcome in the store that printed the write. It is ignored, as each store computes its
    /// own.
    outcome: Member<Cow<'a, str>>,
    patch: PatchMembers<'a>,
}

/// Reads a write, and appends its wire encoding to `out`.
pub fn transcode(reader: &mut Reader, out: &mut Vec<u8>) -> Result<()> {
    let mut members = Members::default();
    reader.read_object("a write", |reader, name| members.read(reader, &name))?;
    members.encode(out)
}

impl<'a> Members<'a> {
    fn read(&mut self, reader: &mut Reader<'a>, name: &str) -> Result<()> {
        match name {
            "op" => reader.read_member(&mut self.op, name, |reader| reader.read_string("\"op\"")),
            "table" => {
                reader.read_member(&mut self.table, name, |reader| reader.read_string("\"table\""))
            }
            "key" => reader.read_member(&mut self.key, name, Reader::read_key),
            "version" => reader.read_member(&mut self.version, name, |reader| {
                reader.read_sequence_number("\"version\"", "version")
            }),
            "fields" => reader.read_member(&mut self.fields, name, Reader::read_fields),
            "residency" => reader.read_member(&mut self.residency, name, Reader::read_residency),
            "requestor" => reader.read_member(&mut self.requestor, name, |reader| {
                reader.read_string("\"requestor\"")
            }),
            "basis" => {
                reader.read_member(&mut self.basis, name, |reader| reader.read_string("\"basis\""))
            }
            "forgotten_at" => reader.read_member(&mut self.forgotten_at, name, |reader| {
                reader.read_sequence_number("\"forgotten_at\"", "forgotten_at version")
            }),
            "expires_at" => reader.read_member(&mut self.expires_at, name, Reader::read_expiry),
            "projected" => reader.read_member(&mut self.projected, name, |reader| {
                let error = JsonError::Type { what: "\"projected\"", expected: "true or false" };
                reader.read_raw_value()?.parse().map_err(|_| error)
            }),
            "outcome" => reader
                .read_member(&mut self.outcome, name, |reader| reader.read_string("\"outcome\"")),
            _ => self.patch.read(reader, name, "a write"),
        }
    }

    fn encode(&mut self, out: &mut Vec<u8>) -> Result<()> {
        let fields = self.fields.value.as_ref().map(Fields::as_ref).unwrap_or_default();
        let residency = self.residency.value.as_ref().map(Residency::as_ref).unwrap_or_default();
        let patch;
        let op = match &**self.op.require("op")? {
            "put" => Op::Put { fields, residency },
            "invalidate" => Op::Invalidate { fields, residency },
            "delete" => Op::Delete,
            "forget" => Op::Forget {
                requestor: self.requestor.require("requestor")?,
                basis: self.basis.require("basis")?,
            },
            "patch" => {
                patch = self.patch.finish()?;
                Op::Patch(patch.as_ref())
            }
            "relocate" => Op::Relocate(residency),
            "publish" => Op::Publish(fields),
            "erased" => {
                Op::Erased { forgotten_at: Version(*self.forgotten_at.require("forgotten_at")?) }
            }
            "truncate" => Op::Truncate,
            other => return Err(JsonError::UnknownOp(truncate_name(other))),
        };
        self.check_members_of(&op)?;
        let table = self.table.require("table")?;
        let key = if op == Op::Truncate { &[] } else { &**self.key.require("key")? };
        let version = self.version.value.map(Version);
        let expires_at = self.expires_at.value.map(Version);
        let is_projected = self.projected.value.unwrap_or_default();
        Write { table, key, version, op, expires_at, is_projected }.append_to(out);
        Ok(())
    }

    fn check_members_of(&self, op: &Op) -> Result<()> {
        let is_replacement = matches!(op, Op::Put { .. } | Op::Invalidate { .. });
        let is_patch = matches!(op, Op::Patch(_));
        let is_forget = matches!(op, Op::Forget { .. });
        for (name, is_present, is_allowed) in [
            ("key", self.key.is_present, !matches!(op, Op::Truncate)),
            ("fields", self.fields.is_present, is_replacement || matches!(op, Op::Publish(_))),
            (
                "residency",
                self.residency.is_present,
                is_replacement || matches!(op, Op::Relocate(_)),
            ),
            ("set", self.patch.set.is_present, is_patch),
            ("unset", self.patch.unset.is_present, is_patch),
            ("add", self.patch.add.is_present, is_patch),
            ("max", self.patch.max.is_present, is_patch),
            ("min", self.patch.min.is_present, is_patch),
            ("merge", self.patch.merge.is_present, is_patch),
            ("expires_at", self.expires_at.is_present, op.can_expire()),
            ("projected", self.projected.is_present, op.has_payload()),
            ("once", self.patch.once.is_present, is_patch),
            ("requestor", self.requestor.is_present, is_forget),
            ("basis", self.basis.is_present, is_forget),
            ("forgotten_at", self.forgotten_at.is_present, matches!(op, Op::Erased { .. })),
        ] {
            if is_present && !is_allowed {
                return Err(JsonError::unknown(name, &format!("the op {:?}", op.name())));
            }
        }
        match op {
            Op::Put { .. } | Op::Publish(_) => self.fields.require("fields").map(drop),
            Op::Relocate(_) => self.residency.require("residency").map(drop),
            _ => Ok(()),
        }
    }
}
