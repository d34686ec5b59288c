//! Detecting that an install has joined the branches of a forked origin.
//!
//! Transactions with [randomized log keys](crate::model::is_randomized) are accepted only where
//! they overlap no receipt, so two stores that reach equal receipts that way hold the same branch.
//! An install unites the receipts of two stores, which can hide that they are of different
//! branches. It must then add a *fork receipt*: one of a new origin, for which no log has a
//! transaction. Other stores can obtain that only by installing a snapshot of the joined state.
//!
//! A fork receipt too many costs each replica a snapshot; one too few makes them diverge.

use applyonce_audit::{LogKey, StampRef, Version};
use applyonce_engine::{BufferView, Rows};
use foldhash::HashSet;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::Result;
use crate::merge::{Row, Slot, StoredOperand};
use crate::model::{RANDOMIZED_ROOT, is_randomized};
use crate::storage::{
    Keyspace, OperandKey, decode_marker, find_receipt_interval, for_each_row, has_receipts,
    iter_intervals, keys, read_marker, read_row,
};

/// The log key of every fork receipt, which no transaction of a local origin has.
pub const FORK_LOG_KEY: LogKey = RANDOMIZED_ROOT;

/// The hashes of a snapshot's own markers. Its rows also have the markers of the local store.
#[derive(Default)]
pub struct MarkerHashes(HashSet<u64>);

impl MarkerHashes {
    /// Adds the row if it is a marker.
    pub fn add_row(&mut self, key: &[u8], value: &[u8]) -> Result<()> {
        if Keyspace::Markers.contains_key(key) {
            self.0.insert(xxh3_64_with_seed(key, decode_marker(value)?.version.0));
        }
        Ok(())
    }

    fn contains(&self, key: &[u8], version: Version) -> bool {
        self.0.contains(&xxh3_64_with_seed(key, version.0))
    }
}

/// Whether the record `key` of `rows` has `stamp`, other than in an operand row.
pub fn has_row_stamp(rows: &impl Rows, key: &[u8], stamp: StampRef) -> Result<bool> {
    let stored = read_row(rows, key)?;
    Ok(Row::decode(stored.as_deref())?.stamps().any(|held| held == stamp))
}

