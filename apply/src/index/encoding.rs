//! The *sort key* of field values: bytes that compare as the values do. No value's encoding is a
//! prefix of another's, so those of several fields can be concatenated.

use std::io::Write;

use applyonce_audit::Value;
use applyonce_engine::KeyRange;
use serde_json::value::RawValue;

use super::definition::Index;
use crate::record::Record;

// The high four bits of a tag are the value's type.
const NULL: u8 = 0x10;
const FALSE: u8 = 0x20;
const TRUE: u8 = 0x21;
const NEGATIVE: u8 = 0x30;
const ZERO: u8 = 0x31;
const POSITIVE: u8 = 0x32;
const STRING: u8 = 0x40;
const BYTES: u8 = 0x50;
const OTHER_JSON: u8 = 0x60;

/// Replaces `sort_key` by that of `record`. Returns `false` if the record has none of `fields`.
pub fn encode_record(sort_key: &mut Vec<u8>, fields: &[String], record: &Record) -> bool {
    sort_key.clear();

    let mut has_any_field = false;
    for field in fields {
        match record.field(field) {
            Some(value) => {
                has_any_field = true;
                append_value(sort_key, &value);
            }
            None => sort_key.push(NULL),
        }
    }
    has_any_field
}

/// The distinct sort keys that `index` has for `record`, in order.
pub fn list_sort_keys(index: &Index, record: &Record) -> Vec<Vec<u8>> {
    if index.is_multi_entry
        && let Some(Value::Json(text)) = index.fields.first().and_then(|field| record.field(field))
        && text.starts_with('[')
        && let Ok(elements) = serde_json::from_str::<Vec<&RawValue>>(&text)
    {
        let encode_element = |element: &RawValue| {
            // Within an array, an object whose `$base64` is malformed is valid JSON.
            let text = element.get();
            encode_value(&Value::json(text).unwrap_or(Value::Json(text.into())))
        };
        let mut sort_keys: Vec<_> = elements.into_iter().map(encode_element).collect();
        sort_keys.sort_unstable();
        sort_keys.dedup();
        return sort_keys;
    }
    let mut sort_key = Vec::new();
    if encode_record(&mut sort_key, &index.fields, record) { vec![sort_key] } else { Vec::new() }
}

/// Whether any of `fields` is null or missing, which exempts `record` from uniqueness.
pub fn has_null(fields: &[String], record: &Record) -> bool {
    fields.iter().any(|field| record.field(field).is_none_or(|value| value.is_null()))
}

pub fn encode_value(value: &Value) -> Vec<u8> {
    let mut sort_key = Vec::new();
    append_value(&mut sort_key, value);
    sort_key
}

/// The sort keys of the strings or bytes that begin with `prefix`; `None` for another type.
pub fn build_prefix_range(prefix: &Value) -> Option<KeyRange> {
    match &encode_value(prefix)[..] {
        [unterminated @ .., _] if matches!(unterminated.first(), Some(&STRING | &BYTES)) => {
            Some(KeyRange::prefix(unterminated))
        }
        _ => None,
    }
}

/// The sort keys of all values that have the type of `sort_key`.
pub fn build_type_range(sort_key: &[u8]) -> KeyRange {
    let first_tag = sort_key.first().map_or(0, |tag| tag & 0xf0);
    KeyRange { start: vec![first_tag], end: Some(vec![first_tag + 0x10]) }
}

pub fn append_value(sort_key: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Bytes(bytes) => append_escaped(sort_key, BYTES, bytes),
        Value::Int(number) => {
            let mut digits = [0; 20];
            let mut unwritten = &mut digits[..];
            // 20 digits hold any 64-bit number.
            let _ = write!(unwritten, "{}", number.unsigned_abs());
            let digit_count = 20 - unwritten.len();
            let integer = &digits[..digit_count];
            Decimal { is_negative: *number < 0, integer, fraction: &[], exponent: 0 }
                .append_to(sort_key);
        }
        Value::Json(text) => match &**text {
            "null" => sort_key.push(NULL),
            "false" => sort_key.push(FALSE),
            "true" => sort_key.push(TRUE),
            text => {
                if let Some(string) = value.as_str() {
                    append_escaped(sort_key, STRING, string.as_bytes());
                } else if let Some(decimal) = Decimal::parse(text) {
                    decimal.append_to(sort_key);
                } else {
                    append_escaped(sort_key, OTHER_JSON, text.as_bytes());
                }
            }
        },
    }
}

