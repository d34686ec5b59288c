//! One record's rows in memory, and joining two nodes' copies to fill the gaps in a body.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, ControlFlow};

use applyonce_audit::{Stamp, StampRef, Version};
use applyonce_engine::{Direction, KeyRange, Rows, VisitRow};

use super::iteration::for_each_row;
use super::journal::Journal;
use super::keys::{self, Keyspace, OperandKey};
use super::markers::read_marker;
use super::operands::{OperandRows, ReadOnlyOperands};
use super::receipts::has_receipts;
use crate::error::Result;
use crate::merge::{
    Merge, Row, Rules, Slot, StampRange, StampedWrite, StoredOperand, WriteSink, decompose,
};
use crate::model::is_randomized;

/// A record's row and the operand rows that count.
pub struct RecordCopy {
    pub row: Vec<u8>,
    pub operands: OperandMap,
    /// The effective horizon of its store.
    pub horizon: Option<Version>,
    /// The version up to which its store has received every write.
    pub complete_through: Option<Version>,
}

#[derive(Default)]
pub struct OperandMap(pub BTreeMap<Vec<u8>, Vec<u8>>);

impl Rows for OperandMap {
    fn get(&self, key: &[u8]) -> applyonce_engine::Result<Option<Vec<u8>>> {
        Ok(self.0.get(key).cloned())
    }

    fn scan(
        &self,
        range: &KeyRange,
        direction: Direction,
        visit: &mut VisitRow,
    ) -> applyonce_engine::Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        let end = range.end.as_deref().map_or(Bound::Unbounded, Bound::Excluded);
        let mut rows = self.0.range::<[u8], _>((Bound::Included(&*range.start), end));
        let _: ControlFlow<()> = match direction {
            Direction::Forward => rows.try_for_each(|(key, row)| visit(key, row)),
            Direction::Reverse => rows.rev().try_for_each(|(key, row)| visit(key, row)),
        };
        Ok(())
    }
}

/// Whether `rows` have the receipt of the write at `stamp`.
pub fn has_received(rows: &impl Rows, stamp: StampRef) -> Result<bool> {
    has_receipts(rows, stamp.origin, stamp.log_key..=stamp.log_key)
}

impl RecordCopy {
    /// Copies `row`, the row of `record`, with its operands.
    pub fn read(
        rows: &impl Rows,
        record: &[u8],
        row: Row,
        horizon: Option<Version>,
    ) -> Result<Self> {
        let mut operands = OperandMap::default();
        for (slot, counted_above) in row.folds() {
            let stamps = StampRange::above(counted_above);
            let range = keys::build_slot_range(Keyspace::Operands, record, slot, stamps);
            for_each_row(rows, range, |key, value| {
                operands.0.insert(key.to_vec(), value.to_vec());
                Ok(())
            })?;
        }
        let row = Row { fill: None, ..row }.encode();
        Ok(Self { row, operands, horizon, complete_through: horizon })
    }

    pub fn decode_row(&self) -> Result<Row<'_>> {
        Row::decode(Some(&self.row))
    }

    /// The version above which none of its writes has been collected.
    pub fn get_exact_above(&self) -> Result<Option<Version>> {
        let gaps = self.decode_row()?.gaps();
        Ok(if gaps.is_empty() { self.horizon } else { gaps.exact_above })
    }

    /// Whether it has a gap that no single write can fill.
    fn lacks_old_writes(&self) -> Result<bool> {
        let row = self.decode_row()?;
        let gaps = row.gaps();
        let is_base_old = row.base_stamp().map(|stamp| stamp.version) <= gaps.exact_above;
        Ok(gaps.lacks_collected || (gaps.lacks_base && is_base_old))
    }

    /// The stamps of the operands for whose slot `is_selected` is true.
    pub fn list_operand_stamps(
        &self,
        is_selected: impl Fn(Slot) -> bool,
    ) -> Result<BTreeSet<Stamp>> {
        let mut stamps = BTreeSet::new();
        for key in self.operands.0.keys() {
            let key = OperandKey::parse(key)?;
            if is_selected(key.slot()) {
                stamps.insert(key.stamp);
            }
        }
        Ok(stamps)
    }

    /// The projected patches of `other` that this copy holds in full.
    fn find_filled_gaps(
        &self,
        other: &Self,
        rules: &Rules,
        mut has_received: impl FnMut(StampRef) -> Result<bool>,
    ) -> Result<Vec<Stamp>> {
        let exact_above = self.get_exact_above()?;
        let own_gaps = self.list_operand_stamps(|slot| slot == Slot::Gap)?;
        let row = self.decode_row()?;
        let mut held = self.list_operand_stamps(|_| true)?;
        held.extend(row.stamps().map(Stamp::from));
        let body_histories = row.histories().filter(|(name, _)| !rules.is_stub_field(name));
        let last_replaced = body_histories.filter_map(|(_, history)| history.replaced).max();
        // A receipt may be for another branch. A patch leaves its stamp, unless it is superseded.
        let may_have_merged = |stamp: &Stamp| {
            !is_randomized(&stamp.origin, stamp.log_key)
                || held.contains(stamp)
                || Some(stamp.as_ref()) < last_replaced.max(row.base_stamp())
        };
        let mut filled = Vec::new();
        for stamp in other.list_operand_stamps(|slot| slot == Slot::Gap)? {
            if Some(stamp.version) > exact_above
                && !own_gaps.contains(&stamp)
                && may_have_merged(&stamp)
                && has_received(stamp.as_ref())?
            {
                filled.push(stamp);
            }
        }
        Ok(filled)
    }

    /// Whether a join starts from this copy, and merges the uncollected writes of `other` into it.
    fn is_better_start(&self, other: &Self) -> Result<bool> {
        let (own_bound, other_bound) = (self.get_exact_above()?, other.get_exact_above()?);
        // The start must reflect every write that the other copy has collected.
        if self.complete_through < other_bound {
            return Ok(false);
        }
        Ok(match (self.lacks_old_writes()?, other.lacks_old_writes()?) {
            _ if other.complete_through < own_bound => true,
            (false, false) => own_bound >= other_bound,
            (true, true) => own_bound < other_bound,
            (lacks_old_writes, _) => !lacks_old_writes,
        })
    }
}

