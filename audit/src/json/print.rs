//! Prints JSON on one line, without white space and without members that have their default value.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;

use crate::{
    Edit, Fields, FieldsRef, Op, Patch, PatchRef, Provenance, ResidencyRef, Transaction, Value,
    Write,
};

/// Appends a record's key: a string if it is UTF-8, and otherwise `{"$base64":"…"}`.
pub fn write_key(key: &[u8], out: &mut Vec<u8>) {
    match str::from_utf8(key) {
        Ok(text) => write_string(text, out),
        Err(_) => Value::from(key).write_json(out),
    }
}

/// Appends `text` as a JSON string.
pub fn write_string(text: &str, out: &mut Vec<u8>) {
    write_scalar(text, out);
}

impl Transaction {
    /// Appends the transaction as JSON, without a line ending.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        self.write_json_with_outcomes(|_| None, out);
    }

    /// As [`write_json`](Self::write_json), with an `outcome` member in each write for whose index
    /// `get_outcome` gives one.
    #[doc(hidden)]
    pub fn write_json_with_outcomes(
        &self,
        get_outcome: impl Fn(usize) -> Option<&'static str>,
        out: &mut Vec<u8>,
    ) {
        let header = self.header();
        write_object(out, |out| {
            write_scalar(header.origin, begin_member("origin", out));
            write_scalar(header.log_key, begin_member("log_key", out));
            write_optional_member("prev", header.prev, out);
            write_optional_member("version", header.version, out);
            if header.provenance != Provenance::default() {
                write_object(begin_member("provenance", out), |out| {
                    write_optional_member("actor", header.provenance.actor, out);
                    write_optional_member("client_time", header.provenance.client_time, out);
                });
            }
            write_array(
                self.writes().enumerate(),
                begin_member("writes", out),
                |(index, write), out| {
                    write.write_json_with_outcome(get_outcome(index), out);
                },
            );
        });
    }
}

impl Write<'_> {
    /// Appends the write as a JSON object.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        self.write_json_with_outcome(None, out);
    }

    fn write_json_with_outcome(&self, outcome: Option<&str>, out: &mut Vec<u8>) {
        write_object(out, |out| {
            write_scalar(self.op.name(), begin_member("op", out));
            write_scalar(self.table, begin_member("table", out));
            if self.op != Op::Truncate {
                write_key(self.key, begin_member("key", out));
            }
            write_optional_member("version", self.version, out);
            match self.op {
                Op::Put { fields, residency } | Op::Invalidate { fields, residency } => {
                    if !fields.is_empty() || matches!(self.op, Op::Put { .. }) {
                        fields.write_json(begin_member("fields", out));
                    }
                    if !residency.is_empty() {
                        residency.write_json(begin_member("residency", out));
                    }
                }
                Op::Delete | Op::Truncate => {}
                Op::Forget { requestor, basis } => {
                    write_scalar(requestor, begin_member("requestor", out));
                    write_scalar(basis, begin_member("basis", out));
                }
                Op::Patch(patch) => write_patch_members(patch, out),
                Op::Relocate(residency) => residency.write_json(begin_member("residency", out)),
                Op::Publish(fields) => fields.write_json(begin_member("fields", out)),
                Op::Erased { forgotten_at } => {
                    write_scalar(forgotten_at, begin_member("forgotten_at", out))
                }
            }
            write_optional_member("expires_at", self.expires_at, out);
            write_optional_member("projected", self.is_projected.then_some(true), out);
            write_optional_member("outcome", outcome, out);
        });
    }
}

impl Value<'_> {
    /// Appends the value as JSON.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        match self {
            Self::Bytes(bytes) => {
                write_object(out, |out| {
                    write_scalar(BASE64_STANDARD.encode(bytes), begin_member("$base64", out))
                });
            }
            Self::Int(number) => write_scalar(number, out),
            Self::Json(text) => out.extend_from_slice(text.as_bytes()),
        }
    }
}

