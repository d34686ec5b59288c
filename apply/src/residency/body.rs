//! Sending a record's body to a node that lacks it.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use applyonce_audit::{Stamp, Version};
use applyonce_engine::Rows;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::request::BodyRequest;
use crate::commit::Committer;
use crate::error::{Error, Result};
use crate::merge::{Row, Slot, StoredOperand};
use crate::read::View;
use crate::record::{LocalNode, Record};
use crate::storage::{
    Horizon, Keyspace, Meta, OperandKey, OperandMap, RecordCopy, check_row, check_stamp,
    has_received, join_copies, keys, read_marker,
};

/// One node's copy of a record, with what another needs to merge it into its own. It contains the
/// payload. Send it with any serde format.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Body {
    table: String,
    #[serde(with = "serde_bytes")]
    key: Vec<u8>,
    #[serde(with = "serde_bytes")]
    row: Vec<u8>,
    operands: Vec<(ByteBuf, ByteBuf)>,
    horizon: Option<Version>,
    /// The gaps of the request that the sender has received.
    received: BTreeSet<Stamp>,
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Body").field("table", &self.table).finish_non_exhaustive()
    }
}

impl Body {
    /// Checks and decodes the rows, which come from another node.
    fn to_copy(&self, record: &[u8]) -> Result<RecordCopy> {
        let decode = || {
            let highest = &mut Version(0);
            let row = Row::decode(Some(&self.row))?;
            check_row(highest, record, &row)?;
            // A body has its large values inline. A reference would name a file of this store.
            if !row.list_references().is_empty() {
                return Err(Error::DamagedRow("record"));
            }
            let mut operands = OperandMap::default();
            for (key, value) in &self.operands {
                let operand = OperandKey::parse(key)?;
                let stored = StoredOperand::decode(value)?;
                stored.validate(operand.slot())?;
                check_stamp(highest, operand.stamp.as_ref())?;
                if operand.record != record
                    || !Keyspace::Operands.contains_key(key)
                    || stored.get_reference().is_some()
                {
                    return Err(Error::DamagedRow("operand key"));
                }
                operands.0.insert(key.to_vec(), value.to_vec());
            }
            let horizon = self.horizon;
            Ok(RecordCopy { row: self.row.clone(), operands, horizon, complete_through: horizon })
        };
        decode().map_err(|_| Error::BadBody)
    }
}

impl View {
    /// What this node holds of the body that `request` asks for; `None` if nothing. It does not
    /// check who asks.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get).
    pub fn export_body(&self, request: &BodyRequest) -> Result<Option<Body>> {
        let record = request.build_record_key()?;
        let Some(stored) = self.rows.get(&record)? else { return Ok(None) };
        let row = Row::decode(Some(&stored))?;
        if !row.gaps().is_empty() && !row.holds_body(&self.load_tables()?.get(&record).rules()) {
            return Ok(None);
        }
        let mut received = BTreeSet::new();
        for stamp in &request.gaps {
            if has_received(&self.rows, stamp.as_ref())? {
                received.insert(stamp.clone());
            }
        }
        let RecordCopy { row, operands, horizon, .. } =
            RecordCopy::read(&self.rows, &record, row, Horizon::load(&self.rows)?.effective)?;
        let values = &self.node.values;
        let row = values.resolve_row(&row)?.unwrap_or(row);
        let resolve_operand = |(key, row): (Vec<u8>, Vec<u8>)| {
            Ok((key.into(), values.resolve_operand(&row)?.unwrap_or(row).into()))
        };
        let operands = operands.0.into_iter().map(resolve_operand).collect::<Result<_>>()?;
        let (table, key) = (request.table.clone(), request.key.clone());
        Ok(Some(Body { table, key, row, operands, horizon, received }))
    }

