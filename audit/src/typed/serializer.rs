//! Serializing a row to its fields, and a value to a [`Value`].

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Serialize, Serializer};

use super::RowError;
use super::compound::Compound;
use crate::{Fields, Invalid, Value};

pub type Result<T> = std::result::Result<T, RowError>;
pub type Member = (Cow<'static, str>, Value<'static>);

/// A serialized value. An object keeps its members, since those of a row become its fields.
pub enum Output {
    Value(Value<'static>),
    Object(Vec<Member>),
}

pub fn serialize_row(row: &(impl Serialize + ?Sized)) -> Result<Fields> {
    let Output::Object(mut members) = row.serialize(ValueSerializer { depth: 0 })? else {
        return Err(RowError::new("a row must be a struct or a map"));
    };
    members.sort_unstable_by(|left, right| left.0.cmp(&right.0));
    if let Some([(name, _), _]) = members.array_windows().find(|[left, right]| left.0 == right.0) {
        return Err(RowError::new("it is repeated").in_field(name));
    }
    let pairs = members.iter().map(|(name, value)| (&**name, value));
    Ok(Fields::from_sorted(pairs))
}

pub fn serialize_value(value: &(impl Serialize + ?Sized)) -> Result<Value<'static>> {
    value.serialize(ValueSerializer { depth: 1 })?.into_canonical_value()
}

impl Output {
    /// The value, in which the members of objects are not yet sorted.
    pub fn into_value(self) -> Value<'static> {
        match self {
            Self::Value(value) => value,
            Self::Object(members) => {
                let mut text = String::from("{");
                for (name, value) in members {
                    append_item(&mut text, &Value::from(name));
                    text.push(':');
                    append_json(&mut text, &value);
                }
                text.push('}');
                Value::Json(text.into())
            }
        }
    }

    fn into_canonical_value(self) -> Result<Value<'static>> {
        match self.into_value() {
            Value::Json(text) if text.starts_with(['{', '[']) => {
                Ok(Value::from_checked_json(&text)?.into_owned())
            }
            value => Ok(value),
        }
    }
}

/// Appends `value` to `text`, which is an unfinished array or object.
pub fn append_item(text: &mut String, value: &Value) {
    if text.len() > 1 {
        text.push(',');
    }
    append_json(text, value);
}

pub fn append_json(text: &mut String, value: &Value) {
    match value {
        Value::Int(number) => text.push_str(&number.to_string()),
        Value::Json(json) => text.push_str(json),
        Value::Bytes(bytes) => {
            text.push_str(r#"{"$base64":""#);
            BASE64_STANDARD.encode_string(bytes, text);
            text.push_str(r#""}"#);
        }
    }
}

#[derive(Clone, Copy)]
pub struct ValueSerializer {
    /// 0 for a row, 1 for the value of a field, and one more in each array or object.
    pub depth: usize,
}

impl ValueSerializer {
    /// Builds a member of the object that `self` serializes.
    pub fn build_member(self, name: Cow<'static, str>, output: Result<Output>) -> Result<Member> {
        if self.depth > 0 {
            return Ok((name, output?.into_value()));
        }
        match output.and_then(Output::into_canonical_value) {
            Ok(value) => Ok((name, value)),
            Err(error) => Err(error.in_field(&name)),
        }
    }
}

fn convert_float(value: Value<'static>, is_finite: bool) -> Result<Output> {
    if is_finite { Ok(Output::Value(value)) } else { Err(Invalid::NotFinite.into()) }
}

macro_rules! serialize_with_from {
    ($($method:ident($kind:ty)),+) => {
        $(fn $method(self, value: $kind) -> Result<Output> {
            Ok(Output::Value(value.into()))
        })+
    };
}

impl Serializer for ValueSerializer {
    type Ok = Output;
    type Error = RowError;
    type SerializeSeq = Compound;
    type SerializeTuple = Compound;
    type SerializeTupleStruct = Compound;
    type SerializeTupleVariant = Compound;
    type SerializeMap = Compound;
    type SerializeStruct = Compound;
    type SerializeStructVariant = Compound;

    serialize_with_from! {
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64),
        serialize_i128(i128), serialize_u128(u128), serialize_bool(bool), serialize_str(&str)
    }

    fn serialize_f32(self, number: f32) -> Result<Output> {
        convert_float(number.into(), number.is_finite())
    }

    fn serialize_f64(self, number: f64) -> Result<Output> {
        convert_float(number.into(), number.is_finite())
    }

    fn serialize_char(self, character: char) -> Result<Output> {
        Ok(Output::Value(character.to_string().into()))
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Result<Output> {
        Ok(Output::Value(bytes.to_vec().into()))
    }

    fn serialize_none(self) -> Result<Output> {
        self.serialize_unit()
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<Output> {
        value.serialize(self)
    }

    fn serialize_unit(self) -> Result<Output> {
        Ok(Output::Value(Value::Json("null".into())))
    }

    fn serialize_unit_struct(self, _name: &str) -> Result<Output> {
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, _name: &str, _index: u32, variant: &str) -> Result<Output> {
        self.serialize_str(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: &str, value: &T) -> Result<Output> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _name: &str,
        _index: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<Output> {
        let mut object = Compound::new(self, None)?;
        object.push_member(variant.into(), value)?;
        object.finish_object()
    }

    fn serialize_seq(self, _length: Option<usize>) -> Result<Compound> {
        Compound::new(self, None)
    }

    fn serialize_tuple(self, _length: usize) -> Result<Compound> {
        Compound::new(self, None)
    }

    fn serialize_tuple_struct(self, _name: &str, _length: usize) -> Result<Compound> {
        Compound::new(self, None)
    }

    fn serialize_tuple_variant(
        self,
        _name: &str,
        _index: u32,
        variant: &'static str,
        _length: usize,
    ) -> Result<Compound> {
        Compound::new(self, Some(variant))
    }

    fn serialize_map(self, _length: Option<usize>) -> Result<Compound> {
        Compound::new(self, None)
    }

    fn serialize_struct(self, name: &str, length: usize) -> Result<Compound> {
        Compound::new_struct(self, name, length)
    }

    fn serialize_struct_variant(
        self,
        _name: &str,
        _index: u32,
        variant: &'static str,
        _length: usize,
    ) -> Result<Compound> {
        Compound::new(self, Some(variant))
    }
}
