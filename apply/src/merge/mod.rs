//! The merge rule: a record equals the result of applying its writes in stamp order, regardless of
//! their arrival order. This module does no I/O.

mod body;
mod collect;
mod decompose;
mod edit;
mod expiry;
mod expiry_state;
mod fields;
mod fold;
mod history;
mod image;
mod operand;
mod record;
mod row;
mod rules;
mod values;

pub use collect::{Collected, collect_garbage};
pub use decompose::{StampedWrite, WriteSink, build_stamped_write, decompose};
pub use expiry_state::ExpiryState;
pub use fields::FieldTable;
pub use fold::{Field, Fold, FoldContext, apply_range, decode_partial_result, has_partial_result};
pub use operand::{
    Deduplication, Operand, OperandPage, OperandReader, OperandWriter, Slot, StampRange,
    StoredOperand,
};
pub use record::Merge;
pub use row::{BaseKind, Row};
pub use rules::{
    Arithmetic, MergeFn, OperandKind, Refusal, ResolvedFunction, Rules, ValueResolver,
};
pub use values::{ReplaceValue, replace_field_values};
