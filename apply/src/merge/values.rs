//! Listing and replacing the values that a row holds, wherever they are in it.

use applyonce_audit::{Fields, FieldsRef, Value, codec};

use super::operand::{Operand, StoredOperand};
use super::row::{Extension, Row, StubFields};
use crate::error::Result;
use crate::model::ValueReference;

/// Returns the replacement of a value, or `None` to keep it.
pub trait ReplaceValue: FnMut(&Value) -> Result<Option<Value<'static>>> {}

impl<F: FnMut(&Value) -> Result<Option<Value<'static>>>> ReplaceValue for F {}

/// `fields` with their values replaced, or `None` if `replace` keeps them all.
pub fn replace_field_values(
    fields: FieldsRef,
    replace: &mut impl ReplaceValue,
) -> Result<Option<Fields>> {
    let mut items = Vec::new();
    let mut is_changed = false;
    for (name, value) in fields.iter() {
        let replacement = replace(&value)?;
        is_changed |= replacement.is_some();
        items.push((name, replacement.unwrap_or(value)));
    }
    Ok(is_changed.then(|| Fields::from_sorted(items.iter().map(|(name, value)| (*name, value)))))
}

impl<'a> Row<'a> {
    /// The values of its visible, retained, stub and filled fields, and the base values of its folds.
    pub fn values(&self) -> impl Iterator<Item = Value<'a>> + use<'a> {
        let (retained_fields, stub_fields) = self.get_extension_fields();
        let lists = [Some(self.fields), retained_fields, stub_fields, self.fill];
        let fields = lists.into_iter().flatten().flat_map(FieldsRef::iter);
        let bases = self.histories().filter_map(|(_, mut history)| history.get_base_mut().cloned());
        fields.map(|(_, value)| value).chain(bases)
    }

    /// Each distinct reference among its [`values`](Self::values).
    pub fn list_references(&self) -> Vec<ValueReference> {
        let mut references: Vec<_> =
            self.values().filter_map(|value| ValueReference::from_value(&value)).collect();
        references.sort_by_key(|reference| reference.id.0);
        references.dedup();
        references
    }

    /// The retained fields and the stub fields, where they are lists of their own.
    fn get_extension_fields(&self) -> (Option<FieldsRef<'a>>, Option<FieldsRef<'a>>) {
        if self.extension.is_empty() {
            return (None, None);
        }
        let Extension { retained, stub, .. } = self.decode_extension();
        let stub_fields = if let StubFields::Some(fields) = stub { Some(fields) } else { None };
        (retained.map(|retained| retained.fields), stub_fields)
    }

    /// The encoding with its [`values`](Self::values) replaced, or `None` if `replace` keeps all.
    pub fn replace_values(&self, replace: &mut impl ReplaceValue) -> Result<Option<Vec<u8>>> {
        let mut replace_list =
            |fields: Option<FieldsRef>| replace_field_values(fields.unwrap_or_default(), replace);
        let fields = replace_list(Some(self.fields))?;
        let (retained_fields, stub_fields) = self.get_extension_fields();
        let retained_fields = replace_list(retained_fields)?;
        let stub_fields = replace_list(stub_fields)?;
        let fill = replace_list(self.fill)?;
        let mut is_changed =
            [&fields, &retained_fields, &stub_fields, &fill].iter().any(|list| list.is_some());

        let mut histories = Vec::new();
        for (name, mut history) in self.histories() {
            if let Some(base) = history.get_base_mut()
                && let Some(replacement) = replace(base)?
            {
                *base = replacement;
                is_changed = true;
            }
            history.append_to(&mut histories, name);
        }
        if !is_changed {
            return Ok(None);
        }

        let mut extension = self.decode_extension();
        if let Some((retained, fields)) = extension.retained.as_mut().zip(retained_fields.as_ref())
        {
            retained.fields = fields.as_ref();
        }
        if let Some(fields) = &stub_fields {
            extension.stub = StubFields::Some(fields.as_ref());
        }
        let extension = (!self.extension.is_empty()).then(|| codec::encode(&extension));
        let row = Row {
            fields: fields.as_ref().map_or(self.fields, Fields::as_ref),
            fill: fill.as_ref().map(Fields::as_ref).or(self.fill),
            histories: &histories,
            extension: extension.as_deref().unwrap_or(self.extension),
            ..*self
        };
        Ok(Some(row.encode()))
    }
}

impl StoredOperand<'_> {
    /// The reference in a merge operand. Other operands are numbers.
    pub fn get_reference(&self) -> Option<ValueReference> {
        let Operand::Merge(value, _) = &self.operand else { return None };
        ValueReference::from_value(value)
    }

    /// The operand with its value replaced, or `None` if `replace` keeps it.
    pub fn replace_value(
        &self,
        replace: &mut impl ReplaceValue,
    ) -> Result<Option<StoredOperand<'static>>> {
        let Operand::Merge(value, token) = &self.operand else { return Ok(None) };
        let is_cancelled = self.is_cancelled;
        Ok(replace(value)?
            .map(|value| StoredOperand { operand: Operand::Merge(value, *token), is_cancelled }))
    }
}
