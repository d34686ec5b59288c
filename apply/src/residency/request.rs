//! Asking another node about a record's body.

use std::collections::BTreeSet;
use std::fmt;

use applyonce_audit::{Stamp, Version, codec};
use applyonce_engine::Rows;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::error::Result;
use crate::merge::{Row, Rules, Slot};
use crate::read::View;
use crate::storage::{Horizon, Key, Meta, RecordCopy, keys};

/// Names a record, and the writes to it that this node holds or lacks. It has no payload.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BodyRequest {
    /// The record's table.
    pub table: String,
    /// The record's key.
    #[serde(with = "serde_bytes")]
    pub key: Vec<u8>,
    /// The nodes of its residency; empty for all.
    pub residents: Vec<String>,
    /// The write that set the residency.
    pub(super) placed_by: Option<Stamp>,
    /// The uncollected writes whose body the sender holds.
    pub(super) held: BTreeSet<Stamp>,
    /// The patches whose body it lacks.
    pub(super) gaps: BTreeSet<Stamp>,
    /// The sender may also hold collected writes up to this version.
    pub(super) exact_above: Option<Version>,
    /// A hash of the sender's fields. It depends on the payload, so it is not sent.
    #[serde(skip)]
    pub(super) fields_hash: Option<u128>,
}

impl fmt::Debug for BodyRequest {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("BodyRequest")
            .field("table", &self.table)
            .field("residents", &self.residents)
            .field("placed_by", &self.placed_by)
            .field("held", &self.held)
            .field("gaps", &self.gaps)
            .field("exact_above", &self.exact_above)
            .finish_non_exhaustive()
    }
}

impl BodyRequest {
    pub(super) fn new(
        rows: &impl Rows,
        (table, key): (&str, &[u8]),
        rules: &Rules,
    ) -> Result<Self> {
        let record = keys::build_record_key(table, key)?;
        let stored = rows.get(&record)?;
        let row = Row::decode(stored.as_deref())?;
        let copy = RecordCopy::read(rows, &record, row, Horizon::load(rows)?.effective)?;
        let exact_above = copy.get_exact_above()?;

        let mut held = copy.list_operand_stamps(|slot| rules.is_body_slot(slot))?;
        let edited = row.histories().filter(|(name, _)| !rules.is_stub_field(name));
        held.extend(edited.filter_map(|(_, history)| history.replaced).map(Stamp::from));
        held.extend(row.base_stamp().filter(|_| !row.gaps().lacks_base).map(Stamp::from));
        held.retain(|stamp| Some(stamp.version) > exact_above);
        Ok(Self {
            table: table.into(),
            key: key.into(),
            residents: row.retained().residency.iter().map(String::from).collect(),
            placed_by: row.base_stamp().max(row.relocated).map(Stamp::from),
            held,
            gaps: copy.list_operand_stamps(|slot| slot == Slot::Gap)?,
            exact_above,
            fields_hash: Some(xxh3_128(&codec::encode(&row.retained().fields))),
        })
    }

    pub(super) fn build_record_key(&self) -> Result<Key> {
        keys::build_record_key(&self.table, &self.key)
    }
}

impl View {
    /// A request for the body of one record, to [export](Self::export_body) on a node that holds it.
    ///
    /// # Errors
    ///
    /// As [`get`](Self::get).
    pub fn request_body(&self, table: &str, key: impl AsRef<[u8]>) -> Result<BodyRequest> {
        let record = keys::build_record_key(table, key.as_ref())?;
        BodyRequest::new(
            &self.rows,
            (table, key.as_ref()),
            &self.load_tables()?.get(&record).rules(),
        )
    }
}
