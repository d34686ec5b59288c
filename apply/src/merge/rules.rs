//! The effect of one operand on one value.

use std::cmp::Ordering;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use applyonce_audit::{Limits, Number, StampRef, Value};
use serde::{Deserialize, Serialize};

use super::expiry_state::ExpiryState;
use super::operand::{Operand, Slot};
use crate::error::{BoxError, Error, HostError, Result};

/// A host's merge function. Its arguments are the field's name, its value and the operand.
pub type MergeFn =
    dyn Fn(&str, Option<&Value>, &Value) -> Result<Value<'static>, BoxError> + Send + Sync;

/// Loads the large value that its argument refers to, if that is a reference.
pub type ValueResolver = dyn Fn(&Value) -> Result<Option<Value<'static>>> + Send + Sync;

/// A table's merge function, as the store remembers it and the program provides it.
#[derive(Clone)]
pub struct ResolvedFunction {
    pub table: Box<str>,
    pub name: Box<str>,
    pub is_commutative: bool,
    /// `None` if this program lacks it.
    pub call: Option<Arc<MergeFn>>,
    /// A result beyond these is a refusal.
    pub limits: Limits,
    pub resolve_value: Arc<ValueResolver>,
}

impl ResolvedFunction {
    pub fn build_missing_error(&self) -> Error {
        Error::MissingMergeFunction { table: self.table.clone(), function: self.name.clone() }
    }
}

/// What the merge of one table's records depends on.
#[derive(Clone, Copy, Default)]
pub struct Rules<'a> {
    pub is_update_only: bool,
    pub function: Option<&'a ResolvedFunction>,
    pub stub_fields: &'a [Box<str>],
    pub is_cache: bool,
    pub arithmetic: Arithmetic,
}

/// The arithmetic of `add`.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Arithmetic {
    #[default]
    Exact,
    /// Wraps at 64 bits, and counts anything but an integer as 0. Recovery uses it for the entries
    /// of format 1, so that it restores the values that were acknowledged and shown to hooks.
    Format1,
}

/// Why an operand has left its field as it was.
#[derive(Clone)]
pub enum Refusal {
    NotANumber,
    MergeFunction(HostError),
}

/// What the operands of one slot have in common. A late operand of the same kind as all the others
/// commutes with them, unless that kind is `Ordered`.
// The order of the variants is part of the stored format.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub enum OperandKind {
    #[default]
    Add,
    Max,
    Min,
    CommutativeMerge,
    Ordered,
}

