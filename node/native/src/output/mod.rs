//! Writing results as JSON text, which V8 parses faster than Node-API builds objects.
//!
//! The first character is white space: a tab if `values.ts` must revive a Buffer, BigInt, Date or
//! escaped name in the text, and otherwise a space.

mod transaction;

use applyonce::{FieldsRef, Identity, Record, ResidencyRef, State, Value, Versions, json};
use napi::{Env, JsString};
use serde::Serialize;

use crate::failure::Failure;
use crate::numbers::{HostNumber, MAX_SAFE_INTEGER};

/// Begins the name of a field that holds the entries of a computed index.
const COMPUTED_INDEX_PREFIX: &str = "$index:";
/// An integer with fewer digits is exact as a JavaScript number.
const UNSAFE_DIGIT_COUNT: usize = 16;

pub struct Output {
    bytes: Vec<u8>,
    unit: Versions,
}

impl Output {
    pub fn new(unit: Versions) -> Self {
        let mut bytes = Vec::with_capacity(512);
        bytes.push(b' ');
        Self { bytes, unit }
    }

    pub fn finish(self) -> String {
        String::from_utf8(self.bytes).unwrap_or_default()
    }

    /// As [`finish`](Self::finish), but ASCII is copied into V8 without two UTF-8 checks.
    pub fn into_js_string(self, env: &Env) -> napi::Result<JsString<'_>> {
        if self.bytes.is_ascii() {
            env.create_string_latin1(&self.bytes)
        } else {
            env.create_string(self.finish())
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    fn request_revival(&mut self) {
        self.bytes[0] = b'\t';
    }

    /// Writes a comma unless an array or object has just begun.
    pub fn begin_item(&mut self) -> &mut Self {
        if !matches!(self.bytes.last(), Some(b'[' | b'{')) {
            self.bytes.push(b',');
        }
        self
    }

    pub fn begin_member(&mut self, name: &str) -> &mut Self {
        self.begin_item();
        if name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
            self.bytes.push(b'"');
            self.bytes.extend_from_slice(name.as_bytes());
            self.bytes.push(b'"');
        } else {
            if name.starts_with('$') {
                self.request_revival();
            }
            json::write_string(name, &mut self.bytes);
        }
        self.bytes.push(b':');
        self
    }

    pub fn write_array<T>(&mut self, write_items: impl FnOnce(&mut Self) -> T) -> T {
        self.bytes.push(b'[');
        let result = write_items(self);
        self.bytes.push(b']');
        result
    }

    pub fn write_object<T>(&mut self, write_members: impl FnOnce(&mut Self) -> T) -> T {
        self.bytes.push(b'{');
        let result = write_members(self);
        self.bytes.push(b'}');
        result
    }

    /// Writes anything that holds no version, key or field value.
    pub fn write_plain(&mut self, value: impl Serialize) {
        // Only a map with keys that are not strings can fail, and no caller has one.
        let _ = serde_json::to_writer(&mut self.bytes, &value);
    }

    /// Writes a version or log key.
    pub fn write_number(&mut self, encoded: u64) {
        match HostNumber::decode(encoded, self.unit) {
            HostNumber::Number(number) | HostNumber::Date(number) => self.write_plain(number),
            HostNumber::BigInt(number) => {
                self.request_revival();
                self.write_plain(number);
                self.bytes.extend_from_slice(b"E0");
            }
        }
    }

    fn write_optional_number(&mut self, name: &str, encoded: Option<u64>) {
        if let Some(encoded) = encoded {
            self.begin_member(name).write_number(encoded);
        }
    }

    pub fn write_key(&mut self, key: &[u8]) {
        json::write_key(key, &mut self.bytes);
    }

    pub fn write_value(&mut self, value: &Value) {
        match value {
            Value::Json(text) => {
                if may_need_revival(text.as_bytes()) {
                    self.request_revival();
                }
                self.bytes.extend_from_slice(text.as_bytes());
            }
            Value::Int(number) if number.unsigned_abs() <= MAX_SAFE_INTEGER => {
                self.write_plain(number);
            }
            Value::Int(_) | Value::Bytes(_) => {
                self.request_revival();
                value.write_json(&mut self.bytes);
            }
        }
    }

    /// Writes a record's value: an object, or the one value that is stored under the empty name.
    pub fn write_record_value(&mut self, fields: FieldsRef) {
        let start = self.bytes.len();
        let mut has_unnamed_field = false;
        self.write_object(|output| {
            for (name, value) in list_visible_fields(fields) {
                has_unnamed_field |= name.is_empty();
                output.begin_member(name).write_value(&value);
            }
        });
        if has_unnamed_field && let Some(value) = get_unnamed_value(fields) {
            self.bytes.truncate(start);
            self.write_value(&value);
        }
    }