/// Whether the record `key` of `rows` has the write at `stamp`, in full or as a projection.
fn has_write(rows: &BufferView, key: &[u8], stamp: StampRef) -> Result<bool> {
    let stored = read_row(rows, key)?;
    let row = Row::decode(stored.as_deref())?;
    if row.stamps().any(|held| held == stamp) {
        return Ok(true);
    }
    for (slot, _) in row.folds() {
        if rows.get(&keys::build_slot_key(Keyspace::Operands, key, slot, stamp))?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// The two states of an install in `Merge` mode.
pub struct ForkDetector<'a> {
    pub node: &'a str,
    pub local: &'a BufferView,
    pub local_horizon: Option<Version>,
    pub incoming: &'a BufferView,
    pub incoming_horizon: Option<Version>,
    pub incoming_markers: &'a MarkerHashes,
}

impl ForkDetector<'_> {
    /// Whether `merged` may differ from a store that has the same receipts. `is_logged` looks an
    /// identity up in the local log.
    pub fn may_have_joined_branches(
        &self,
        merged: &BufferView,
        is_logged: impl FnMut(&str, LogKey) -> Result<bool>,
    ) -> Result<bool> {
        if !has_randomized_receipts(self.local)? || !has_randomized_receipts(self.incoming)? {
            return Ok(false);
        }
        // The snapshot's writes between the horizons cannot be distinguished from collected ones.
        if self.local_horizon > self.incoming_horizon {
            return Ok(true);
        }
        Ok(self.has_unverified_boundary(is_logged)?
            || self.has_hidden_write(merged)?
            || self.has_new_fork_receipt()? && self.has_unverified_gap(merged)?)
    }

    fn is_recent(&self, stamp: &StampRef) -> bool {
        is_randomized(stamp.origin, stamp.log_key) && Some(stamp.version) > self.incoming_horizon
    }

    fn has_new_fork_receipt(&self) -> Result<bool> {
        for interval in iter_intervals(self.incoming) {
            let (origin, keys) = interval?;
            if *keys.end() == FORK_LOG_KEY && !has_receipts(self.local, &origin, keys)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether a resident has taken a projected patch as superseded, although it may be of another
    /// branch. A new fork receipt then makes the holder of its body check this node's state.
    fn has_unverified_gap(&self, merged: &BufferView) -> Result<bool> {
        let mut is_found = false;
        for_each_row(self.incoming, Keyspace::Operands.full_range(), |key, _| {
            let operand = OperandKey::parse(key)?;
            let stamp = operand.stamp.as_ref();
            if !is_found && operand.slot() == Slot::Gap && self.is_recent(&stamp) {
                let stored = read_row(merged, operand.record)?;
                let row = Row::decode(stored.as_deref())?.retained();
                is_found = row.residency.includes(self.node)
                    && Some(stamp) > row.base_stamp()
                    && !has_write(merged, operand.record, stamp)?;
            }
            Ok(())
        })?;
        Ok(is_found)
    }

    /// Whether an interval of the snapshot begins or ends inside a local one, at a log key that may
    /// be of another branch, and the stamps cannot show that.
    fn has_unverified_boundary(
        &self,
        mut is_logged: impl FnMut(&str, LogKey) -> Result<bool>,
    ) -> Result<bool> {
        for interval in iter_intervals(self.incoming) {
            let (origin, keys) = interval?;
            if !is_randomized(&origin, *keys.end()) {
                continue;
            }
            // If one interval contains the other, each of its writes has a receipt on both sides.
            if self.local_horizon == self.incoming_horizon
                && has_receipts(self.local, &origin, keys.clone())?
            {
                continue;
            }
            for boundary in [LogKey(keys.start().0 - 1), *keys.end()] {
                if has_receipts(self.local, &origin, boundary..=boundary.next())?
                    && !is_logged(&origin, boundary)?
                {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    /// Whether `merged` has a write that one side lacked in spite of its receipts.
    fn has_hidden_write(&self, merged: &BufferView) -> Result<bool> {
        let mut is_found = false;
        for_each_row(merged, Keyspace::Records.full_range(), |key, row| {
            for stamp in Row::decode(Some(row))?.stamps() {
                if !is_found && !stamp.is_forget && self.is_recent(&stamp) {
                    let is_local = has_write(self.local, key, stamp)?;
                    let is_incoming = has_write(self.incoming, key, stamp)?;
                    is_found = self.is_hidden(stamp, is_local, is_incoming)?;
                }
            }
            Ok(())
        })?;
        for_each_row(merged, Keyspace::Operands.full_range(), |key, row| {
            let operand = OperandKey::parse(key)?;
            if !is_found
                && self.is_recent(&operand.stamp.as_ref())
                && is_counted(merged, &operand, row)?
            {
                let stamp = operand.stamp.as_ref();
                let is_local = has_write(self.local, operand.record, stamp)?;
                // The snapshot has no gap for a patch that its source has superseded.
                let is_incoming =
                    operand.slot() == Slot::Gap || has_write(self.incoming, operand.record, stamp)?;
                is_found = self.is_hidden(stamp, is_local, is_incoming)?;
            }
            Ok(())
        })?;
        for_each_row(merged, Keyspace::Markers.full_range(), |key, row| {
            let marker = decode_marker(row)?;
            if !is_found && is_randomized(&marker.origin, marker.log_key) {
                let local_version = read_marker(self.local, key)?.map(|local| local.version);
                let is_local = local_version == Some(marker.version);
                let is_incoming = self.incoming_markers.contains(key, marker.version);
                is_found = self.is_hidden(marker.as_ref(), is_local, is_incoming)?;
            }
            Ok(())
        })?;
        Ok(is_found)
    }

    /// `is_local` and `is_incoming` are whether each side holds the write at `stamp`.
    fn is_hidden(&self, stamp: StampRef, is_local: bool, is_incoming: bool) -> Result<bool> {
        let StampRef { origin, log_key, .. } = stamp;
        if !is_incoming {
            return has_receipts(self.incoming, origin, log_key..=log_key);
        }
        if is_local {
            return Ok(false);
        }
        // If the snapshot's interval contains the local one, the result equals the snapshot there.
        match find_receipt_interval(self.local, origin, log_key)? {
            Some(local_keys) => Ok(!has_receipts(self.incoming, origin, local_keys)?),
            None => Ok(false),
        }
    }
}

fn has_randomized_receipts(rows: &BufferView) -> Result<bool> {
    for interval in iter_intervals(rows) {
        let (origin, keys) = interval?;
        if is_randomized(&origin, *keys.end()) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether the operand is part of its field's value in `rows`.
fn is_counted(rows: &BufferView, operand: &OperandKey, stored_operand: &[u8]) -> Result<bool> {
    let stored = rows.get(operand.record)?;
    let row = Row::decode(stored.as_deref())?;
    let is_above_base = row.counts_operand(operand.slot(), operand.stamp.as_ref());
    Ok(is_above_base && !StoredOperand::decode(stored_operand)?.is_cancelled)
}
