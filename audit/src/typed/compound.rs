//! Serializing arrays, objects and enum variants.

use std::borrow::Cow;

use serde::{Serialize, ser};

use super::serializer::{Member, Output, Result, ValueSerializer, append_item};
use super::{NUMBER_TOKEN, RAW_VALUE_TOKEN, RowError};
use crate::json_syntax::MAX_NESTING;
use crate::{Invalid, Value};

/// An unfinished array or object.
pub struct Compound {
    outer: ValueSerializer,
    /// Serializes the items or members.
    inner: ValueSerializer,
    variant: Option<&'static str>,
    array_text: String,
    members: Vec<Member>,
    /// The map key whose value comes next.
    next_name: Cow<'static, str>,
    /// Whether the only member is a string that holds the JSON text of the value.
    is_raw_json: bool,
}

impl Compound {
    /// Starts an array or object. For an enum's `variant`, an object with that member wraps it.
    pub fn new(outer: ValueSerializer, variant: Option<&'static str>) -> Result<Self> {
        let depth = outer.depth + usize::from(variant.is_some());
        if depth > MAX_NESTING {
            return Err(Invalid::TooDeep.into());
        }
        Ok(Self {
            outer,
            inner: ValueSerializer { depth: depth + 1 },
            variant,
            array_text: String::new(),
            members: Vec::new(),
            next_name: Cow::Borrowed(""),
            is_raw_json: false,
        })
    }

    pub fn new_struct(outer: ValueSerializer, name: &str, member_count: usize) -> Result<Self> {
        let mut object = Self::new(outer, None)?;
        object.is_raw_json = name == RAW_VALUE_TOKEN || name == NUMBER_TOKEN;
        object.members.reserve(member_count);
        Ok(object)
    }

    fn push_item(&mut self, item: &(impl Serialize + ?Sized)) -> Result<()> {
        let item = item.serialize(self.inner).map_err(|error| self.attribute_error(error))?;
        if self.array_text.is_empty() {
            self.array_text.push('[');
        }
        append_item(&mut self.array_text, &item.into_value());
        Ok(())
    }

    pub fn push_member(
        &mut self,
        name: Cow<'static, str>,
        value: &(impl Serialize + ?Sized),
    ) -> Result<()> {
        let object = ValueSerializer { depth: self.inner.depth - 1 };
        let member = object.build_member(name, value.serialize(self.inner));
        self.members.push(member.map_err(|error| self.attribute_error(error))?);
        Ok(())
    }

    /// If the row is an enum, its variant is the field that an error concerns.
    fn attribute_error(&self, error: RowError) -> RowError {
        match self.variant {
            Some(variant) if self.outer.depth == 0 => error.in_field(variant),
            _ => error,
        }
    }

    fn finish_array(mut self) -> Result<Output> {
        let mut text = std::mem::take(&mut self.array_text);
        text.push_str(if text.is_empty() { "[]" } else { "]" });
        self.wrap_in_variant(Output::Value(Value::Json(text.into())))
    }

    pub fn finish_object(mut self) -> Result<Output> {
        let members = std::mem::take(&mut self.members);
        if self.is_raw_json {
            let text = members.first().and_then(|(_, value)| value.as_str());
            return Ok(Output::Value(Value::json(&text.ok_or(Invalid::Json)?)?.into_owned()));
        }
        self.wrap_in_variant(Output::Object(members))
    }

    fn wrap_in_variant(self, output: Output) -> Result<Output> {
        let Some(variant) = self.variant else { return Ok(output) };
        Ok(Output::Object(vec![self.outer.build_member(variant.into(), Ok(output))?]))
    }
}

macro_rules! implement_array {
    ($($name:ident::$method:ident),+) => {
        $(impl ser::$name for Compound {
            type Ok = Output;
            type Error = RowError;

            fn $method<T: Serialize + ?Sized>(&mut self, item: &T) -> Result<()> {
                self.push_item(item)
            }

            fn end(self) -> Result<Output> {
                self.finish_array()
            }
        })+
    };
}

implement_array! {
    SerializeSeq::serialize_element, SerializeTuple::serialize_element,
    SerializeTupleStruct::serialize_field, SerializeTupleVariant::serialize_field
}

macro_rules! implement_struct {
    ($($name:ident),+) => {
        $(impl ser::$name for Compound {
            type Ok = Output;
            type Error = RowError;

            fn serialize_field<T: Serialize + ?Sized>(
                &mut self,
                name: &'static str,
                value: &T,
            ) -> Result<()> {
                self.push_member(name.into(), value)
            }

            fn end(self) -> Result<Output> {
                self.finish_object()
            }
        })+
    };
}

implement_struct!(SerializeStruct, SerializeStructVariant);

impl ser::SerializeMap for Compound {
    type Ok = Output;
    type Error = RowError;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        let key = key.serialize(self.inner)?.into_value();
        self.next_name = match (&key, key.as_str()) {
            (_, Some(name)) => name.into_owned().into(),
            (Value::Int(number), _) => number.to_string().into(),
            (Value::Json(text), _) if !text.starts_with(['{', '[', 'n', '"']) => text.clone(),
            _ => return Err(RowError::new("a map key must be a string, a number or a boolean")),
        };
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        let name = std::mem::take(&mut self.next_name);
        self.push_member(name, value)
    }

    fn end(self) -> Result<Output> {
        self.finish_object()
    }
}
