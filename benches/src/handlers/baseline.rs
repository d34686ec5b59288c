//! A hand-written handler, directly on the engine. In one engine commit it reads each record and, if
//! the write is newer, writes the record, its index entry, an audit row and the origin's cursor.
//!
//! It detects a duplicate by the record's stamp, or for an add by its audit row. A transaction
//! above the cursor is new, but one below it can be either a duplicate or out of order.

use std::sync::Mutex;

use applyonce::{Edit, FieldsRef, LogKey, Op, Transaction, Write};
use applyonce_audit::{StampRef, TransactionRef, codec};
use foldhash::{HashMap, HashSet};

use super::{
    Handler, StoredRecord, Visit, apply_patch, build_index_entry, consume_value, count_records,
    decode_single_patch,
};
use crate::Result;
use crate::workload::{Key, TABLE};

const LOCAL_ORIGIN: &str = "local";

#[derive(Clone, Copy)]
pub enum Table {
    Records,
    Index,
    Audit,
    Cursors,
}

impl Table {
    /// In the order of the variants.
    pub const NAMES: [&str; 4] = ["records", "index", "audit", "cursors"];
}

/// An engine, used directly.
pub trait Tables: Sync {
    /// Runs `work` as one atomic commit, and syncs if it wrote anything.
    fn commit(&self, work: impl FnOnce(&mut dyn Commit) -> Result<()>) -> Result<()>;

    fn get<T>(&self, table: Table, key: &[u8], read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>>;

    fn scan_records(
        &self,
        from: &[u8],
        limit: usize,
        visit: impl FnMut(&[u8], &[u8]),
    ) -> Result<()>;

    fn compact(&self) -> Result<()> {
        Ok(())
    }
}

/// An engine commit in progress, which reads its own records.
pub trait Commit {
    fn get(&self, table: Table, key: &[u8], read: Read) -> Result<()>;

    /// `None` deletes.
    fn set(&mut self, table: Table, key: &[u8], value: Option<&[u8]>) -> Result<()>;
}

pub type Read<'a> = &'a mut dyn FnMut(Option<&[u8]>) -> Result<()>;

/// A tombstone has no fields.
type Row<'a> = (StampRef<'a>, Option<FieldsRef<'a>>);

pub struct BaselineHandler<T> {
    tables: T,
    has_index: bool,
    /// The highest log key of each origin. Its lock also serializes commits.
    cursors: Mutex<HashMap<String, LogKey>>,
}

impl<T: Tables> BaselineHandler<T> {
    pub fn new(tables: T, has_index: bool) -> Self {
        Self { tables, has_index, cursors: Mutex::default() }
    }

    /// Runs `handle` on each transaction in one commit, and counts those for which it returns true.
    fn commit_each(
        &self,
        transactions: &[&[u8]],
        handle: impl Fn(&mut Batch, &[u8]) -> Result<bool>,
    ) -> Result<usize> {
        let mut cursors = self.cursors.lock().map_err(|_| "a commit panicked")?;
        let mut applied = 0;
        self.tables.commit(|commit| {
            let has_index = self.has_index;
            let cursors = &mut *cursors;
            let adds = HashSet::default();
            let mut batch = Batch { commit, has_index, cursors, adds, key: vec![], row: vec![] };
            for encoded in transactions {
                applied += usize::from(handle(&mut batch, encoded)?);
            }
            if applied == 0 {
                return Ok(());
            }
            for (origin, log_key) in batch.cursors.iter() {
                let log_key = log_key.0.to_be_bytes();
                batch.commit.set(Table::Cursors, origin.as_bytes(), Some(&log_key))?;
            }
            Ok(())
        })?;
        Ok(applied)
    }
}

impl<T: Tables> Handler for BaselineHandler<T> {
    fn commit(&self, transactions: &[&[u8]]) -> Result<usize> {
        self.commit_each(transactions, |batch, encoded| batch.apply(encoded))
    }

