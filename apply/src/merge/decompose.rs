//! Decomposing a row into the writes that still affect it, so that they can be merged into another
//! store's row of the same record.

use applyonce_audit::{Edit, Fields, Op, Patch, Stamp, StampRef, Version, Write, codec};

use super::expiry_state::ExpiryState;
use super::fields::FieldTable;
use super::fold::for_each_operand;
use super::operand::{Operand, OperandReader, Slot, StampRange};
use super::row::{BaseKind, Row};
use crate::error::Result;

const MAX_BATCH_BYTES: usize = 1 << 20;

/// A write, or one edit of a patch, with its stamp. Its table and key are empty.
pub type StampedWrite<'a> = (StampRef<'a>, Write<'a>);

pub fn build_stamped_write<'a>(stamp: StampRef<'a>, op: Op<'a>) -> StampedWrite<'a> {
    (stamp, Write::new("", &[], op))
}

/// The receiver of a row's writes.
pub trait WriteSink {
    /// Whether the write at `stamp` is needed. `slot` is set if an operand row holds it.
    fn is_needed(&mut self, stamp: StampRef, slot: Option<Slot>) -> Result<bool>;

    fn merge(&mut self, writes: &[StampedWrite]) -> Result<()>;
}

/// Passes the base write, the field edits, the relocate and the operands of `row` to `sink`.
pub fn decompose(
    row: Row,
    operands: &mut impl OperandReader,
    sink: &mut impl WriteSink,
) -> Result<()> {
    let row = row.retained();
    let mut fields = FieldTable::from_row(&row);
    let fields = &*fields.as_sorted_mut();

    if let Some(base) = row.base
        && sink.is_needed(base.stamp, None)?
    {
        let from_base = fields.iter().filter(|(_, field)| field.replaced.is_none());
        let values: Fields = from_base
            .filter_map(|(name, field)| Some((name, field.base_value()?.clone())))
            .collect();
        let (fields, residency) = (values.as_ref(), row.residency);
        let op = match base.kind {
            BaseKind::Put => Op::Put { fields, residency },
            BaseKind::Invalidate => Op::Invalidate { fields, residency },
            BaseKind::Forget => Op::Erased { forgotten_at: base.stamp.version },
            BaseKind::Delete => Op::Delete,
        };
        let expiry = row.decode_extension().into_expiry();
        let (stamp, mut write) = build_stamped_write(base.stamp, op);
        write.expires_at = ExpiryState::decode(expiry.base_value())?.pending.map(|(at, _)| at);
        write.is_projected = row.gaps().lacks_base;
        sink.merge(&[(stamp, write)])?;
    }

    let mut patches = Vec::new();
    for (name, field) in fields {
        if let Some(stamp) = field.replaced
            && sink.is_needed(stamp, None)?
        {
            let edit = field.base_value().cloned().map_or(Edit::Unset, Edit::Set);
            patches.push((stamp, Patch::from_iter([(name, edit)])));
        }
    }
    // The latest patch makes the record live even if none of its edits is left.
    if let Some(stamp) = row.patched
        && sink.is_needed(stamp, None)?
    {
        patches.push((stamp, Patch::new()));
    }
    let patches = patches.iter();
    let mut writes: Vec<_> = patches
        .map(|(stamp, patch)| build_stamped_write(*stamp, Op::Patch(patch.as_ref())))
        .collect();
    if let Some(stamp) = row.relocated
        && sink.is_needed(stamp, None)?
    {
        writes.push(build_stamped_write(stamp, Op::Relocate(row.residency)));
    }
    if !writes.is_empty() {
        sink.merge(&writes)?;
    }

    let mut batch = OperandBatch::default();
    for (slot, counted_above) in row.folds() {
        for_each_operand(operands, slot, StampRange::above(counted_above), |_, stamp, stored| {
            if sink.is_needed(stamp, Some(slot))? {
                batch.push(slot, stamp, stored.operand);
            }
            if batch.bytes >= MAX_BATCH_BYTES {
                batch.flush(sink)?;
            }
            Ok(true)
        })?;
    }
    batch.flush(sink)
}

/// Operands that are merged together, since each merge encodes the whole row.
#[derive(Default)]
struct OperandBatch {
    patches: Vec<OperandPatch>,
    bytes: usize,
}

struct OperandPatch {
    stamp: Stamp,
    patch: Patch,
    expires_at: Option<Version>,
    is_projected: bool,
}

impl OperandBatch {
    fn push(&mut self, slot: Slot, stamp: StampRef, operand: Operand) {
        let expires_at = if let Operand::Expiry(version) = operand { Some(version) } else { None };
        let patch = match (slot, operand.into_edit()) {
            (Slot::Field(name), Some(edit)) => Patch::from_iter([(name, edit)]),
            _ => Patch::new(),
        };
        self.bytes += size_of::<OperandPatch>() + codec::encode(&patch.as_ref()).len();
        let is_projected = slot == Slot::Gap;
        self.patches.push(OperandPatch { stamp: stamp.into(), patch, expires_at, is_projected });
    }

    fn flush(&mut self, sink: &mut impl WriteSink) -> Result<()> {
        let mut writes = Vec::new();
        for &OperandPatch { ref stamp, ref patch, expires_at, is_projected } in &self.patches {
            let (stamp, write) = build_stamped_write(stamp.as_ref(), Op::Patch(patch.as_ref()));
            writes.push((stamp, Write { expires_at, is_projected, ..write }));
        }
        if !writes.is_empty() {
            sink.merge(&writes)?;
        }
        *self = Self::default();
        Ok(())
    }
}