impl Fields {
    /// Appends the fields as a JSON object.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        self.as_ref().write_json(out);
    }
}

impl FieldsRef<'_> {
    /// Appends the fields as a JSON object.
    pub fn write_json(self, out: &mut Vec<u8>) {
        write_named_values(self.iter(), out);
    }
}

impl Patch {
    /// Appends the patch as a JSON object that [`from_json`](Self::from_json) reads.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        write_object(out, |out| write_patch_members(self.as_ref(), out));
    }
}

impl ResidencyRef<'_> {
    /// Appends the nodes as a JSON array.
    pub fn write_json(self, out: &mut Vec<u8>) {
        write_array(self.iter(), out, write_scalar);
    }
}

fn write_patch_members(patch: PatchRef, out: &mut Vec<u8>) {
    let mut set = Vec::new();
    let mut unset = Vec::new();
    let mut add = Vec::new();
    let mut max = Vec::new();
    let mut min = Vec::new();
    let mut merge = Vec::new();
    let mut tokens = Vec::new();
    for (field, edit) in patch.iter() {
        tokens.extend(edit.token().map(|token| (field, token)));
        match edit {
            Edit::Set(value) => set.push((field, value)),
            Edit::Unset => unset.push(field),
            Edit::Add(addend) => add.push((field, Value::from(addend.amount))),
            Edit::Max(value) => max.push((field, value)),
            Edit::Min(value) => min.push((field, value)),
            Edit::Merge(operand, _) => merge.push((field, operand)),
        }
    }
    if !set.is_empty() {
        write_named_values(set.into_iter(), begin_member("set", out));
    }
    if !unset.is_empty() {
        write_scalar(unset, begin_member("unset", out));
    }
    for (name, operands) in [("add", add), ("max", max), ("min", min), ("merge", merge)] {
        if !operands.is_empty() {
            write_named_values(operands.into_iter(), begin_member(name, out));
        }
    }
    if !tokens.is_empty() {
        write_object(begin_member("once", out), |out| {
            for (field, token) in tokens {
                write_object(begin_member(field, out), |out| {
                    write_scalar(
                        format!("{:032x}", u128::from_be_bytes(token.hash)),
                        begin_member("hash", out),
                    );
                    write_scalar(token.until, begin_member("until", out));
                });
            }
        });
    }
}

fn write_named_values<'a>(values: impl Iterator<Item = (&'a str, Value<'a>)>, out: &mut Vec<u8>) {
    write_object(out, |out| {
        values.for_each(|(name, value)| value.write_json(begin_member(name, out)))
    });
}

fn write_object(out: &mut Vec<u8>, members: impl FnOnce(&mut Vec<u8>)) {
    out.push(b'{');
    members(out);
    out.push(b'}');
}

fn write_array<T>(
    items: impl Iterator<Item = T>,
    out: &mut Vec<u8>,
    write: impl Fn(T, &mut Vec<u8>),
) {
    out.push(b'[');
    for (index, item) in items.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(item, out);
    }
    out.push(b']');
}

/// Appends the name of a member to the open object at the end of `out`. No value ends in `{`, so
/// that byte identifies the first member.
fn begin_member<'a>(name: &str, out: &'a mut Vec<u8>) -> &'a mut Vec<u8> {
    if out.last() != Some(&b'{') {
        out.push(b',');
    }
    write_scalar(name, out);
    out.push(b':');
    out
}

fn write_optional_member(name: &str, value: Option<impl Serialize>, out: &mut Vec<u8>) {
    if let Some(value) = value {
        write_scalar(value, begin_member(name, out));
    }
}

#[expect(clippy::expect_used, reason = "strings and integers always serialise into memory")]
fn write_scalar(value: impl Serialize, out: &mut Vec<u8>) {
    serde_json::to_writer(out, &value).expect("a string or an integer");
}
