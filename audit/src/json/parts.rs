//! Reading keys, fields, residencies and patches.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::error::truncate_name;
use super::reader::{Member, Reader};
use super::{JsonError, Result};
use crate::{
    Addend, Edit, Fields, Invalid, Limits, Number, Patch, RequestToken, Residency, Value, Version,
};

type Named<'a, T> = (Cow<'a, str>, T);

impl Fields {
    /// Reads a JSON object of named values.
    ///
    /// # Errors
    ///
    /// Fails if `text` is not a JSON object, repeats a name, or has an invalid value.
    pub fn from_json(text: &str) -> Result<Self> {
        Reader::parse_all(text, Reader::read_fields)
    }
}

impl Patch {
    /// Parses a JSON object with any of `set`, `unset`, `add`, `max`, `min`, `merge` and `once`.
    ///
    /// # Errors
    ///
    /// Fails if `text` is not such an object, edits a field twice, or has an invalid value.
    pub fn from_json(text: &str) -> Result<Self> {
        let mut members = PatchMembers::default();
        Reader::parse_all(text, |reader| {
            reader.read_object("a patch", |reader, name| members.read(reader, &name, "a patch"))
        })?;
        members.finish()
    }

    /// As [`from_json`](Self::from_json), for an object that may also have the write's `expires_at`.
    ///
    /// # Errors
    ///
    /// As [`from_json`](Self::from_json), or if `expires_at` is not a version.
    pub fn from_json_with_expiry(text: &str) -> Result<(Self, Option<Version>)> {
        let mut members = PatchMembers::default();
        let mut expires_at = Member::default();
        Reader::parse_all(text, |reader| {
            reader.read_object("a patch", |reader, name| match &*name {
                "expires_at" => reader.read_member(&mut expires_at, &name, Reader::read_expiry),
                name => members.read(reader, name, "a patch"),
            })
        })?;
        Ok((members.finish()?, expires_at.value.map(Version)))
    }
}

impl<'a> Reader<'a> {
    pub(super) fn read_key(&mut self) -> Result<Cow<'a, [u8]>> {
        let what = "\"key\"";
        let expected = "a string, or bytes as {\"$base64\": \"…\"}";
        match self.peek() {
            Some(b'"') => Ok(match self.read_string(what)? {
                Cow::Borrowed(text) => text.as_bytes().into(),
                Cow::Owned(text) => text.into_bytes().into(),
            }),
            Some(b'{') => match self.read_value()? {
                Value::Bytes(bytes) => Ok(bytes),
                _ => Err(JsonError::Type { what, expected }),
            },
            _ => Err(self.build_type_error(what, expected)),
        }
    }

    pub(super) fn read_expiry(&mut self) -> Result<u64> {
        self.read_sequence_number("\"expires_at\"", "expires_at version")
    }

    fn read_value(&mut self) -> Result<Value<'a>> {
        Ok(Value::from_checked_json(self.read_raw_value()?)?)
    }

    fn read_amount(&mut self) -> Result<Number> {
        let text = self.read_raw_value()?;
        if let Ok(amount) = text.parse::<i64>() {
            return Ok(amount.into());
        }
        let amount = Number::parse_json(text).ok_or(Invalid::Operand)?;
        Limits::check_operand(&amount)?;
        Ok(amount)
    }

    /// Reads the operand of a max or min, which keeps its spelling.
    fn read_bound(&mut self) -> Result<Value<'a>> {
        let value = self.read_value()?;
        Limits::check_operand(&Number::from_value(&value).ok_or(Invalid::Operand)?)?;
        Ok(value)
    }

    fn read_request_token(&mut self) -> Result<RequestToken> {
        let mut hash = Member::default();
        let mut until = Member::default();
        self.read_object("each token in \"once\"", |reader, name| match &*name {
            "hash" => reader.read_member(&mut hash, &name, |reader| reader.read_string("\"hash\"")),
            "until" => reader.read_member(&mut until, &name, |reader| {
                reader.read_sequence_number("\"until\"", "until version")
            }),
            other => Err(JsonError::unknown(other, "a token in \"once\"")),
        })?;
        let hash = parse_hash(hash.require("hash")?)
            .ok_or(JsonError::Type { what: "\"hash\"", expected: "32 hexadecimal digits" })?;
        Ok(RequestToken { hash: hash.to_be_bytes(), until: Version(*until.require("until")?) })
    }

    pub(super) fn read_fields(&mut self) -> Result<Fields> {
        let mut fields = SmallVec::<_, 8>::new();
        self.read_object("\"fields\"", |reader, name| {
            fields.push((name, reader.read_value()?));
            Ok(())
        })?;
        check_distinct(&mut fields)?;
        Ok(fields.drain(..).collect())
    }

    pub(super) fn read_residency(&mut self) -> Result<Residency> {
        let mut nodes = Vec::new();
        self.read_array("\"residency\"", |reader| {
            nodes.push(reader.read_string("each node of \"residency\"")?);
            Ok(())
        })?;
        Ok(nodes.into_iter().collect())
    }
}