    fn get_record(&self, key: &[u8]) -> Result<Option<StoredRecord>> {
        let read = |row: &[u8]| -> Result<_> {
            let (StampRef { version, .. }, fields) = decode_row(row)?;
            Ok(fields.map(|fields| StoredRecord { version, fields: fields.into() }))
        };
        self.tables
            .get(Table::Records, &encode_record_key(key.try_into()?), read)?
            .unwrap_or(Ok(None))
    }

    fn warm_up(&self) -> Result<usize> {
        self.tables.compact()?;
        count_records(self)
    }

    fn commit_blindly(&self, transactions: &[&[u8]]) -> Result<usize> {
        let mut key = Vec::new();
        let mut row = Vec::new();
        self.tables.commit(|commit| {
            for encoded in transactions {
                let transaction = TransactionRef::decode(encoded)?;
                for (index, write) in transaction.writes.iter().enumerate() {
                    encode_row(&mut row, transaction.stamp(index), None, write.op)?;
                    commit.set(
                        Table::Records,
                        encode_key(&mut key, write.table, write.key),
                        Some(&row),
                    )?;
                }
            }
            Ok(())
        })?;
        Ok(transactions.len())
    }

    fn commit_locally(&self, transactions: &[&[u8]]) -> Result<usize> {
        self.commit_each(transactions, |batch, encoded| batch.read_and_put(encoded))
    }

    fn read(&self, key: &Key) -> Result<usize> {
        Ok(self.tables.get(Table::Records, &encode_record_key(key), consume_value)?.unwrap_or(0))
    }

    fn scan(&self, from: &Key, limit: usize, visit: Visit) -> Result<()> {
        let visit = |key: &[u8], row: &[u8]| visit(&key[KEY_START..], consume_value(row));
        self.tables.scan_records(&encode_record_key(from), limit, visit)
    }

    fn is_in_index(&self, entry: &[u8]) -> Result<bool> {
        Ok(self.tables.get(Table::Index, entry, |_| ())?.is_some())
    }
}

/// The handling of transactions within one commit.
struct Batch<'a> {
    commit: &'a mut dyn Commit,
    has_index: bool,
    cursors: &'a mut HashMap<String, LogKey>,
    /// The audit keys of this commit's adds, which engine reads may not return yet.
    adds: HashSet<Vec<u8>>,
    key: Vec<u8>,
    row: Vec<u8>,
}

