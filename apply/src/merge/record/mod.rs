//! Merging writes into one record.

mod collection;
mod encoding;
mod gaps;

use std::collections::BTreeMap;

use applyonce_audit::{FieldsRef, Op, PatchRef, ResidencyRef, Stamp, StampRef, Version, Write};

use super::body::Gaps;
use super::edit::FieldEdit;
use super::expiry::VisibleFields;
use super::expiry_state::ExpiryState;
use super::fields::FieldTable;
use super::fold::{Field, FoldContext};
use super::operand::{Operand, OperandReader, OperandWriter, Slot};
use super::row::{Base, BaseKind, Retained, Row};
use super::rules::{Refusal, Rules};
use crate::error::Result;
use crate::model::{State, WriteOutcome};

/// A record while writes are merged into it.
pub struct Merge<'a> {
    rules: Rules<'a>,
    /// The row with its retained fields, and without its extension.
    row: Row<'a>,
    /// The row's fields and histories, decoded on first use.
    fields: Option<FieldTable<'a>>,
    expiry: Field<'a>,
    /// Set while the record has an expiry tombstone.
    visible: Option<VisibleFields<'a>>,
    gaps: Gaps,
    may_be_ahead: bool,
    /// The last field that an operand left as it was.
    refusal: Option<(&'a str, Refusal)>,
}

/// The part of a write that replaces the whole record.
#[derive(Default)]
struct Replacement<'a> {
    fields: FieldsRef<'a>,
    residency: ResidencyRef<'a>,
    expires_at: Option<Version>,
    is_projected: bool,
}

impl<'a> Merge<'a> {
    #[inline]
    pub fn new(row: Row<'a>, rules: Rules<'a>) -> Self {
        let mut merge = Self {
            rules,
            row: Row { fill: None, extension: &[], ..row },
            fields: None,
            expiry: Field::default(),
            visible: None,
            gaps: Gaps::default(),
            may_be_ahead: false,
            refusal: None,
        };
        if !row.extension.is_empty() {
            let extension = row.decode_extension();
            let retained = extension.retained;
            merge.gaps = extension.gaps;
            merge.may_be_ahead = extension.may_be_ahead;
            merge.expiry = extension.into_expiry();
            if let Some(Retained { tombstone, fields, residency }) = retained {
                merge.row = Row { fields, residency, ..merge.row };
                let values = row.fields.iter().collect();
                merge.visible = Some(VisibleFields { tombstone: tombstone.into(), values });
            }
        }
        merge
    }

    /// The field and the cause of the last [`WriteOutcome::NotANumber`] or
    /// [`WriteOutcome::MergeRefused`].
    pub fn refusal(&self) -> Option<&(&'a str, Refusal)> {
        self.refusal.as_ref()
    }

    /// Merges a write that this record has not seen before, or only as a projection. In the latter
    /// case, [`close_gap`](Self::close_gap) must follow once all of its edits are merged.
    pub fn write(
        &mut self,
        stamp: StampRef<'a>,
        write: &Write<'a>,
        rows: &mut impl OperandWriter,
    ) -> Result<WriteOutcome> {
        let Write { op, expires_at, is_projected, .. } = *write;
        let mut replace = |kind, fields, residency| {
            self.replace(
                Base { kind, stamp },
                Replacement { fields, residency, expires_at, is_projected },
                rows,
            )
        };
        match op {
            Op::Put { fields, residency } => replace(BaseKind::Put, fields, residency),
            Op::Invalidate { fields, residency } => {
                replace(BaseKind::Invalidate, fields, residency)
            }
            Op::Delete | Op::Truncate => self.delete(stamp, rows),
            Op::Forget { .. } | Op::Erased { .. } => self.forget(stamp, rows),
            Op::Patch(patch) => {
                if is_projected && Some(stamp) > self.row.base_stamp() {
                    self.open_gap(stamp, rows)?;
                }
                self.patch(stamp, patch, expires_at, rows)
            }
            Op::Relocate(residency) => self.relocate(stamp, residency, rows),
            Op::Publish(_) => Ok(WriteOutcome::Applied),
        }
    }