/// The members of a patch, either in their own object or in that of a write.
#[derive(Default)]
pub struct PatchMembers<'a> {
    pub set: Member<()>,
    pub unset: Member<()>,
    pub add: Member<()>,
    pub max: Member<()>,
    pub min: Member<()>,
    pub merge: Member<()>,
    pub once: Member<()>,
    edits: Vec<Named<'a, Edit<'a>>>,
    tokens: Vec<Named<'a, RequestToken>>,
}

impl<'a> PatchMembers<'a> {
    /// Reads the member `name`. If it is not a patch member, the error names the object as
    /// `within`.
    pub fn read(&mut self, reader: &mut Reader<'a>, name: &str, within: &str) -> Result<()> {
        let edits = &mut self.edits;
        let mut push = |field, edit| edits.push((field, edit));
        match name {
            "set" => reader.read_member(&mut self.set, name, |reader| {
                reader.read_object("\"set\"", |reader, field| {
                    reader.read_value().map(|value| push(field, Edit::Set(value)))
                })
            }),
            "unset" => reader.read_member(&mut self.unset, name, |reader| {
                reader.read_array("\"unset\"", |reader| {
                    reader
                        .read_string("each name in \"unset\"")
                        .map(|field| push(field, Edit::Unset))
                })
            }),
            "add" => reader.read_member(&mut self.add, name, |reader| {
                reader.read_object("\"add\"", |reader, field| {
                    reader.read_amount().map(|amount| push(field, Edit::Add(amount.into())))
                })
            }),
            "max" => reader.read_member(&mut self.max, name, |reader| {
                reader.read_object("\"max\"", |reader, field| {
                    reader.read_bound().map(|value| push(field, Edit::Max(value)))
                })
            }),
            "min" => reader.read_member(&mut self.min, name, |reader| {
                reader.read_object("\"min\"", |reader, field| {
                    reader.read_bound().map(|value| push(field, Edit::Min(value)))
                })
            }),
            "merge" => reader.read_member(&mut self.merge, name, |reader| {
                reader.read_object("\"merge\"", |reader, field| {
                    reader.read_value().map(|value| push(field, Edit::Merge(value, None)))
                })
            }),
            "once" => reader.read_member(&mut self.once, name, |reader| {
                reader.read_object("\"once\"", |reader, field| {
                    reader.read_request_token().map(|token| self.tokens.push((field, token)))
                })
            }),
            _ => Err(JsonError::unknown(name, within)),
        }
    }

    pub fn finish(&mut self) -> Result<Patch> {
        check_distinct(&mut self.edits)?;
        check_distinct(&mut self.tokens)?;
        for (field, token) in self.tokens.drain(..) {
            let index = self.edits.binary_search_by(|(name, _)| name.cmp(&field));
            match index.map(|index| &mut self.edits[index].1) {
                Ok(Edit::Add(Addend { token: slot, .. }) | Edit::Merge(_, slot)) => {
                    *slot = Some(token);
                }
                _ => {
                    let what = "each name in \"once\"";
                    let expected = "a name in \"add\" or \"merge\"";
                    return Err(JsonError::Type { what, expected });
                }
            }
        }
        Ok(self.edits.drain(..).collect())
    }
}

fn parse_hash(text: &str) -> Option<u128> {
    if text.len() != 32 || !text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return None;
    }
    u128::from_str_radix(text, 16).ok()
}

fn check_distinct<T>(items: &mut [Named<T>]) -> Result<()> {
    items.sort_unstable_by(|left, right| left.0.cmp(&right.0));
    match items.array_windows().find(|[left, right]| left.0 == right.0) {
        Some([(name, _), _]) => Err(JsonError::Repeated(truncate_name(name))),
        None => Ok(()),
    }
}
