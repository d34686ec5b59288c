//! Folding the operands of one slot into its value. An operand that arrives in order, or commutes
//! with the others, is applied to the value. Any other makes the fold resume from its stamp.

use applyonce_audit::{Number, Stamp, StampRef, Value, codec};
use serde::{Deserialize, Serialize};

use super::operand::{Operand, OperandReader, OperandWriter, Slot, StampRange, StoredOperand};
use super::rules::{
    Arithmetic, OperandKind, Refusal, Rules, is_at_digit_limit, is_tie, parse_addable,
};
use crate::error::{Error, Result};

/// On average, one in this many `Ordered` operands has a partial result.
const PARTIAL_RESULT_INTERVAL: u64 = 16;

/// Whether the operand at `stamp` has a partial result. It depends on nothing else, so late
/// operands do not move the others' results.
pub fn has_partial_result(stamp: StampRef) -> bool {
    let parts = [stamp.version.0, stamp.log_key.0, stamp.index.into()].map(u64::to_le_bytes);
    xxhash_rust::xxh3::xxh3_64(parts.as_flattened()).is_multiple_of(PARTIAL_RESULT_INTERVAL)
}

/// The operands of a slot since it was last replaced.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Fold<'a> {
    /// The number of operand rows.
    pub count: u64,
    pub kind: OperandKind,
    /// The value before the first of them, if there are any.
    #[serde(borrow)]
    pub base: Option<Value<'a>>,
}

/// A field or an expiry, with what a late write needs.
#[derive(Clone, Default)]
pub struct Field<'a> {
    /// The merged value, including the operands.
    pub value: Option<Value<'a>>,
    /// The latest set or unset since the record's base.
    pub replaced: Option<StampRef<'a>>,
    pub fold: Fold<'a>,
}

/// What the fold of one slot works with.
pub struct FoldContext<'a, O> {
    pub rules: &'a Rules<'a>,
    pub rows: &'a mut O,
    pub slot: Slot<'a>,
}

/// The result of [`Field::insert`].
pub struct Insertion {
    pub refusal: Option<Refusal>,
    pub is_cancelled: bool,
    /// Whether it changed no other operand, and could be applied last.
    pub is_independent: bool,
}

impl<'a> Field<'a> {
    pub fn from_value(value: Option<Value<'a>>) -> Self {
        Self { value, ..Self::default() }
    }

