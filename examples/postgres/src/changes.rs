//! Builds one transaction of the store from the changes of one PostgreSQL transaction.

use std::collections::VecDeque;

use applyonce::{
    Draft, Edit, Fields, Header, Limits, Op, Patch, Provenance, Source, Transaction, Write,
};
use pg_walstream::TupleData;

use crate::commit::Commit;
use crate::error::{Error, Result};
use crate::state::{SLOT_ORIGIN, format_truncate_key};
use crate::table::{Cell, Row, Table};

#[derive(PartialEq)]
pub enum ChangeStatus {
    Added,
    /// The change lacks a value that its record needs, so the table must be copied again.
    Incomplete,
}

/// A patch of a row whose key changed. It applies to the fields stored under `old_key`.
struct KeyChange {
    write_index: usize,
    old_key: String,
}

pub struct TransactionBuilder {
    pub commit_lsn: u64,
    xid: u32,
    transaction: Transaction,
    write_count: usize,
    key_changes: VecDeque<KeyChange>,
    truncated_table_ids: Vec<u32>,
    limits: Limits,
}

impl TransactionBuilder {
    pub fn new(commit: Commit, xid: u32, limits: Limits) -> Self {
        let header = Header {
            origin: SLOT_ORIGIN,
            log_key: commit.lsn.into(),
            provenance: Provenance { actor: None, client_time: Some(commit.unix_micros) },
            ..Header::default()
        };
        Self {
            commit_lsn: commit.lsn,
            xid,
            transaction: Transaction::with_header(&header),
            write_count: 0,
            key_changes: VecDeque::new(),
            truncated_table_ids: Vec::new(),
            limits,
        }
    }

    pub fn add_insert(&mut self, table: &Table, tuple: &TupleData) -> Result<ChangeStatus> {
        let row = parse_tuple(table, tuple)?;
        // An update that moves a row into a row filter arrives as an insert, and may lack values.
        if row.contains(&None) {
            return Ok(ChangeStatus::Incomplete);
        }
        let key = table.build_insert_key(&row, self.commit_lsn, self.write_count);
        self.push_write(table, &key, Op::put(&table.name_values(row).collect()))?;
        Ok(ChangeStatus::Added)
    }

    /// The server sends `old_tuple` if the key has changed, is TOASTed, or is the whole row.
    pub fn add_update(
        &mut self,
        table: &Table,
        old_tuple: Option<&TupleData>,
        new_tuple: &TupleData,
    ) -> Result<ChangeStatus> {
        let old_row = match old_tuple {
            Some(tuple) => parse_tuple(table, tuple)?,
            None => Row::new(),
        };
        let new_row = parse_tuple(table, new_tuple)?;
        let Some(key) = table.build_key(&[&new_row, &old_row]) else {
            return Ok(ChangeStatus::Incomplete);
        };
        let replaced_key = table.build_key(&[&old_row]).filter(|old_key| *old_key != key);

        if new_row.contains(&None) {
            if let Some(old_key) = replaced_key.clone() {
                self.key_changes.push_back(KeyChange { write_index: self.write_count, old_key });
            }
            let patch: Patch =
                table.name_values(new_row).map(|(name, value)| (name, Edit::Set(value))).collect();
            self.push_write(table, &key, Op::Patch(patch.as_ref()))?;
        } else {
            self.push_write(table, &key, Op::put(&table.name_values(new_row).collect()))?;
        }
        if let Some(old_key) = replaced_key {
            self.push_write(table, &old_key, Op::Delete)?;
        }
        Ok(ChangeStatus::Added)
    }

    pub fn add_delete(&mut self, table: &Table, old_tuple: &TupleData) -> Result<ChangeStatus> {
        let old_row = parse_tuple(table, old_tuple)?;
        let Some(key) = table.build_key(&[&old_row]) else {
            return Ok(ChangeStatus::Incomplete);
        };
        self.push_write(table, &key, Op::Delete)?;
        Ok(ChangeStatus::Added)
    }

    pub fn add_truncate(&mut self, table: &Table) -> Result<ChangeStatus> {
        self.truncated_table_ids.push(table.id);
        self.push_write(table, "", Op::Truncate)?;
        Ok(ChangeStatus::Added)
    }

    /// Checks the limits at each write, which bounds the transaction's memory.
    fn push_write(&mut self, table: &Table, key: &str, op: Op) -> Result {
        let to_error = |cause| Error::from_exceeded_limit(&table.name, self.commit_lsn, cause);
        let write = Write::new(&table.name, key.as_bytes(), op);
        self.limits.check_write(&write).map_err(to_error)?;
        self.transaction.push(write);
        self.write_count += 1;
        self.limits.check_size(self.transaction.as_bytes().len()).map_err(to_error)
    }

    pub fn submit_to(mut self, source: &mut Source) -> Result {
        let result = if self.key_changes.is_empty() && self.truncated_table_ids.is_empty() {
            source.submit(&self.transaction)
        } else {
            source.submit_with(self.commit_lsn, |draft| self.fill_draft(draft))
        };
        match result {
            Ok(_) => Ok(()),
            Err(applyonce::Error::Invalid(cause)) => {
                let first_table = self.transaction.writes().next().map_or("", |write| write.table);
                Err(Error::from_exceeded_limit(first_table, self.commit_lsn, cause))
            }
            Err(error) => Err(error.into()),
        }
    }

    fn fill_draft(&mut self, draft: &mut Draft) -> applyonce::Result<()> {
        draft.provenance(self.transaction.header().provenance);
        for &table_id in &self.truncated_table_ids {
            draft.set_metadata(&format_truncate_key(table_id), Some(&self.xid.to_le_bytes()))?;
        }
        for (index, write) in self.transaction.writes().enumerate() {
            // The unchanged values of a row whose key changes are only in the store, or in an
            // earlier write of this transaction. A draft reads both.
            let key_change = self.key_changes.pop_front_if(|change| change.write_index == index);
            if let Some(KeyChange { old_key, .. }) = key_change {
                let old_record = draft.get(write.table, old_key)?;
                let fields = Fields::from(old_record.fields().unwrap_or_default());
                draft.put(write.table, write.key, fields)?;
            }
            draft.write(write)?;
        }
        Ok(())
    }
}

fn parse_tuple(table: &Table, tuple: &TupleData) -> Result<Row> {
    table.parse_row(tuple.columns.iter().map(Cell::from))
}
