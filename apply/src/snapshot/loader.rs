//! Loading the replicated rows of a stream into a staging store. A payload that a known marker
//! covers is dropped, so that it never reaches the disk.

use std::sync::Arc;

use applyonce_audit::{Limits, Stamp, codec};

use super::large_values::ValueReceiver;
use super::staging_store::StagingStore;
use crate::error::{Error, Result};
use crate::merge::{Merge, Row, StoredOperand};
use crate::storage::{
    Keyspace, OperandKey, OperandRows, StoredTables, ValueFiles, check_record_key, check_row,
    check_stamp, decode_marker, decode_receipt,
};

pub struct Loader {
    pub values: ValueReceiver,
    /// How many of the stream's markers were for keys that had none in the staging store.
    pub new_markers: u64,
    /// How many were at least as high as the staging store's marker for their key.
    pub matched_markers: u64,
}

impl Loader {
    pub fn new(values: &Arc<ValueFiles>) -> Self {
        Self { values: ValueReceiver::new(values), new_markers: 0, matched_markers: 0 }
    }

    /// Loads one row, unless its keyspace is node-local. Returns whether it did.
    pub fn load(&mut self, staging: &mut StagingStore, key: &[u8], value: &[u8]) -> Result<bool> {
        let is_too_long = key.len() > applyonce_engine::MAX_KEY_BYTES;
        let loaded = match Keyspace::from_key(key) {
            _ if is_too_long => Err(Error::DamagedRow("key")),
            None => Err(Error::DamagedRow("key")),
            Some(Keyspace::Markers) => self.load_marker(staging, key, value),
            Some(Keyspace::Receipts) => load_receipt(staging, key, value),
            Some(Keyspace::Metadata) => staging.set(key, value),
            Some(Keyspace::Operands) => self.load_with_values(staging, key, value, load_operand),
            Some(Keyspace::Records) => self.load_with_values(staging, key, value, load_record),
            Some(keyspace) if Keyspace::VALUE_FILES.contains(&keyspace) => {
                Err(Error::DamagedRow("key"))
            }
            Some(keyspace) if Keyspace::DERIVED.contains(&keyspace) => {
                Err(Error::DamagedRow("key"))
            }
            Some(_) => return Ok(false),
        };
        match loaded {
            Ok(()) => Ok(true),
            Err(Error::DamagedRow(_) | Error::DamagedRecord { .. } | Error::Invalid(_)) => {
                Err(Error::BadStream("a row is malformed"))
            }
            Err(error) => Err(error),
        }
    }

    fn load_with_values(
        &mut self,
        staging: &mut StagingStore,
        key: &[u8],
        row: &[u8],
        load_row: fn(&mut StagingStore, &[u8], &[u8]) -> Result<()>,
    ) -> Result<()> {
        let renamed = self.values.assign_ids(key, row)?;
        load_row(staging, key, renamed.as_deref().unwrap_or(row))?;
        self.values.stage_owners(&mut staging.journal, key)
    }

    fn load_marker(&mut self, staging: &mut StagingStore, key: &[u8], value: &[u8]) -> Result<()> {
        let marker = Stamp { is_forget: true, ..decode_marker(value)? };
        check_record_key(key)?;
        check_stamp(&mut staging.highest_version, marker.as_ref())?;
        match staging.marker(key)? {
            None => self.new_markers += 1,
            Some(known) => self.matched_markers += u64::from(known.version <= marker.version),
        }
        staging.raise_marker(key, &marker)
    }
}

fn load_operand(staging: &mut StagingStore, key: &[u8], value: &[u8]) -> Result<()> {
    let key = OperandKey::parse(key)?;
    let stored = StoredOperand::decode(value)?;
    stored.validate(key.slot())?;
    check_record_key(key.record)?;
    check_stamp(&mut staging.highest_version, key.stamp.as_ref())?;
    if staging.marker(key.record)?.is_some_and(|marker| marker > key.stamp) {
        return Ok(());
    }
    staging.load_operand(&key, &stored)
}

fn load_record(staging: &mut StagingStore, key: &[u8], value: &[u8]) -> Result<()> {
    let row = Row::decode(Some(value))?;
    check_row(&mut staging.highest_version, key, &row)?;
    let is_newer = |marker: &Stamp| {
        row.base_stamp().is_none_or(|base| (base.version, base.is_forget) < (marker.version, true))
    };
    let Some(marker) = staging.marker(key)?.filter(is_newer) else {
        return staging.set(key, value);
    };
    let mut merge = Merge::new(row, staging.tables.get(key).rules());
    merge.forget(marker.as_ref(), &mut OperandRows::new(&mut staging.journal.buffer, key))?;
    staging.set(key, &merge.into_row()?)
}

fn load_receipt(staging: &mut StagingStore, key: &[u8], value: &[u8]) -> Result<()> {
    let (origin, keys) = decode_receipt(key, value)?;
    Limits::check_name("origin", &origin)?;
    if keys.is_empty() || keys.start().0 == 0 || keys.end().0 > Limits::HIGHEST_NUMBER {
        return Err(Error::DamagedRow("receipt"));
    }
    staging.add_receipt(key, value)
}

pub fn decode_tables(row: &[u8]) -> Result<StoredTables> {
    codec::decode(row).ok_or(Error::BadStream("its table options are malformed"))
}
