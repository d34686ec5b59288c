//! applyonce as a handler.

use std::path::Path;

use applyonce::{Change, FieldsRef, HookRows, Record, Store};

use super::{
    CACHE_BYTES, Handler, StoredRecord, Visit, apply_patch, build_index_entry, consume_value,
    count_records, decode_single_patch,
};
use crate::workload::{Key, TABLE};
use crate::{Engine, Result};

const HOOK: &str = "index";

pub fn open(engine: Engine, directory: &Path, has_index: bool) -> Result<Store> {
    let mut builder = crate::configure_store(engine, directory, CACHE_BYTES);
    if has_index {
        builder = builder.hook(HOOK, 1, update_index);
    }
    Ok(builder.open()?)
}

fn update_index(change: &Change, rows: &mut HookRows) -> Result<()> {
    let [old, new] =
        [change.old, change.new].map(|record| build_index_entry(record.key(), record.fields()));
    if old == new {
        return Ok(());
    }
    if let Some(entry) = old {
        rows.delete(entry)?;
    }
    if let Some(entry) = new {
        rows.put(entry, [])?;
    }
    Ok(())
}

fn read_value(record: &Record) -> usize {
    record.fields().and_then(FieldsRef::as_opaque).map_or(0, consume_value)
}

impl Handler for Store {
    fn commit(&self, transactions: &[&[u8]]) -> Result<usize> {
        if let [transaction] = transactions {
            return Ok(self.apply(transaction)?.is_applied().into());
        }
        let outcomes = self.apply_batch(transactions).into_iter();
        outcomes.map(|outcome| Ok(usize::from(outcome?.is_applied()))).sum()
    }

    fn get_record(&self, key: &[u8]) -> Result<Option<StoredRecord>> {
        let record = self.get(TABLE, key)?;
        let found = record.stamp().zip(record.fields());
        Ok(found
            .map(|(stamp, fields)| StoredRecord { version: stamp.version, fields: fields.into() }))
    }

    fn checkpoint(&self) -> Result<()> {
        Ok(Store::checkpoint(self)?)
    }

    fn warm_up(&self) -> Result<usize> {
        self.checkpoint()?;
        count_records(self)
    }

    fn commit_locally(&self, transactions: &[&[u8]]) -> Result<usize> {
        let mut pending = Vec::with_capacity(transactions.len());
        for encoded in transactions {
            let (key, patch) = decode_single_patch(encoded)?;
            pending.push(self.write_unsynced(|draft| {
                let old = draft.get(TABLE, key)?;
                draft.put(TABLE, key, apply_patch(old.fields(), patch))
            }));
        }
        pending.into_iter().map(|commit| Ok(usize::from(commit.wait()?.identity.is_some()))).sum()
    }

    fn read(&self, key: &Key) -> Result<usize> {
        Ok(read_value(&self.get(TABLE, key)?))
    }

    fn scan(&self, from: &Key, limit: usize, visit: Visit) -> Result<()> {
        for record in self.view().scan(TABLE).range(*from..).take(limit) {
            let record = record?;
            visit(record.key(), read_value(&record));
        }
        Ok(())
    }

    fn is_in_index(&self, entry: &[u8]) -> Result<bool> {
        Ok(self.view().hook_row(HOOK, entry)?.is_some())
    }
}
