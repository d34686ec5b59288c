//! Dropping what no write above the horizon can need from a record.

use applyonce_audit::{Stamp, StampRef, Version};

use super::{Merge, Replacement};
use crate::error::Result;
use crate::merge::expiry_state::ExpiryState;
use crate::merge::fold::FoldContext;
use crate::merge::operand::{OperandReader, Slot, StampRange, StoredOperand};
use crate::merge::row::{Base, BaseKind};

impl<'a> Merge<'a> {
    /// The highest stamp up to which the record is gone for good, given that no write can arrive
    /// at or below `horizon`: it has expired, or its patches found no record to update.
    pub fn find_final_tombstone(
        &self,
        horizon: Version,
        rows: &mut impl OperandReader,
    ) -> Result<Option<Stamp>> {
        let next_write = StampRef { version: horizon.next(), ..StampRef::default() };
        if self.rules.is_update_only && !self.state().exists() {
            let last_write = self.row.stamp().filter(|_| self.row.patched.is_some());
            if let Some(stamp) = last_write.filter(|stamp| *stamp < next_write) {
                return Ok(Some(stamp.into()));
            }
        }
        let context = &mut FoldContext { rules: &self.rules, rows, slot: Slot::Expiry };
        let range = StampRange { after: self.row.base_stamp(), before: Some(next_write) };
        let value = self.expiry.compute_value_within(context, range)?;
        let state = ExpiryState::decode(value.as_ref())?.advance_to(next_write);
        Ok(state.tombstone().map(Stamp::from))
    }

    /// Drops the writes at or below the result of
    /// [`find_final_tombstone`](Self::find_final_tombstone).
    pub fn apply_final_tombstone(
        &mut self,
        stamp: StampRef<'a>,
        rows: &mut impl OperandReader,
    ) -> Result<()> {
        self.set_base(Base { kind: BaseKind::Delete, stamp }, Replacement::default(), rows)
    }

    /// Merges the first operand of `slot` that counts into the slot's base value. The record does
    /// not change, but a late write can no longer remove that operand.
    pub fn absorb_operand(
        &mut self,
        slot: Slot<'a>,
        stamp: StampRef,
        stored: &StoredOperand,
    ) -> Result<()> {
        let rules = &{ self.rules };
        self.gaps.include_collected(stamp.version);
        let field = match slot {
            Slot::Field(name) => self.decode_fields().entry(name),
            Slot::Expiry => &mut self.expiry,
            Slot::Gap => {
                self.gaps.patch_count = self.gaps.patch_count.saturating_sub(1);
                return Ok(());
            }
        };
        field.absorb(rules, slot, stamp, stored)
    }

    /// Reduces the stamps of sets at or below `horizon` to their versions, and drops those of
    /// unsets. A forget may still come from below the horizon, and the version alone orders it.
    pub(in crate::merge) fn collect_field_stamps(&mut self, horizon: Version) {
        self.gaps.include_collected(horizon);
        for (_, field) in self.decode_fields().as_sorted_mut() {
            if let Some(stamp) = field.replaced.filter(|stamp| stamp.version <= horizon) {
                let version_only = StampRef { version: stamp.version, ..StampRef::default() };
                field.replaced = field.value.is_some().then_some(version_only);
            }
        }
    }
}
