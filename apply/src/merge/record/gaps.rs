//! Keeping track of the writes whose body a record lacks.

use std::collections::BTreeSet;

use applyonce_audit::{Stamp, StampRef};

use super::Merge;
use crate::error::Result;
use crate::merge::body::Gaps;
use crate::merge::fold::for_each_operand;
use crate::merge::operand::{Operand, OperandReader, OperandWriter, Slot, StampRange};
use crate::merge::row::BaseKind;

impl Merge<'_> {
    /// Lets the record take writes that the store has yet to receive, and each of them again later.
    pub fn allow_repeats(&mut self) {
        self.may_be_ahead = true;
    }

    /// Whether the write at `stamp` was merged as a projection, and its full form can upgrade it.
    pub fn has_gap(&self, stamp: StampRef, rows: &impl OperandReader) -> Result<bool> {
        let base = self.row.base_stamp();
        if Some(stamp) == base {
            return Ok(self.can_upgrade_base());
        }
        let may_have_row = self.gaps.patch_count > 0
            && Some(stamp) > base
            && Some(stamp.version) > self.gaps.exact_above;
        Ok(may_have_row && rows.contains(Slot::Gap, stamp)?)
    }

    /// Records that the whole patch at `stamp` has been merged.
    #[inline]
    pub fn close_gap(&mut self, stamp: StampRef, rows: &mut impl OperandWriter) -> Result<()> {
        if self.gaps.patch_count > 0
            && Some(stamp) > self.row.base_stamp()
            && self.has_gap(stamp, rows)?
        {
            rows.remove_gap(stamp)?;
            self.gaps.patch_count -= 1;
        }
        Ok(())
    }

    pub(super) fn can_upgrade_base(&self) -> bool {
        self.gaps.lacks_base && !self.gaps.lacks_collected
    }

    pub(super) fn open_gap(
        &mut self,
        stamp: StampRef,
        rows: &mut impl OperandWriter,
    ) -> Result<()> {
        if self.gaps.patch_count > 0 && rows.contains(Slot::Gap, stamp)? {
            return Ok(());
        }
        self.prepare_first_gap(rows)?;
        rows.insert(Slot::Gap, stamp, &Operand::Gap, None)?;
        self.gaps.patch_count += 1;
        Ok(())
    }

    fn prepare_first_gap(&mut self, rows: &impl OperandReader) -> Result<()> {
        if self.gaps.is_empty() {
            self.gaps = Gaps { exact_above: rows.read_horizon()?, ..Gaps::default() };
        }
        Ok(())
    }

    /// Drops the gaps at or below a new base.
    #[inline]
    pub(super) fn rebase_gaps(
        &mut self,
        stamp: StampRef,
        is_projected: bool,
        rows: &mut impl OperandReader,
    ) -> Result<()> {
        let replaces_patches = Some(stamp) >= self.row.patched;
        if !self.gaps.is_empty() {
            if replaces_patches || Some(stamp.version) > self.gaps.exact_above {
                self.gaps.lacks_collected = false;
            }
            if self.gaps.patch_count > 0 {
                let remaining = StampRange::above(Some(stamp));
                self.gaps.patch_count = list_stamps(rows, Slot::Gap, remaining)?.len() as u64;
            }
            self.gaps.lacks_base = false;
        }
        if is_projected {
            self.prepare_first_gap(rows)?;
            self.gaps.lacks_base = true;
        }
        // A write below the new base is superseded, however often it arrives.
        self.may_be_ahead &= Some(stamp) < self.row.patched.max(self.row.relocated);
        Ok(())
    }

    /// Keeps only the stub fields. Returns the stamps of all the patches that are now gaps: the
    /// caller must store a row for each, and drop the operand rows of the body.
    pub fn drop_body(&mut self, rows: &mut impl OperandReader) -> Result<BTreeSet<Stamp>> {
        self.prepare_first_gap(rows)?;
        let rules = self.rules;
        let base = self.row.base_stamp();
        let exact_above = self.gaps.exact_above;
        let mut stamps = BTreeSet::new();
        for (name, field) in self.decode_fields().as_sorted_mut() {
            if rules.is_stub_field(name) {
                continue;
            }
            stamps.extend(field.replaced.map(Stamp::from));
            if field.fold.count > 0 {
                let counted = StampRange::above(base.max(field.replaced));
                stamps.extend(list_stamps(rows, Slot::Field(name), counted)?);
            }
        }
        stamps.retain(|stamp| Some(stamp.version) > exact_above);
        if self.gaps.patch_count > 0 {
            stamps.extend(list_stamps(rows, Slot::Gap, StampRange::above(base))?);
        }

        self.decode_fields().retain(|name| rules.is_stub_field(name));
        if let Some(visible) = &mut self.visible {
            visible.values.retain(|name, _| rules.is_stub_field(name));
        }
        let kind = self.row.base.map(|base| base.kind);
        let may_have_collected =
            exact_above.is_some() && base.map(|base| base.version) <= exact_above;
        self.gaps.lacks_base = matches!(kind, Some(BaseKind::Put | BaseKind::Invalidate));
        self.gaps.lacks_collected |= may_have_collected && self.row.patched.is_some();
        self.gaps.patch_count = stamps.len() as u64;
        Ok(stamps)
    }
}

fn list_stamps(rows: &mut impl OperandReader, slot: Slot, range: StampRange) -> Result<Vec<Stamp>> {
    let mut stamps = Vec::new();
    for_each_operand(rows, slot, range, |_, stamp, _| {
        stamps.push(stamp.into());
        Ok(true)
    })?;
    Ok(stamps)
}
