//! Expiry in the merge. A write at or above a record's expiry finds it deleted, as if by a delete
//! at an *expiry tombstone*. A late renewal can take that back, so the row keeps the merge of all
//! writes as its *retained* fields, and its visible fields are derived from them.

use std::collections::BTreeMap;

use applyonce_audit::{Stamp, Value};

use super::fields::FieldTable;
use super::fold::{Field, FoldContext, apply_range};
use super::operand::{OperandReader, Slot, StampRange};
use super::rules::Rules;
use crate::error::Result;

/// The fields that remain above an expiry tombstone.
pub struct VisibleFields<'a> {
    pub tombstone: Stamp,
    pub values: BTreeMap<&'a str, Value<'a>>,
}

impl<'a> VisibleFields<'a> {
    pub fn compute(
        tombstone: Stamp,
        fields: &mut FieldTable<'a>,
        rules: &Rules,
        rows: &mut impl OperandReader,
    ) -> Result<Self> {
        let mut visible = Self { tombstone, values: BTreeMap::new() };
        for (name, field) in fields.as_sorted_mut() {
            let mut value = None;
            if !visible.hides(field) {
                value = field.value.clone();
            } else if field.fold.count > 0 {
                let context = &mut FoldContext { rules, rows, slot: Slot::Field(name) };
                let range = StampRange::above(Some(visible.tombstone.as_ref()));
                apply_range(context, &mut value, range)?;
            }
            visible.set(name, value);
        }
        Ok(visible)
    }

    /// Whether the visible value of `field` is not its retained one.
    pub fn hides(&self, field: &Field) -> bool {
        field.replaced <= Some(self.tombstone.as_ref())
    }

    pub fn set(&mut self, name: &'a str, value: Option<Value<'a>>) {
        match value {
            Some(value) => self.values.insert(name, value),
            None => self.values.remove(name),
        };
    }
}
