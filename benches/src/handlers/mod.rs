//! The commit handlers under comparison.

mod baseline;
mod lmdb;
#[cfg(feature = "rocksdb")]
mod rocks;
mod sqlite;
mod store;

use std::path::Path;

use applyonce::{Edit, Fields, FieldsRef, PatchRef, Value, Version};

use crate::workload::{FIELDS, Key, Shape};
use crate::{Engine, Result};

/// The block cache of every contender on RocksDB, and SQLite's page cache.
const CACHE_BYTES: usize = 512 << 20;
const UNSUPPORTED: &str = "this handler does not support the operation";

/// A record that exists.
pub struct StoredRecord {
    pub version: Version,
    pub fields: Fields,
}

/// Applies transactions to its own store. The methods after `warm_up` are optional.
pub trait Handler: Sync {
    /// Commits `transactions` with a sync, and returns how many of them were new.
    fn commit(&self, transactions: &[&[u8]]) -> Result<usize>;

    /// Reads a record to compare it with the model. This is not timed.
    fn get_record(&self, key: &[u8]) -> Result<Option<StoredRecord>>;

    /// Writes every buffered commit to the engine. This is timed.
    fn checkpoint(&self) -> Result<()> {
        Ok(())
    }

    /// Checkpoints or compacts the store, and scans it to warm its cache. Returns the record count.
    fn warm_up(&self) -> Result<usize>;

    /// As `commit`, but writes only the records, without reading them.
    fn commit_blindly(&self, _transactions: &[&[u8]]) -> Result<usize> {
        Err(UNSUPPORTED.into())
    }

    /// As `commit`, but executes each patch as a local transaction that reads and then puts.
    fn commit_locally(&self, _transactions: &[&[u8]]) -> Result<usize> {
        Err(UNSUPPORTED.into())
    }

    /// Reads a record's latest value, and returns its size in bytes.
    fn read(&self, _key: &Key) -> Result<usize> {
        Err(UNSUPPORTED.into())
    }

    /// Visits the keys and value sizes of up to `limit` records, in order.
    fn scan(&self, _from: &Key, _limit: usize, _visit: Visit) -> Result<()> {
        Err(UNSUPPORTED.into())
    }

    /// Whether the secondary index contains `entry`.
    fn is_in_index(&self, _entry: &[u8]) -> Result<bool> {
        Err(UNSUPPORTED.into())
    }
}

type Visit<'a> = &'a mut dyn FnMut(&[u8], usize);

/// A handler's implementation and engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum HandlerKind {
    Applyonce(Engine),
    Baseline(Engine),
    /// Takes JSON lines instead of the wire encoding.
    Sqlite,
}

impl HandlerKind {
    pub fn open(self, directory: &Path, shape: Shape) -> Result<Box<dyn Handler>> {
        let has_index = shape == Shape::Indexed;
        Ok(match self {
            Self::Applyonce(engine) => Box::new(store::open(engine, directory, has_index)?),
            Self::Baseline(Engine::Lmdb) => Box::new(baseline::BaselineHandler::new(
                lmdb::LmdbTables::open(directory)?,
                has_index,
            )),
            #[cfg(feature = "rocksdb")]
            Self::Baseline(Engine::RocksDb) => Box::new(baseline::BaselineHandler::new(
                rocks::RocksTables::open(directory)?,
                has_index,
            )),
            Self::Sqlite => Box::new(sqlite::Sqlite::open(directory)?),
        })
    }
}

/// Builds a record's index entry: its first field, followed by its key.
pub fn build_index_entry(key: &[u8], fields: Option<FieldsRef>) -> Option<Vec<u8>> {
    Some([fields?.get(FIELDS[0])?.as_bytes()?, key].concat())
}

pub fn apply_patch(fields: Option<FieldsRef>, patch: PatchRef) -> Fields {
    let mut merged = Vec::with_capacity(FIELDS.len() + 1);
    merged.extend(fields.unwrap_or_default().iter());
    for (name, edit) in patch.iter() {
        let index = merged.iter().position(|(field_name, _)| *field_name == name);
        let old = index.map(|index| merged.remove(index).1);
        match edit {
            Edit::Max(_) | Edit::Min(_) | Edit::Merge(..) => {
                unreachable!("no workload has this edit")
            }
            Edit::Set(value) => merged.push((name, value)),
            Edit::Unset => {}
            Edit::Add(addend) => {
                let amount = addend.amount.as_int().unwrap_or(0);
                let sum = old.and_then(|old| old.as_int()).unwrap_or(0).wrapping_add(amount);
                merged.push((name, Value::Int(sum)));
            }
        }
    }
    merged.into_iter().collect()
}

/// Decodes the key and patch of a transaction that represents a local read-modify-write.
fn decode_single_patch(encoded: &[u8]) -> Result<(&[u8], PatchRef<'_>)> {
    match applyonce_audit::TransactionRef::decode(encoded)?.writes[..] {
        [applyonce::Write { key, op: applyonce::Op::Patch(patch), .. }] => Ok((key, patch)),
        _ => Err("a local transaction must consist of one patch".into()),
    }
}

/// Reads every byte of `value`, and returns its length.
fn consume_value(value: &[u8]) -> usize {
    std::hint::black_box(value.iter().fold(0, |checksum, byte| checksum ^ byte));
    value.len()
}

fn count_records(handler: &impl Handler) -> Result<usize> {
    let mut records = 0;
    handler.scan(&Key::default(), usize::MAX, &mut |_, _| records += 1)?;
    Ok(records)
}
