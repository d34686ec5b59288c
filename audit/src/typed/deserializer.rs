//! Deserializing one value.

use std::borrow::Cow;
use std::iter;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{Deserializer, IntoDeserializer, Visitor};

use super::access::JsonItems;
use super::serializer::{Result, append_json};
use super::{RAW_VALUE_TOKEN, RowError};
use crate::json_syntax::{get_only_member, unquote};
use crate::{Invalid, Value};

/// A field's value, or a part of one.
#[derive(Clone, Copy)]
pub enum ValueDeserializer<'de> {
    Bytes(&'de [u8]),
    Int(i64),
    /// Canonical JSON text.
    Json(&'de str),
}

impl<'de> ValueDeserializer<'de> {
    pub fn new(value: &'de Value) -> Self {
        match value {
            Value::Bytes(bytes) => Self::Bytes(bytes),
            Value::Int(number) => Self::Int(*number),
            Value::Json(text) => Self::Json(text),
        }
    }

    /// `value` is from the encoding of fields, and so borrows from it.
    pub fn from_field(value: Value<'de>) -> Result<Self> {
        match value {
            Value::Bytes(Cow::Borrowed(bytes)) => Ok(Self::Bytes(bytes)),
            Value::Int(number) => Ok(Self::Int(number)),
            Value::Json(Cow::Borrowed(text)) => Ok(Self::Json(text)),
            Value::Bytes(_) | Value::Json(_) => Err(Invalid::Encoding.into()),
        }
    }

    /// The bytes of a field, or of a nested `{"$base64": …}`.
    fn decode_bytes(self) -> Option<Cow<'de, [u8]>> {
        match self {
            Self::Bytes(bytes) => Some(bytes.into()),
            Self::Int(_) => None,
            Self::Json(text) => {
                let encoded = unquote(get_only_member(text, "\"$base64\"")?)?;
                Some(BASE64_STANDARD.decode(&*encoded).ok()?.into())
            }
        }
    }

    /// Parses the text of a number, so that no digit is lost on the way through another type.
    fn parse_number<T: FromStr>(self) -> Option<T> {
        if let Self::Json(text) = self { text.parse().ok() } else { None }
    }
}

fn visit_json<'de, V: Visitor<'de>>(text: &'de str, visitor: V) -> Result<V::Value> {
    match text.as_bytes().first() {
        Some(b'n') => visitor.visit_unit(),
        Some(b't') => visitor.visit_bool(true),
        Some(b'f') => visitor.visit_bool(false),
        Some(b'"') => visit_string(unquote_string(text)?, visitor),
        Some(b'[') => JsonItems::new(text).visit_array(visitor),
        Some(b'{') => visitor.visit_map(JsonItems::new(text)),
        _ => {
            if let Ok(number) = text.parse() {
                visitor.visit_i64(number)
            } else if let Ok(number) = text.parse() {
                visitor.visit_u64(number)
            } else {
                let number: f64 = text.parse().map_err(|_| Invalid::Json)?;
                check_range(number.is_finite(), "f64")?;
                visitor.visit_f64(number)
            }
        }
    }
}

pub fn unquote_string(text: &str) -> Result<Cow<'_, str>> {
    unquote(text).ok_or_else(|| RowError::new("a string has a lone surrogate"))
}

pub fn visit_string<'de, V: Visitor<'de>>(text: Cow<'de, str>, visitor: V) -> Result<V::Value> {
    match text {
        Cow::Borrowed(text) => visitor.visit_borrowed_str(text),
        Cow::Owned(text) => visitor.visit_string(text),
    }
}

fn check_range(is_finite: bool, type_name: &str) -> Result<()> {
    if is_finite {
        return Ok(());
    }
    Err(RowError::new(format_args!("the number is outside the range of {type_name}")))
}

/// Visits an object whose only member is the string `value`.
fn visit_member<'de, V: Visitor<'de>>(name: &str, value: String, visitor: V) -> Result<V::Value> {
    visitor.visit_map(MapDeserializer::new(iter::once((name, value))))
}

impl<'de> Deserializer<'de> for ValueDeserializer<'de> {
    type Error = RowError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self {
            Self::Bytes(bytes) => visitor.visit_borrowed_bytes(bytes),
            Self::Int(number) => visitor.visit_i64(number),
            Self::Json(text) => match self.decode_bytes() {
                Some(bytes) => visitor.visit_byte_buf(bytes.into_owned()),
                None => visit_json(text, visitor),
            },
        }
    }

    fn deserialize_i128<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.parse_number() {
            Some(number) => visitor.visit_i128(number),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_u128<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.parse_number() {
            Some(number) => visitor.visit_u128(number),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let Some(number) = self.parse_number::<f32>() else { return self.deserialize_any(visitor) };
        check_range(number.is_finite(), "f32")?;
        visitor.visit_f32(number)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self {
            Self::Json("null") => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        name: &str,
        visitor: V,
    ) -> Result<V::Value> {
        if name != RAW_VALUE_TOKEN {
            return visitor.visit_newtype_struct(self);
        }
        let value = match self {
            Self::Bytes(bytes) => Value::from(bytes),
            Self::Int(number) => Value::Int(number),
            Self::Json(text) => Value::Json(text.into()),
        };
        let mut text = String::new();
        append_json(&mut text, &value);
        visit_member(RAW_VALUE_TOKEN, text, visitor)
    }

    /// Bytes also convert to a plain `Vec<u8>` or array.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.decode_bytes() {
            Some(bytes) => SeqDeserializer::new(bytes.iter().copied()).deserialize_any(visitor),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _length: usize, visitor: V) -> Result<V::Value> {
        self.deserialize_seq(visitor)
    }

    /// A map whose only key is `$base64` was stored as bytes.
    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.decode_bytes() {
            Some(bytes) => visit_member("$base64", BASE64_STANDARD.encode(bytes), visitor),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &str,
        _variants: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        match self {
            Self::Json(text) if text.starts_with('"') => {
                visitor.visit_enum(unquote_string(text)?.into_deserializer())
            }
            Self::Json(text) if text.starts_with('{') => {
                visitor.visit_enum(MapAccessDeserializer::new(JsonItems::new(text)))
            }
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f64 char str string bytes byte_buf unit unit_struct
        tuple_struct struct identifier
    }
}
