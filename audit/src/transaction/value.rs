//! The value of one field.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::{Invalid, json_syntax};

/// The value of one field.
///
/// Integers of any width convert to it exactly, and a float as the shortest decimal that parses back
/// to it. JSON has no NaN or infinity, so a write with one fails with [`Invalid::NotFinite`]. `None`
/// converts to `null`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Value<'a> {
    /// Bytes. In JSON they are written `{"$base64": "…"}`.
    Bytes(#[serde(borrow, with = "serde_bytes")] Cow<'a, [u8]>),
    /// A 64-bit integer.
    Int(i64),
    /// Any other JSON value, as the canonical text that [`Value::json`] makes.
    Json(#[serde(borrow)] Cow<'a, str>),
}

impl<'a> Value<'a> {
    /// Parses JSON `text` into a value.
    ///
    /// The text is canonicalized, so that replicas compare equal: no white space, sorted members
    /// and minimal escapes. Numbers keep their spelling, so `1.0` differs from `1`.
    ///
    /// # Errors
    ///
    /// Fails if `text` is not JSON, repeats a member, nests too deeply or has an invalid `$base64`.
    pub fn json(text: &'a str) -> Result<Self, Invalid> {
        serde_json::from_str::<IgnoredAny>(text).map_err(|_| match text {
            "NaN" | "inf" | "-inf" => Invalid::NotFinite,
            _ => Invalid::Json,
        })?;
        Self::from_checked_json(text.trim_ascii())
    }

    /// As [`json`](Self::json), for trimmed text whose syntax has been checked.
    pub(crate) fn from_checked_json(text: &'a str) -> Result<Self, Invalid> {
        if text != "-0"
            && let Ok(number) = text.parse()
        {
            return Ok(Self::Int(number));
        }
        let text = json_syntax::canonicalize(text).map_err(Invalid::from_canonical_error)?;
        let Some(member) = json_syntax::get_only_member(&text, "\"$base64\"") else {
            return Ok(Self::Json(text));
        };
        let encoded: &str = serde_json::from_str(member).map_err(|_| Invalid::Base64)?;
        let bytes = BASE64_STANDARD.decode(encoded).map_err(|_| Invalid::Base64)?;
        Ok(bytes.into())
    }

    fn from_wide_integer(number: impl TryInto<i64> + ToString + Copy) -> Self {
        number.try_into().map_or_else(|_| Self::Json(number.to_string().into()), Self::Int)
    }

    fn from_float(number: impl Serialize + ToString, is_finite: bool) -> Self {
        match serde_json::to_string(&number) {
            Ok(text) if is_finite => Self::Json(text.into()),
            // `serde_json` writes `null` for these. Validation rejects this text instead.
            _ => Self::Json(number.to_string().into()),
        }
    }

    /// The integer, if it is one.
    pub fn as_int(&self) -> Option<i64> {
        if let Self::Int(number) = self { Some(*number) } else { None }
    }

    /// The nearest float, if it is a number within the range of `f64`.
    pub fn as_f64(&self) -> Option<f64> {
        match self {
            Self::Int(number) => Some(*number as f64),
            Self::Json(text) => text.parse().ok().filter(|number: &f64| number.is_finite()),
            Self::Bytes(_) => None,
        }
    }

    /// Whether it is JSON's `null`.
    pub fn is_null(&self) -> bool {
        matches!(self, Self::Json(text) if text == "null")
    }

    /// The bytes, if it is bytes.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        if let Self::Bytes(bytes) = self { Some(bytes) } else { None }
    }

    /// The text, if it is a JSON string.
    pub fn as_str(&self) -> Option<Cow<'_, str>> {
        if let Self::Json(text) = self { json_syntax::unquote(text) } else { None }
    }

    /// Converts to a value that owns its data.
    pub fn into_owned(self) -> Value<'static> {
        match self {
            Self::Bytes(bytes) => Value::Bytes(bytes.into_owned().into()),
            Self::Int(number) => Value::Int(number),
            Self::Json(text) => Value::Json(text.into_owned().into()),
        }
    }
}

macro_rules! conversions {
    ($($source:ty: |$value:ident| $converted:expr;)+) => {
        $(impl<'a> From<$source> for Value<'a> {
            fn from($value: $source) -> Self {
                $converted
            }
        })+
    };
}

conversions! {
    i64: |number| Self::Int(number);
    i32: |number| Self::Int(number.into());
    u32: |number| Self::Int(number.into());
    i16: |number| Self::Int(number.into());
    u16: |number| Self::Int(number.into());
    i8: |number| Self::Int(number.into());
    u8: |number| Self::Int(number.into());
    u64: |number| Self::from_wide_integer(number);
    usize: |number| Self::from_wide_integer(number);
    i128: |number| Self::from_wide_integer(number);
    u128: |number| Self::from_wide_integer(number);
    f64: |number| Self::from_float(number, number.is_finite());
    f32: |number| Self::from_float(number, number.is_finite());
    bool: |flag| Self::Json(if flag { "true" } else { "false" }.into());
    &'a [u8]: |bytes| Self::Bytes(bytes.into());
    Vec<u8>: |bytes| Self::Bytes(bytes.into());
    &'a Vec<u8>: |bytes| Self::Bytes(bytes.into());
    &String: |text| Self::from(text.clone());
    Cow<'_, str>: |text| Self::from(text.into_owned());
    &str: |text| Self::from(text.to_owned());
    String: |text| Self::Json(serde_json::Value::String(text).to_string().into());
    serde_json::Value: |json| {
        let text = json.to_string();
        // An invalid value is kept as text, so that the commit rejects it with a specific error.
        Value::json(&text).map(Value::into_owned).unwrap_or(Self::Json(text.into()))
    };
}

impl<'a, T: Into<Value<'a>>> From<Option<T>> for Value<'a> {
    fn from(option: Option<T>) -> Self {
        option.map_or(Self::Json("null".into()), T::into)
    }
}

impl<'a> From<&'a Option<String>> for Value<'a> {
    fn from(option: &'a Option<String>) -> Self {
        option.as_ref().into()
    }
}