/// Joins `remote` into `local`, which is the record as `journal` has it. It stages the operand rows,
/// and returns the new row.
///
/// The row can then hold writes for which the store has no receipt yet. Merging those again has no
/// effect.
pub fn join_copies(
    journal: &mut Journal,
    (record, rules): (&[u8], Rules),
    local: &RecordCopy,
    remote: &RecordCopy,
    remote_has_received: impl FnMut(StampRef) -> Result<bool>,
) -> Result<Vec<u8>> {
    let mut filled = remote.find_filled_gaps(local, &rules, remote_has_received)?;
    filled.extend(
        local.find_filled_gaps(remote, &rules, |stamp| has_received(&journal.buffer, stamp))?,
    );
    let marker = read_marker(&journal.buffer, record)?;
    let starts_from_remote = remote.is_better_start(local)?;
    let (start, other) = if starts_from_remote { (remote, local) } else { (local, remote) };
    if starts_from_remote {
        delete_operands(journal, record, |_| false)?;
    }

    let mut operands = OperandRows::logged(journal, record);
    let mut merge = Merge::new(start.decode_row()?, rules);
    merge.allow_repeats();
    if starts_from_remote {
        for (key, row) in &remote.operands.0 {
            let key = OperandKey::parse(key)?;
            if marker.as_ref().is_none_or(|marker| *marker < key.stamp) {
                operands.load(key.slot(), key.stamp.as_ref(), &StoredOperand::decode(row)?)?;
            }
        }
        if let Some(marker) = &marker {
            merge.forget(marker.as_ref(), &mut operands)?;
        }
    }
    let needed_above = local.get_exact_above()?.max(remote.get_exact_above()?);
    let mut joiner = Joiner { row: merge.into_row()?, rules, operands, needed_above };
    let other_operands = &mut ReadOnlyOperands { rows: &other.operands, record };
    decompose(other.decode_row()?, other_operands, &mut joiner)?;

    let Joiner { row, mut operands, .. } = joiner;
    let mut merge = Merge::new(Row::decode(Some(&row))?, rules);
    merge.allow_repeats();
    for stamp in &filled {
        merge.close_gap(stamp.as_ref(), &mut operands)?;
    }
    merge.into_row()
}

struct Joiner<'a> {
    row: Vec<u8>,
    rules: Rules<'a>,
    operands: OperandRows<'a>,
    needed_above: Option<Version>,
}

impl WriteSink for Joiner<'_> {
    fn is_needed(&mut self, stamp: StampRef, _: Option<Slot>) -> Result<bool> {
        Ok(Some(stamp.version) > self.needed_above)
    }

    fn merge(&mut self, writes: &[StampedWrite]) -> Result<()> {
        let mut merge = Merge::new(Row::decode(Some(&self.row))?, self.rules);
        merge.allow_repeats();
        for (stamp, write) in writes {
            merge.write(*stamp, write, &mut self.operands)?;
        }
        self.row = merge.into_row()?;
        Ok(())
    }
}

/// Deletes the operands and partial results of `record`, except those that `is_kept` selects.
pub fn delete_operands(
    journal: &mut Journal,
    record: &[u8],
    is_kept: impl Fn(&OperandKey) -> bool,
) -> Result<()> {
    for keyspace in [Keyspace::Operands, Keyspace::PartialResults] {
        let prefix = keys::build_record_prefix(keyspace, record);
        let mut cursor = applyonce_engine::Cursor::forward(KeyRange::prefix(&prefix));
        while let Some((key, _)) = cursor.next(&journal.buffer)? {
            if !is_kept(&OperandKey::parse(key)?) {
                journal.set(key, None)?;
            }
        }
    }
    Ok(())
}