    pub fn delete(
        &mut self,
        stamp: StampRef<'a>,
        rows: &mut impl OperandReader,
    ) -> Result<WriteOutcome> {
        self.replace(Base { kind: BaseKind::Delete, stamp }, Replacement::default(), rows)
    }

    pub fn forget(
        &mut self,
        stamp: StampRef<'a>,
        rows: &mut impl OperandReader,
    ) -> Result<WriteOutcome> {
        self.replace(Base { kind: BaseKind::Forget, stamp }, Replacement::default(), rows)
    }

    /// Merges a write that replaces the whole record. Edits with a higher stamp stay on top of it.
    fn replace(
        &mut self,
        base: Base<'a>,
        replacement: Replacement<'a>,
        rows: &mut impl OperandReader,
    ) -> Result<WriteOutcome> {
        let stamp = Some(base.stamp);
        let old_base = self.row.base_stamp();
        // An equal stamp is the same write, imported or installed again.
        let is_upgrade = stamp == old_base && !replacement.is_projected && self.can_upgrade_base();
        if stamp <= old_base && !is_upgrade {
            return Ok(WriteOutcome::Superseded);
        }
        let is_latest = stamp > self.row.stamp();
        // No write sorts between two forgets of one version, and removing the operands again would
        // also remove collected ones.
        if old_base.is_some_and(|old| old.is_forget && old.version == base.stamp.version) {
            self.row.base = Some(base);
        } else {
            self.set_base(base, replacement, rows)?;
        }
        Ok(if is_latest { WriteOutcome::Applied } else { WriteOutcome::Merged })
    }

    /// Replaces the writes at or below `base`.
    fn set_base(
        &mut self,
        base: Base<'a>,
        replacement: Replacement<'a>,
        rows: &mut impl OperandReader,
    ) -> Result<()> {
        let stamp = Some(base.stamp);
        let old_base = self.row.base.replace(base).map(|old| old.stamp);
        self.rebase_gaps(base.stamp, replacement.is_projected, rows)?;
        let expiry = replacement.expires_at.and_then(|expires_at| {
            ExpiryState::default().set_expiry(base.stamp, expires_at).encode()
        });
        if stamp >= self.row.relocated {
            self.row.residency = replacement.residency;
            self.row.relocated = None;
        }
        if stamp >= self.row.patched {
            self.row.fields = replacement.fields;
            self.row.patched = None;
            self.row.histories = &[];
            self.fields = None;
            self.expiry = Field::from_value(expiry);
            return self.update_expiry_tombstone(rows);
        }
        let rules = &{ self.rules };
        let fields = self.decode_fields();
        let mut values: BTreeMap<_, _> = replacement.fields.iter().collect();
        for name in values.keys() {
            fields.entry(name);
        }
        for (name, field) in fields.as_sorted_mut() {
            if field.replaced <= stamp {
                let context = &mut FoldContext { rules, rows, slot: Slot::Field(name) };
                let counted_above = old_base.max(field.replaced.take());
                field.rebase(context, counted_above, base.stamp, values.remove(name))?;
            }
        }
        let context = &mut FoldContext { rules, rows, slot: Slot::Expiry };
        self.expiry.rebase(context, old_base, base.stamp, expiry)?;
        self.update_expiry_tombstone(rows)
    }