    /// Whether this node has received the transaction of every write in `body`. If not, installing
    /// it gives the record a write that the other replicas lack for good if its origin is lost.
    ///
    /// # Errors
    ///
    /// [`Error::BadBody`], or as [`get`](Self::get).
    pub fn has_received_all(&self, body: &Body) -> Result<bool> {
        let record = keys::build_record_key(&body.table, &body.key)?;
        let copy = body.to_copy(&record)?;
        let mut stamps = copy.list_operand_stamps(|_| true)?;
        stamps.extend(copy.decode_row()?.stamps().map(Stamp::from));
        let own_stored = crate::storage::read_row(&self.rows, &record)?;
        let own_row = Row::decode(own_stored.as_deref())?;
        let horizon = Horizon::load(&self.rows)?.effective;
        let marker = read_marker(&self.rows, &record)?.map(|marker| marker.version);
        for stamp in stamps.iter().map(Stamp::as_ref) {
            // An imported write has no receipt, and a collected stamp has no origin.
            let is_received = Some(stamp.version) <= horizon.max(marker)
                || stamp.origin.is_empty()
                || own_row.stamps().any(|own| own == stamp)
                || has_received(&self.rows, stamp)?;
            if !is_received {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The record in `body` as its residents read it, without storing it. Returns `None` if the
    /// body has gaps, or lacks a write or a forget that this view has.
    ///
    /// # Errors
    ///
    /// [`Error::BadBody`], or as [`get`](Self::get).
    pub fn read_body(&self, body: &Body) -> Result<Option<Record>> {
        let record = keys::build_record_key(&body.table, &body.key)?;
        let copy = body.to_copy(&record)?;
        let row = copy.decode_row()?;
        let own_stored = crate::storage::read_row(&self.rows, &record)?;
        let own_row = Row::decode(own_stored.as_deref())?;
        let order = |stamp: Option<applyonce_audit::StampRef>| {
            stamp.map(|stamp| (stamp.version, stamp.is_forget))
        };
        let marker = read_marker(&self.rows, &record)?;
        let is_outdated = order(row.stamp()) < order(own_row.stamp())
            || order(row.base_stamp()) < order(marker.as_ref().map(Stamp::as_ref));
        if is_outdated || !row.gaps().is_empty() {
            return Ok(None);
        }
        // A patch below the body's latest write can be missing from it too.
        let own_copy = RecordCopy::read(&self.rows, &record, own_row, None)?;
        let held = copy.list_operand_stamps(|_| true)?;
        for gap in own_copy.list_operand_stamps(|slot| slot == Slot::Gap)? {
            let is_reflected = Some(gap.version) <= body.horizon
                || Some(gap.as_ref()) < row.base_stamp()
                || body.received.contains(&gap)
                || held.contains(&gap)
                || row.stamps().any(|stamp| stamp == gap.as_ref());
            if !is_reflected {
                return Ok(None);
            }
        }
        let name = row.residency.iter().next().unwrap_or_default().into();
        let resident = LocalNode { name, values: Arc::clone(&self.node.values) };
        Record::new(&resident, &record, Some(body.row.clone()), &self.now).map(Some)
    }
}

/// Fills the gaps of a record from `body`. Returns whether none is left.
pub fn install_body(committer: &mut Committer, body: &Body) -> Result<bool> {
    let record = &keys::build_record_key(&body.table, &body.key)?;
    let remote = body.to_copy(record)?;
    let horizon = committer.horizon().effective;
    // The join reads the receipts from the rows.
    committer.end_frame()?;
    let node = committer.settings().node.clone();
    let mut is_complete = true;
    committer.change_body(record, |journal, row, rules| {
        if row.gaps().is_empty() {
            return Ok(None);
        }
        // The record may have moved on since the request, here or on the sender.
        let is_resident = |row: Row| row.retained().residency.includes(&node);
        let remote_row = remote.decode_row()?;
        let is_remote_older =
            remote_row.base_stamp().max(remote_row.relocated) < row.base_stamp().max(row.relocated);
        if !is_resident(row) || !(is_remote_older || is_resident(remote_row)) {
            is_complete = false;
            return Ok(None);
        }
        let local = RecordCopy::read(&journal.buffer, record, row, horizon)?;
        let is_received =
            |stamp: applyonce_audit::StampRef| Ok(body.received.contains(&stamp.into()));
        let joined = join_copies(journal, (record, rules), &local, &remote, is_received)?;
        is_complete = Row::decode(Some(&joined))?.gaps().is_empty();
        Ok(Some(joined))
    })?;
    Ok(is_complete)
}