impl Rules<'_> {
    pub fn is_stub_field(&self, name: &str) -> bool {
        self.stub_fields.iter().any(|stub_field| **stub_field == *name)
    }

    /// Whether the operands of `slot` are part of the body.
    pub fn is_body_slot(&self, slot: Slot) -> bool {
        matches!(slot, Slot::Field(name) if !self.is_stub_field(name))
    }

    pub fn classify(&self, operand: &Operand) -> OperandKind {
        match operand {
            Operand::Add(_) => OperandKind::Add,
            Operand::Max(_) => OperandKind::Max,
            Operand::Min(_) => OperandKind::Min,
            Operand::Merge(..) if self.function.is_some_and(|merge| merge.is_commutative) => {
                OperandKind::CommutativeMerge
            }
            Operand::Merge(..) | Operand::Expiry(_) | Operand::Gap => OperandKind::Ordered,
        }
    }

    /// Applies the operand at `stamp` to `value`. A cancelled add adds 0.
    pub fn apply(
        &self,
        slot: Slot,
        value: &mut Option<Value>,
        stamp: StampRef,
        operand: &Operand,
        is_cancelled: bool,
    ) -> Result<Option<Refusal>> {
        Ok(match (operand, slot) {
            (Operand::Add(_), _) if is_cancelled => self.add(value, &Number::ZERO),
            (Operand::Add(addend), _) => self.add(value, &addend.amount),
            (Operand::Max(bound), _) => keep_extreme(value, bound, Ordering::Greater),
            (Operand::Min(bound), _) => keep_extreme(value, bound, Ordering::Less),
            (Operand::Merge(operand, _), Slot::Field(field)) if !is_cancelled => {
                self.call_function(field, value, operand)?
            }
            (Operand::Merge(..) | Operand::Gap, _) => None,
            (Operand::Expiry(expires_at), _) => {
                let state = ExpiryState::decode(value.as_ref())?;
                *value = state.set_expiry(stamp, *expires_at).encode();
                None
            }
        })
    }

    #[inline]
    pub fn add(&self, value: &mut Option<Value>, amount: &Number) -> Option<Refusal> {
        if self.arithmetic == Arithmetic::Format1 {
            let current = value.as_ref().and_then(Value::as_int).unwrap_or(0);
            *value = Some(Value::Int(current.wrapping_add(amount.to_i128().unwrap_or(0) as i64)));
            return None;
        }
        let Some(current) = parse_addable(value.as_ref()) else { return Some(Refusal::NotANumber) };
        *value = Some((&current + amount).into());
        None
    }

    fn call_function(
        &self,
        field: &str,
        value: &mut Option<Value>,
        operand: &Value,
    ) -> Result<Option<Refusal>> {
        // The caller knows the table's name, and adds it.
        let function = self.function.ok_or_else(|| Error::NoMergeFunction("".into()))?;
        let call = function.call.as_ref().ok_or_else(|| function.build_missing_error())?;
        let loaded = value.as_ref().map(&*function.resolve_value).transpose()?.flatten();
        let current = loaded.as_ref().or(value.as_ref());
        let loaded_operand = (function.resolve_value)(operand)?;
        let operand = loaded_operand.as_ref().unwrap_or(operand);
        // A pure function panics on every replica, so a panic is a refusal too.
        let result = panic::catch_unwind(AssertUnwindSafe(|| call(field, current, operand)));
        let result = result.unwrap_or_else(|_| Err("it panicked".into())).and_then(|merged| {
            function.limits.check_value(&merged)?;
            Ok(merged)
        });
        match result {
            Ok(merged) => *value = Some(merged),
            Err(cause) => return Ok(Some(Refusal::MergeFunction(cause.into()))),
        }
        Ok(None)
    }
}

/// Replaces `value` by `bound` if `bound` compares to it as `kept`.
fn keep_extreme(value: &mut Option<Value>, bound: &Value, kept: Ordering) -> Option<Refusal> {
    if let Some(current) = value.as_ref().filter(|current| !current.is_null()) {
        let Some(current) = parse_number(current) else { return Some(Refusal::NotANumber) };
        if Number::from_value(bound).is_none_or(|bound| bound.cmp(&current) != kept) {
            return None;
        }
    }
    *value = Some(bound.clone().into_owned());
    None
}

/// The number in `value`, if it is within the limit on digits.
#[inline]
fn parse_number(value: &Value) -> Option<Number> {
    match value {
        Value::Int(number) => Some(Number::from(*number)),
        _ => {
            Number::from_value(value).filter(|number| number.digit_count() <= Limits::NUMBER_DIGITS)
        }
    }
}

/// The number that an add to `value` starts from, if it has an effect.
#[inline]
pub fn parse_addable(value: Option<&Value>) -> Option<Number> {
    match value {
        Some(value) if !value.is_null() => parse_number(value),
        _ => Some(Number::ZERO),
    }
}

/// Whether adds could take `value` past the limit on digits, so that their order matters.
pub fn is_at_digit_limit(value: Option<&Value>) -> bool {
    matches!(value, Some(Value::Json(_)))
        && parse_addable(value).is_some_and(|number| number.digit_count() == Limits::NUMBER_DIGITS)
}

/// Whether `operand` is a max or min that equals `value` in another spelling. The earlier one wins.
pub fn is_tie(value: Option<&Value>, operand: &Operand) -> bool {
    match (value, operand) {
        (Some(value), Operand::Max(bound) | Operand::Min(bound)) => {
            value != bound && Number::from_value(value) == Number::from_value(bound)
        }
        _ => false,
    }
}