/// Appends `bytes` and a 0 terminator. A byte 0 or 1 becomes two bytes: 1, and itself plus 1.
fn append_escaped(sort_key: &mut Vec<u8>, tag: u8, bytes: &[u8]) {
    sort_key.reserve(bytes.len() + 2);
    sort_key.push(tag);
    for chunk in bytes.split_inclusive(|&byte| byte <= 1) {
        match chunk {
            [plain @ .., escaped @ (0 | 1)] => {
                sort_key.extend_from_slice(plain);
                sort_key.extend([1, escaped + 1]);
            }
            plain => sort_key.extend_from_slice(plain),
        }
    }
    sort_key.push(0);
}

/// The parts of a JSON number. Unlike `Number` it has no limit on digits, as it needs no
/// arithmetic.
struct Decimal<'a> {
    is_negative: bool,
    integer: &'a [u8],
    fraction: &'a [u8],
    exponent: i64,
}

impl<'a> Decimal<'a> {
    /// Returns `None` for other JSON, and for an exponent that exceeds 64 bits.
    fn parse(text: &'a str) -> Option<Self> {
        let unsigned = text.strip_prefix('-').unwrap_or(text);
        if !unsigned.starts_with(|first: char| first.is_ascii_digit()) {
            return None;
        }
        let (mantissa, exponent) = unsigned.split_once(['e', 'E']).unwrap_or((unsigned, "0"));
        let (integer, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        if !integer.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit()) {
            return None;
        }
        Some(Self {
            is_negative: unsigned.len() < text.len(),
            integer: integer.as_bytes(),
            fraction: fraction.as_bytes(),
            exponent: exponent.parse().ok()?,
        })
    }

    /// Appends the number as 0.digits × 10^magnitude, where the digits have no leading or trailing
    /// zero. A negative number's bytes are inverted, which reverses their order.
    fn append_to(&self, sort_key: &mut Vec<u8>) {
        let digits = || self.integer.iter().chain(self.fraction).map(|digit| digit - b'0');
        let Some(leading_zeros) = digits().position(|digit| digit != 0) else {
            return sort_key.push(ZERO);
        };
        let trailing_zeros = digits().rev().take_while(|&digit| digit == 0).count();
        let digit_count = self.integer.len() + self.fraction.len() - trailing_zeros;
        sort_key.push(if self.is_negative { NEGATIVE } else { POSITIVE });
        let start = sort_key.len();

        let magnitude =
            i128::from(self.exponent) + self.integer.len() as i128 - leading_zeros as i128;
        match u8::try_from(magnitude + 128) {
            Ok(biased @ 1..=254) => sort_key.push(biased),
            _ => {
                sort_key.push(if magnitude < 0 { 0 } else { 255 });
                // Two's complement keeps the order among numbers of one sign.
                sort_key.extend(magnitude.to_be_bytes());
            }
        }
        let mut significant = digits().take(digit_count).skip(leading_zeros);
        while let Some(tens) = significant.next() {
            sort_key.push(1 + 10 * tens + significant.next().unwrap_or(0));
        }
        sort_key.push(0);
        if self.is_negative {
            sort_key[start..].iter_mut().for_each(|byte| *byte = !*byte);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode_json(text: &str) -> Vec<u8> {
        encode_value(&Value::json(text).unwrap())
    }

    #[test]
    fn sort_keys_ascend_and_none_is_a_prefix_of_another() {
        let ascending = r#"null false true -1e9223372036854775807 -1e500 -1e127 -1e126 -1e125
            -9223372036854775809 -9223372036854775808 -101 -100.5 -100 -10 -1.01 -1 -0.1 -1e-128
            -1e-129 -1e-130 -1e-500 0 1e-9223372036854775808 1e-500 1e-130 1e-129 1e-128 0.001 0.1
            0.10000000000000000000000000000000000000001 1 1.001 1.01 1.1 9 10 11 99 100
            9007199254740992 9007199254740993 9223372036854775807 9223372036854775808 1e125 1e126
            1e127 1e500 1e2000 "" "\u0000" "\u0000\u0000" "\u0001" "\u0002" "\n" "\"" "A" "a"
            "a\u0000" "aa" "é" {"$base64":""} {"$base64":"AA=="} {"$base64":"/w=="} [] {}"#;
        let texts: Vec<_> = ascending.split_whitespace().collect();
        for &[lower, higher] in texts.array_windows() {
            assert!(encode_json(lower) < encode_json(higher), "{lower} < {higher}");
            assert!(!encode_json(higher).starts_with(&encode_json(lower)), "{lower}, {higher}");
        }
    }

    #[test]
    fn equal_numbers_have_one_sort_key() {
        for spellings in ["0 -0 0.0 -0e5", "1 1.0 10e-1 0.01E+2", "-1200 -1.2e3 -1200.00"] {
            let sort_keys: Vec<_> = spellings.split(' ').map(encode_json).collect();
            assert!(sort_keys.iter().all(|sort_key| *sort_key == sort_keys[0]), "{spellings}");
        }
    }
}