    fn patch(
        &mut self,
        stamp: StampRef<'a>,
        patch: PatchRef<'a>,
        expires_at: Option<Version>,
        rows: &mut impl OperandWriter,
    ) -> Result<WriteOutcome> {
        let base = self.row.base_stamp();
        if Some(stamp) < base {
            return Ok(WriteOutcome::Superseded);
        }
        let is_latest = Some(stamp) > self.row.patched;
        self.row.patched = self.row.patched.max(Some(stamp));
        let rules = &{ self.rules };
        let may_repeat = !is_latest && (self.may_be_ahead || !self.gaps.is_empty());
        if let Some(expires_at) = expires_at
            && !(may_repeat && rows.contains(Slot::Expiry, stamp)?)
        {
            let context = &mut FoldContext { rules, rows, slot: Slot::Expiry };
            self.expiry.insert(context, base, (stamp, &Operand::Expiry(expires_at)), is_latest)?;
        }
        self.update_expiry_tombstone(rows)?;

        let mut has_effect = expires_at.is_some() || !self.gaps.is_empty();
        let mut refusal = None;
        let fields = self.fields.get_or_insert_with(|| FieldTable::from_row(&self.row));
        for (name, edit) in patch.iter() {
            let field = fields.entry(name);
            if Some(stamp) < field.replaced {
                continue;
            }
            has_effect = true;
            if may_repeat && rows.contains(Slot::Field(name), stamp)? {
                continue;
            }
            let context = &mut FoldContext { rules, rows, slot: Slot::Field(name) };
            let counted_above = base.max(field.replaced);
            let position = FieldEdit { name, stamp, counted_above, is_latest };
            if let Some(cause) = position.apply(edit, field, self.visible.as_mut(), context)? {
                refusal = Some((name, cause));
            }
        }
        if !is_latest && !has_effect {
            return Ok(WriteOutcome::Superseded);
        }
        if self.rules.is_update_only && !self.state().exists() {
            return Ok(WriteOutcome::NoRecord);
        }
        let outcome = match refusal {
            Some((_, Refusal::NotANumber)) => WriteOutcome::NotANumber,
            Some((_, Refusal::MergeFunction(_))) => WriteOutcome::MergeRefused,
            None if is_latest => return Ok(WriteOutcome::Applied),
            None => return Ok(WriteOutcome::Merged),
        };
        self.refusal = refusal;
        Ok(outcome)
    }

    fn relocate(
        &mut self,
        stamp: StampRef<'a>,
        residency: ResidencyRef<'a>,
        rows: &mut impl OperandReader,
    ) -> Result<WriteOutcome> {
        if Some(stamp) < self.row.base_stamp().max(self.row.relocated) {
            return Ok(WriteOutcome::Superseded);
        }
        self.row.residency = residency;
        self.row.relocated = Some(stamp);
        self.update_expiry_tombstone(rows)?;
        Ok(WriteOutcome::Applied)
    }

    /// The expiry after the latest write.
    fn get_expiry_state(&self) -> Result<ExpiryState<'_>> {
        let state = ExpiryState::decode(self.expiry.value.as_ref())?;
        Ok(state.advance_to(self.row.stamp().unwrap_or_default()))
    }

    /// Recomputes the visible fields if the expiry tombstone has moved.
    #[inline]
    fn update_expiry_tombstone(&mut self, rows: &mut impl OperandReader) -> Result<()> {
        if self.expiry.value.is_none() {
            self.visible = None;
            return Ok(());
        }
        let tombstone = self.get_expiry_state()?.tombstone();
        if tombstone == self.get_expiry_tombstone() {
            return Ok(());
        }
        let rules = &{ self.rules };
        self.visible = match tombstone.map(Stamp::from) {
            Some(stamp) => Some(VisibleFields::compute(stamp, self.decode_fields(), rules, rows)?),
            None => None,
        };
        Ok(())
    }

    fn get_expiry_tombstone(&self) -> Option<StampRef<'_>> {
        self.visible.as_ref().map(|visible| visible.tombstone.as_ref())
    }

    fn state(&self) -> State {
        self.row.get_state(self.rules.is_update_only, self.get_expiry_tombstone())
    }

    fn decode_fields(&mut self) -> &mut FieldTable<'a> {
        self.fields.get_or_insert_with(|| FieldTable::from_row(&self.row))
    }
}