    /// Writes the members of an `Entry`, except for its revision.
    pub fn write_entry_members(&mut self, record: &Record) {
        self.begin_member("key").write_key(record.key());
        self.begin_member("state").write_plain(record.state().name());
        if let Some(body) = get_body(record) {
            self.begin_member("value").write_record_value(body);
        }
        if record.state() != State::Live
            && let Some(fields) = record.fields()
        {
            self.begin_member("stubFields").write_record_value(fields);
        }
        self.write_optional_number("version", record.stamp().map(|stamp| stamp.version.0));
        self.write_optional_number("expiresAt", record.expires_at().map(|version| version.0));
        self.write_residency(record.residency());
    }

    pub fn write_table_entry(&mut self, record: &Record) {
        self.write_object(|output| {
            output.begin_member("table").write_plain(record.table());
            output.write_entry_members(record);
        });
    }

    pub fn write_entry_with_revision(&mut self, record: &Record) {
        self.write_object(|output| {
            output.write_entry_members(record);
            output.begin_member("revision").write_plain(format_revision(record));
        });
    }

    fn write_residency(&mut self, residency: ResidencyRef) {
        if !residency.is_empty() {
            self.begin_member("residency").write_plain(Vec::from_iter(residency.iter()));
        }
    }

    pub fn write_identity_members(&mut self, identity: &Identity) {
        self.begin_member("origin").write_plain(&identity.origin);
        self.begin_member("logKey").write_number(identity.log_key.0);
    }

    pub fn write_failure(&mut self, failure: &Failure) {
        self.write_object(|output| {
            output.begin_member("code").write_plain(failure.code);
            output.begin_member("message").write_plain(&failure.message);
            output.begin_member("retryable").write_plain(failure.is_retryable);
            if let Some(identity) = &failure.identity {
                output.begin_member("identity");
                output.write_object(|output| output.write_identity_members(identity));
            }
        });
    }

    /// Writes one of the library's reports, with its members in camel case and its versions and log
    /// keys converted.
    pub fn write_report(&mut self, report: &serde_json::Value) {
        const NUMBER_NAMES: [&str; 6] =
            ["version", "log_key", "highest_version", "promised", "effective", "collected"];
        match report {
            serde_json::Value::Array(items) => self.write_array(|output| {
                items.iter().for_each(|item| output.begin_item().write_report(item));
            }),
            serde_json::Value::Object(members) => self.write_object(|output| {
                for (name, member) in members {
                    output.begin_member(&to_camel_case(name));
                    match member.as_u64() {
                        Some(number) if NUMBER_NAMES.contains(&&**name) => {
                            output.write_number(number);
                        }
                        _ => output.write_report(member),
                    }
                }
            }),
            scalar => self.write_plain(scalar),
        }
    }
}

/// Loads the large values of `record`, so that writing it cannot omit one that is unreadable.
pub fn load_values(record: &Record) -> applyonce::Result<()> {
    record.try_fields()?;
    if record.state() != State::Live {
        record.try_filled()?;
    }
    Ok(())
}

/// The whole value of `record`, if this node has it.
pub fn get_body(record: &Record) -> Option<FieldsRef<'_>> {
    if record.state() == State::Live { record.fields() } else { record.filled() }
}

pub fn format_revision(record: &Record) -> String {
    format!("{:016x}", record.revision().0)
}

fn list_visible_fields(fields: FieldsRef<'_>) -> impl Iterator<Item = (&str, Value<'_>)> {
    fields.iter().filter(|(name, _)| !name.starts_with(COMPUTED_INDEX_PREFIX))
}

/// The value under the empty name, if it is the only field.
pub fn get_unnamed_value(fields: FieldsRef<'_>) -> Option<Value<'_>> {
    let mut visible = list_visible_fields(fields);
    let (name, value) = visible.next()?;
    (name.is_empty() && visible.next().is_none()).then_some(value)
}

/// Whether JSON `text` may hold a tagged object, an escaped name or a BigInt. A false positive only
/// costs time.
#[inline]
fn may_need_revival(text: &[u8]) -> bool {
    if text.first() == Some(&b'"') {
        return false;
    }
    let mut digit_count = 0;
    let mut is_fraction = false;
    for &byte in text {
        if byte.is_ascii_digit() {
            digit_count += 1;
            if digit_count == UNSAFE_DIGIT_COUNT && !is_fraction {
                return true;
            }
        } else if byte == b'$' || (byte == b'E' && digit_count > 0) {
            return true;
        } else {
            digit_count = 0;
            is_fraction = byte == b'.';
        }
    }
    false
}

fn to_camel_case(name: &str) -> String {
    let mut words = name.split('_');
    let mut camel_case = words.next().unwrap_or_default().to_owned();
    for word in words {
        let mut characters = word.chars();
        camel_case.extend(characters.next().map(|first| first.to_ascii_uppercase()));
        camel_case.extend(characters);
    }
    camel_case
}
