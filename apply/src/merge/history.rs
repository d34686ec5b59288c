//! The stored form of the edits to one field since the record's base.

use std::fmt;

use applyonce_audit::{Number, StampRef, Value, codec};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::fold::{Field, Fold};
use super::rules::{OperandKind, parse_addable};

/// A [`Field`] without its value.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct History<'a> {
    #[serde(borrow)]
    pub replaced: Option<StampRef<'a>>,
    #[serde(borrow)]
    operands: StoredFold<'a>,
}

#[derive(Clone, PartialEq)]
enum StoredFold<'a> {
    /// Adds alone, as in format 1. The base value is the field's minus `total`, and missing if
    /// that is 0.
    Sum {
        count: u64,
        total: i64,
    },
    General(Fold<'a>),
}

impl Default for StoredFold<'_> {
    fn default() -> Self {
        Self::Sum { count: 0, total: 0 }
    }
}

impl<'a> History<'a> {
    #[inline]
    pub fn of(field: &Field<'a>) -> Self {
        let Fold { count, kind, base } = &field.fold;
        let total = match (kind, base, &field.value) {
            _ if *count == 0 => Some(0),
            (OperandKind::Add, None, Some(Value::Int(value))) => Some(*value),
            (OperandKind::Add, Some(Value::Int(base)), Some(Value::Int(value))) if *base != 0 => {
                value.checked_sub(*base)
            }
            _ => None,
        };
        let operands = match total {
            Some(total) => StoredFold::Sum { count: *count, total },
            None => StoredFold::General(field.fold.clone()),
        };
        Self { replaced: field.replaced, operands }
    }

    /// The field that has this history and `value`.
    #[inline]
    pub fn into_field(self, value: Option<Value<'a>>) -> Field<'a> {
        let fold = match self.operands {
            StoredFold::Sum { count: 0, .. } => Fold::default(),
            StoredFold::Sum { count, total } => {
                let sum = parse_addable(value.as_ref()).unwrap_or_default();
                let base = Some(&sum - &total.into()).filter(|base| *base != Number::ZERO);
                Fold { count, kind: OperandKind::Add, base: base.map(Value::from) }
            }
            StoredFold::General(fold) => fold,
        };
        Field { value, replaced: self.replaced, fold }
    }

    /// The base value of its fold, unless that is an integer which is derived from the sum.
    pub fn get_base_mut(&mut self) -> Option<&mut Value<'a>> {
        match &mut self.operands {
            StoredFold::Sum { .. } => None,
            StoredFold::General(fold) => fold.base.as_mut(),
        }
    }

    pub fn has_operands(&self) -> bool {
        !matches!(self.operands, StoredFold::Sum { count: 0, .. })
    }

    /// Appends the encoding to `histories`.
    pub fn append_to(&self, histories: &mut Vec<u8>, field: &str) {
        codec::append(histories, &(field, self));
    }
}

/// A count of 0 with this total, which is no valid sum, says that a [`Fold`] follows.
const GENERAL_FORM: i64 = 1;

impl Serialize for StoredFold<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Sum { count, total } => (count, total).serialize(serializer),
            Self::General(fold) => (0_u64, GENERAL_FORM, fold).serialize(serializer),
        }
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for StoredFold<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_tuple(3, StoredFoldVisitor)
    }
}

struct StoredFoldVisitor;

impl<'de> de::Visitor<'de> for StoredFoldVisitor {
    type Value = StoredFold<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the summary of a field's operands")
    }

    #[inline]
    fn visit_seq<A: de::SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let truncated = || de::Error::custom("the summary is truncated");
        let count: u64 = items.next_element()?.ok_or_else(truncated)?;
        let total: i64 = items.next_element()?.ok_or_else(truncated)?;
        if (count, total) != (0, GENERAL_FORM) {
            return Ok(StoredFold::Sum { count, total });
        }
        Ok(StoredFold::General(items.next_element()?.ok_or_else(truncated)?))
    }
}