    /// The value without the operands that still have rows.
    pub fn base_value(&self) -> Option<&Value<'a>> {
        if self.fold.count == 0 { self.value.as_ref() } else { self.fold.base.as_ref() }
    }

    /// Stores and applies an operand. `is_latest` says that no other has a higher stamp.
    pub fn insert(
        &mut self,
        context: &mut FoldContext<impl OperandWriter>,
        counted_above: Option<StampRef>,
        (stamp, operand): (StampRef, &Operand),
        is_latest: bool,
    ) -> Result<Insertion> {
        let FoldContext { rules, slot, .. } = *context;
        let deduplication = context.rows.insert(slot, stamp, operand, counted_above)?;
        let is_cancelled = deduplication.is_cancelled;
        let is_first = self.fold.count == 0;
        self.count_operand(rules, rules.classify(operand));
        let is_ordered = self.fold.kind == OperandKind::Ordered;
        let commutes = !is_ordered && !is_tie(self.value.as_ref(), operand);
        let is_independent = (is_latest || commutes) && deduplication.cancelled.is_empty();

        let refusal = if is_independent || is_first {
            let refusal = rules.apply(slot, &mut self.value, stamp, operand, is_cancelled)?;
            if is_ordered && has_partial_result(stamp) {
                context.rows.set_partial_result(slot, stamp, &codec::encode(&self.value))?;
            }
            refusal
        } else if self.fold.kind == OperandKind::Add {
            for (_, row) in &deduplication.cancelled {
                rules.add(
                    &mut self.value,
                    &(&Number::ZERO - &get_amount(StoredOperand::decode(row)?)),
                );
            }
            rules.apply(slot, &mut self.value, stamp, operand, is_cancelled)?
        } else {
            let cancelled = deduplication.cancelled.iter().map(|(stamp, _)| stamp.as_ref());
            let first_changed = cancelled.min().unwrap_or(stamp);
            self.refold(
                context,
                StampRange { after: counted_above, before: Some(first_changed) },
                stamp,
            )?
        };
        Ok(Insertion { refusal, is_cancelled, is_independent })
    }

    fn count_operand(&mut self, rules: &Rules, kind: OperandKind) {
        if self.fold.count == 0 {
            self.fold.kind = kind;
            self.set_base(rules, self.value.clone());
        } else if self.fold.kind != kind {
            self.fold.kind = OperandKind::Ordered;
        }
        self.fold.count = self.fold.count.saturating_add(1);
    }

    fn set_base(&mut self, rules: &Rules, mut base: Option<Value<'a>>) {
        if rules.arithmetic == Arithmetic::Format1 {
            base.take_if(|base| base.as_int().is_none());
        }
        if is_at_digit_limit(base.as_ref()) {
            self.fold.kind = OperandKind::Ordered;
        }
        self.fold.base = base;
    }

    /// Recomputes the value, given that the operands in `unchanged` are as before, and that none
    /// after `inserted` has changed. Returns the refusal of the operand at `inserted`.
    fn refold(
        &mut self,
        context: &mut FoldContext<impl OperandReader>,
        unchanged: StampRange,
        inserted: StampRef,
    ) -> Result<Option<Refusal>> {
        let FoldContext { rules, slot, .. } = *context;
        let is_ordered = self.fold.kind == OperandKind::Ordered;
        let (resumed_at, mut value) = self.find_start(context, unchanged)?;
        let after = resumed_at.as_ref().map(Stamp::as_ref).or(unchanged.after);
        let mut inserted_refusal = None;
        let mut has_converged = false;
        for_each_operand(context.rows, slot, StampRange::above(after), |rows, stamp, stored| {
            let refusal =
                rules.apply(slot, &mut value, stamp, &stored.operand, stored.is_cancelled)?;
            if stamp == inserted {
                inserted_refusal = refusal;
            }
            if is_ordered && has_partial_result(stamp) {
                let result = codec::encode(&value);
                // From an equal partial result, the remaining operands give the same value.
                has_converged = stamp > inserted
                    && rows.get_partial_result(slot, stamp)?.as_ref() == Some(&result);
                if !has_converged {
                    rows.set_partial_result(slot, stamp, &result)?;
                }
            }
            Ok(!has_converged)
        })?;
        if !has_converged {
            self.value = value;
        }
        Ok(inserted_refusal)
    }

    /// The last partial result in `range` with its stamp, or else the base value.
    fn find_start(
        &self,
        context: &FoldContext<impl OperandReader>,
        range: StampRange,
    ) -> Result<(Option<Stamp>, Option<Value<'a>>)> {
        if self.fold.kind == OperandKind::Ordered
            && let Some((stamp, row)) =
                context.rows.find_last_partial_result(context.slot, range)?
        {
            return Ok((Some(stamp), decode_partial_result(&row)?.map(Value::into_owned)));
        }
        Ok((None, self.base_value().cloned()))
    }

    /// The value after only the operands in `range`, which begins with the first that counts.
    pub fn compute_value_within(
        &self,
        context: &mut FoldContext<impl OperandReader>,
        range: StampRange,
    ) -> Result<Option<Value<'a>>> {
        let (resumed_at, mut value) = self.find_start(context, range)?;
        if self.fold.count > 0 {
            let after = resumed_at.as_ref().map(Stamp::as_ref).or(range.after);
            apply_range(context, &mut value, StampRange { after, ..range })?;
        }
        Ok(value)
    }

    /// Gives the slot `value` at `stamp`, with the later operands applied to it.
    pub fn rebase(
        &mut self,
        context: &mut FoldContext<impl OperandReader>,
        counted_above: Option<StampRef>,
        stamp: StampRef,
        value: Option<Value<'a>>,
    ) -> Result<()> {
        if self.fold.count == 0 {
            self.value = value;
            return Ok(());
        }
        let FoldContext { rules, slot, .. } = *context;
        let old_total = self.get_total();
        self.set_base(rules, value.clone());
        self.value = value;
        // The rows below a forget may be gone, since a snapshot's loader drops them.
        match old_total.filter(|_| self.fold.kind == OperandKind::Add && !stamp.is_forget) {
            // The lower bound only ever rises, so no add is read twice.
            Some(mut total) => {
                // An expiry tombstone can have the stamp of a patch, which it then removes too.
                let next = StampRef { index: stamp.index.saturating_add(1), ..stamp };
                let removed = StampRange { after: counted_above, before: Some(next) };
                for_each_operand(context.rows, slot, removed, |_, _, stored| {
                    total = &total - &get_amount(stored);
                    self.fold.count = self.fold.count.saturating_sub(1);
                    Ok(true)
                })?;
                if self.fold.count > 0 {
                    rules.add(&mut self.value, &total);
                }
            }
            None => {
                let is_ordered = self.fold.kind == OperandKind::Ordered;
                self.fold.count = 0;
                let remaining = StampRange::above(Some(stamp));
                for_each_operand(context.rows, slot, remaining, |rows, stamp, stored| {
                    rules.apply(
                        slot,
                        &mut self.value,
                        stamp,
                        &stored.operand,
                        stored.is_cancelled,
                    )?;
                    self.fold.count += 1;
                    if is_ordered && has_partial_result(stamp) {
                        rows.set_partial_result(slot, stamp, &codec::encode(&self.value))?;
                    }
                    Ok(true)
                })?;
            }
        }
        if self.fold.count == 0 {
            self.fold = Fold::default();
        }
        Ok(())
    }

    /// The sum of the operands, if they are all adds and have had an effect.
    pub fn get_total(&self) -> Option<Number> {
        if self.fold.kind != OperandKind::Add {
            return None;
        }
        Some(&parse_addable(self.value.as_ref())? - &parse_addable(self.fold.base.as_ref())?)
    }

    /// Merges the first operand that counts into the base value, so that its row can be deleted.
    pub fn absorb(
        &mut self,
        rules: &Rules,
        slot: Slot,
        stamp: StampRef,
        stored: &StoredOperand,
    ) -> Result<()> {
        rules.apply(slot, &mut self.fold.base, stamp, &stored.operand, stored.is_cancelled)?;
        self.fold.count = self.fold.count.saturating_sub(1);
        if self.fold.count == 0 {
            self.fold = Fold::default();
        }
        Ok(())
    }
}