impl Batch<'_> {
    fn apply(&mut self, encoded: &[u8]) -> Result<bool> {
        let transaction = TransactionRef::decode(encoded)?;
        let origin = transaction.header.origin;
        let log_key = transaction.header.log_key;
        let mut is_new = self.cursors.get(origin) < Some(&log_key);
        if transaction.writes.iter().any(is_add) {
            let key = encode_audit_key(&mut self.key, origin, log_key);
            if !is_new {
                self.commit.get(Table::Audit, key, &mut |row| {
                    is_new = row.is_none();
                    Ok(())
                })?;
            }
            if !(is_new && self.adds.insert(key.into())) {
                return Ok(false);
            }
        }
        for (index, write) in transaction.writes.iter().enumerate() {
            is_new |= self.write(write, transaction.stamp(index))?;
        }
        if is_new {
            self.write_audit_row(origin, log_key, encoded)?;
        }
        Ok(is_new)
    }

    /// Returns whether the write took effect.
    fn write(&mut self, write: &Write, stamp: StampRef) -> Result<bool> {
        let Self { commit, has_index, key, row, .. } = self;
        let key = encode_key(key, write.table, write.key);
        let mut is_newer = false;
        let mut old_entry = None;
        commit.get(Table::Records, key, &mut |old| {
            let (old_stamp, old_fields) = old.map(decode_row).transpose()?.unwrap_or_default();
            is_newer = stamp > old_stamp || is_add(write);
            if is_newer {
                if *has_index {
                    old_entry = build_index_entry(write.key, old_fields);
                }
                encode_row(row, stamp.max(old_stamp), old_fields, write.op)?;
            }
            Ok(())
        })?;
        if is_newer {
            commit.set(Table::Records, key, Some(row))?;
        }
        if is_newer && *has_index {
            let new_entry = build_index_entry(write.key, decode_row(row)?.1);
            if old_entry != new_entry {
                if let Some(entry) = old_entry {
                    commit.set(Table::Index, &entry, None)?;
                }
                if let Some(entry) = new_entry {
                    commit.set(Table::Index, &entry, Some(&[]))?;
                }
            }
        }
        Ok(is_newer)
    }

    fn read_and_put(&mut self, encoded: &[u8]) -> Result<bool> {
        let (key, patch) = decode_single_patch(encoded)?;
        let log_key = self.cursors.get(LOCAL_ORIGIN).copied().unwrap_or_default().next();
        let row_key = encode_key(&mut self.key, TABLE, key);
        let mut local = None;
        self.commit.get(Table::Records, row_key, &mut |old| {
            let (old_stamp, old_fields) = old.map(decode_row).transpose()?.unwrap_or_default();
            let version = old_stamp.version.next();
            let fields = apply_patch(old_fields, patch);
            let stamp = StampRef { version, origin: LOCAL_ORIGIN, log_key, ..StampRef::default() };
            let transaction = Transaction::new(LOCAL_ORIGIN, log_key).version(version);
            local = Some(transaction.put(TABLE, key, &fields));
            encode_row(&mut self.row, stamp, None, Op::put(&fields))
        })?;
        self.commit.set(Table::Records, row_key, Some(&self.row))?;
        self.write_audit_row(
            LOCAL_ORIGIN,
            log_key,
            local.ok_or("the record was not read")?.as_bytes(),
        )?;
        Ok(true)
    }

    fn write_audit_row(&mut self, origin: &str, log_key: LogKey, encoded: &[u8]) -> Result<()> {
        match self.cursors.get_mut(origin) {
            Some(cursor) => *cursor = log_key.max(*cursor),
            None => _ = self.cursors.insert(origin.into(), log_key),
        }
        self.commit.set(
            Table::Audit,
            encode_audit_key(&mut self.key, origin, log_key),
            Some(encoded),
        )
    }
}

fn is_add(write: &Write) -> bool {
    matches!(write.op, Op::Patch(patch) if patch.iter().any(|(_, edit)| matches!(edit, Edit::Add(_))))
}

fn decode_row(row: &[u8]) -> Result<Row<'_>> {
    Ok(codec::decode(row).ok_or("cannot decode a row of the records table")?)
}

/// Sets `row` to the result of applying `op` to the `old` fields.
fn encode_row(row: &mut Vec<u8>, stamp: StampRef, old: Option<FieldsRef>, op: Op) -> Result<()> {
    row.clear();
    match op {
        Op::Put { fields, .. } => codec::append(row, &(stamp, Some(fields))),
        Op::Patch(patch) => codec::append(row, &(stamp, Some(apply_patch(old, patch).as_ref()))),
        Op::Delete => codec::append(row, &(stamp, None::<FieldsRef>)),
        other => return Err(format!("no workload has `{}`", other.name()).into()),
    }
    Ok(())
}

fn encode_audit_key<'a>(key: &'a mut Vec<u8>, origin: &str, log_key: LogKey) -> &'a [u8] {
    encode_key(key, origin, &log_key.0.to_be_bytes())
}

fn encode_key<'a>(key: &'a mut Vec<u8>, name: &str, rest: &[u8]) -> &'a [u8] {
    key.clear();
    codec::append(key, name);
    key.extend_from_slice(rest);
    key
}

const KEY_START: usize = 1 + TABLE.len();

/// Equals `encode_key` for `TABLE`, but does not allocate, because reads are timed.
fn encode_record_key(key: &Key) -> [u8; KEY_START + size_of::<Key>()] {
    let mut encoded = [TABLE.len() as u8; _];
    encoded[1..KEY_START].copy_from_slice(TABLE.as_bytes());
    encoded[KEY_START..].copy_from_slice(key);
    encoded
}
