//! Deserializing the fields of a row, the items of an array, and the members of an object.

use std::borrow::Cow;

use serde::de::value::MapAccessDeserializer;
use serde::de::{DeserializeSeed, Deserializer, IntoDeserializer, MapAccess, SeqAccess, Visitor};

use super::RowError;
use super::deserializer::{ValueDeserializer, unquote_string, visit_string};
use super::serializer::Result;
use crate::json_syntax::Tokenizer;
use crate::{FieldsRef, Invalid, Value};

/// Presents a record's fields as a map.
pub struct RowDeserializer<'de>(pub FieldsRef<'de>);

impl<'de> RowDeserializer<'de> {
    fn into_map_access(self) -> impl MapAccess<'de, Error = RowError> {
        FieldAccess { fields: self.0.iter(), current: None }
    }
}

impl<'de> Deserializer<'de> for RowDeserializer<'de> {
    type Error = RowError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_map(self.into_map_access())
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &str,
        _variants: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_enum(MapAccessDeserializer::new(self.into_map_access()))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

struct FieldAccess<'de, I> {
    fields: I,
    /// The field whose name has been deserialized.
    current: Option<(&'de str, Value<'de>)>,
}

impl<'de, I: Iterator<Item = (&'de str, Value<'de>)>> MapAccess<'de> for FieldAccess<'de, I> {
    type Error = RowError;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        self.current = self.fields.next();
        let Some((name, _)) = self.current else { return Ok(None) };
        let key = seed.deserialize(NameDeserializer(name.into()));
        key.map(Some).map_err(|error| error.in_field(name))
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value> {
        let (name, value) = self.current.take().ok_or(Invalid::Encoding)?;
        let value = seed.deserialize(ValueDeserializer::from_field(value)?);
        value.map_err(|error| error.in_field(name))
    }
}

/// The items of an array, or the names and values of an object.
pub struct JsonItems<'de>(Tokenizer<'de>);

impl<'de> JsonItems<'de> {
    /// `text` begins with `[` or `{`.
    pub fn new(text: &'de str) -> Self {
        Self(Tokenizer::new(&text[1..]))
    }

    /// Fails if `visitor` leaves items, as a tuple does that is shorter than the array.
    pub fn visit_array<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value> {
        let value = visitor.visit_seq(&mut self)?;
        match self.take_item()? {
            Some(_) => Err(RowError::new("the array has more items than its type")),
            None => Ok(value),
        }
    }

    fn take_item(&mut self) -> Result<Option<&'de str>> {
        let _ = self.0.consume(b',') || self.0.consume(b':');
        if matches!(self.0.peek(), Some(b']' | b'}')) {
            return Ok(None);
        }
        Ok(Some(self.0.take_value().map_err(|_| Invalid::Json)?))
    }
}

impl<'de> SeqAccess<'de> for JsonItems<'de> {
    type Error = RowError;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>> {
        let Some(text) = self.take_item()? else { return Ok(None) };
        seed.deserialize(ValueDeserializer::Json(text)).map(Some)
    }
}

impl<'de> MapAccess<'de> for JsonItems<'de> {
    type Error = RowError;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>> {
        let Some(text) = self.take_item()? else { return Ok(None) };
        seed.deserialize(NameDeserializer(unquote_string(text)?)).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value> {
        seed.deserialize(ValueDeserializer::Json(self.take_item()?.ok_or(Invalid::Json)?))
    }
}

/// The name of a field or member, which also converts to a number or boolean key of a map.
struct NameDeserializer<'de>(Cow<'de, str>);

macro_rules! deserialize_with_parse {
    ($($method:ident => $visit:ident),+) => {
        $(fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            match self.0.parse() {
                Ok(parsed) => visitor.$visit(parsed),
                Err(_) => self.deserialize_any(visitor),
            }
        })+
    };
}

impl<'de> Deserializer<'de> for NameDeserializer<'de> {
    type Error = RowError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visit_string(self.0, visitor)
    }

    deserialize_with_parse! {
        deserialize_i8 => visit_i8, deserialize_i16 => visit_i16, deserialize_i32 => visit_i32,
        deserialize_i64 => visit_i64, deserialize_i128 => visit_i128, deserialize_u8 => visit_u8,
        deserialize_u16 => visit_u16, deserialize_u32 => visit_u32, deserialize_u64 => visit_u64,
        deserialize_u128 => visit_u128, deserialize_f32 => visit_f32, deserialize_f64 => visit_f64,
        deserialize_bool => visit_bool
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &str,
        _variants: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        visitor.visit_enum(self.0.into_deserializer())
    }

    serde::forward_to_deserialize_any! {
        char str string bytes byte_buf unit unit_struct seq tuple tuple_struct map struct identifier
        ignored_any
    }
}