pub fn decode_partial_result(row: &[u8]) -> Result<Option<Value<'_>>> {
    codec::decode(row).ok_or(Error::DamagedRow("partial result"))
}

/// The amount that an add contributes to its field.
fn get_amount(stored: StoredOperand) -> Number {
    match stored {
        StoredOperand { operand: Operand::Add(addend), is_cancelled: false } => addend.amount,
        _ => Number::ZERO,
    }
}

/// Applies the operands in `range` to `value`. Returns their count.
pub fn apply_range(
    context: &mut FoldContext<impl OperandReader>,
    value: &mut Option<Value>,
    range: StampRange,
) -> Result<u64> {
    let FoldContext { rules, slot, .. } = *context;
    let mut count = 0;
    for_each_operand(context.rows, slot, range, |_, stamp, stored| {
        rules.apply(slot, value, stamp, &stored.operand, stored.is_cancelled)?;
        count += 1;
        Ok(true)
    })?;
    Ok(count)
}

/// Visits the operands in `range`, in stamp order, until `visit` returns false.
pub fn for_each_operand<O: OperandReader>(
    rows: &mut O,
    slot: Slot,
    range: StampRange,
    mut visit: impl FnMut(&mut O, StampRef, StoredOperand) -> Result<bool>,
) -> Result<()> {
    let mut last: Option<Stamp> = None;
    loop {
        let after = last.as_ref().map(Stamp::as_ref).or(range.after);
        let mut page = rows.read_page(slot, StampRange { after, ..range })?;
        for (stamp, row) in &page {
            if !visit(rows, stamp.as_ref(), StoredOperand::decode(row)?)? {
                return Ok(());
            }
        }
        match page.pop() {
            Some((stamp, _)) => last = Some(stamp),
            None => return Ok(()),
        }
    }
}
