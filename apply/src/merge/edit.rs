//! Merging one edit of a patch into one field.

use applyonce_audit::{Edit, StampRef};

use super::expiry::VisibleFields;
use super::fold::{Field, Fold, FoldContext, for_each_operand};
use super::operand::{Operand, OperandWriter, StampRange};
use super::rules::{Refusal, is_tie};
use crate::error::Result;

/// The position of an edit among the writes to its field.
pub struct FieldEdit<'a> {
    pub name: &'a str,
    pub stamp: StampRef<'a>,
    pub counted_above: Option<StampRef<'a>>,
    /// Whether no patch of the record has a higher stamp.
    pub is_latest: bool,
}

impl<'a> FieldEdit<'a> {
    /// Applies `edit` to the retained `field`, and to its visible value if that differs.
    #[inline]
    pub fn apply(
        &self,
        edit: Edit<'a>,
        field: &mut Field<'a>,
        visible: Option<&mut VisibleFields<'a>>,
        context: &mut FoldContext<impl OperandWriter>,
    ) -> Result<Option<Refusal>> {
        let Self { name, stamp, counted_above, is_latest } = *self;
        let operand = match Operand::from_edit(edit) {
            Ok(operand) => operand,
            Err(value) => {
                if is_latest {
                    field.fold = Fold::default();
                }
                field.rebase(context, counted_above, stamp, value)?;
                field.replaced = Some(stamp);
                if let Some(visible) = visible.filter(|visible| !visible.hides(field)) {
                    visible.set(name, field.value.clone());
                }
                return Ok(None);
            }
        };
        let insertion = field.insert(context, counted_above, (stamp, &operand), is_latest)?;
        let Some(visible) = visible else { return Ok(insertion.refusal) };
        if !visible.hides(field) {
            visible.set(name, field.value.clone());
            return Ok(insertion.refusal);
        }
        let tombstone = visible.tombstone.as_ref();
        if stamp <= tombstone {
            return Ok(None);
        }

        let FoldContext { rules, slot, .. } = *context;
        let mut value = visible.values.remove(name);
        let mut refusal = None;
        if insertion.is_independent && (is_latest || !is_tie(value.as_ref(), &operand)) {
            refusal = rules.apply(slot, &mut value, stamp, &operand, insertion.is_cancelled)?;
        } else {
            value = None;
            let range = StampRange::above(Some(tombstone));
            for_each_operand(context.rows, slot, range, |_, other, stored| {
                let cause =
                    rules.apply(slot, &mut value, other, &stored.operand, stored.is_cancelled)?;
                if other == stamp {
                    refusal = cause;
                }
                Ok(true)
            })?;
        }
        visible.set(name, value);
        Ok(refusal)
    }
}
