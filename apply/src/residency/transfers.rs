//! Listing the bodies that this node must fetch or release.

use applyonce_engine::{Cursor, Rows};

use super::request::BodyRequest;
use crate::commit::Committer;
use crate::error::{Error, Result};
use crate::inner::StoreInner;
use crate::merge::Row;
use crate::storage::{
    Key, Keyspace, Meta, StoredTables, TransferKind, TransferScan, build_transfer_row,
    delete_operands, keys, metadata, request_body_purge,
};
use crate::table::Tables;

/// The commit lock is released after this many rows.
const STEP_ROWS: usize = 1024;

/// A body that is not where its residency wants it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Transfer {
    /// What this node must do.
    pub kind: TransferKind,
    /// The record and its residents, and the message for the other nodes.
    pub request: BodyRequest,
}

/// The first `limit` transfers after the record `after`, in order of table and key.
pub fn list_transfers(
    inner: &StoreInner,
    after: Option<(&str, &[u8])>,
    limit: usize,
) -> Result<Vec<Transfer>> {
    while !inner.read(TransferScan::load)?.is_finished {
        inner.with_commit_lock_synced(continue_scan)?;
    }
    let mut unread = Keyspace::Transfers.full_range();
    if let Some((table, key)) = after {
        unread = unread.above(&Keyspace::Transfers.build_key(table, key));
    }
    let mut transfers = Vec::new();
    while transfers.len() < limit {
        let rows = inner.get_durable_view();
        let mut cursor = Cursor::forward(unread.clone());
        let mut tables = None;
        let mut outdated = Vec::new();
        while transfers.len() < limit
            && outdated.len() < STEP_ROWS
            && let Some((key, _)) = cursor.next(&rows)?
        {
            unread = unread.above(key);
            let tables = match &tables {
                Some(tables) => tables,
                None => tables.insert(Tables::without_functions(&StoredTables::load(&rows)?)),
            };
            let record = keys::with_keyspace(key, Keyspace::Records);
            match read_transfer(&rows, tables, &inner.settings.node, &record)? {
                Some(transfer) => transfers.push(transfer),
                None => outdated.push(record),
            }
        }
        if outdated.is_empty() {
            break;
        }
        inner.with_commit_lock_synced(|committer| remove_outdated(committer, &outdated))?;
    }
    Ok(transfers)
}

fn read_transfer(
    rows: &impl Rows,
    tables: &Tables,
    node: &str,
    record: &[u8],
) -> Result<Option<Transfer>> {
    let stored = rows.get(record)?;
    let rules = tables.get(record).rules();
    let Some(kind) = TransferKind::find(&Row::decode(stored.as_deref())?, &rules, node) else {
        return Ok(None);
    };
    let (table, key) = keys::split_key(record).ok_or(Error::DamagedRow("record key"))?;
    Ok(Some(Transfer { kind, request: BodyRequest::new(rows, (&table, key), &rules)? }))
}

/// Removes the rows of transfers that later writes have made unnecessary. A body that was replaced
/// before it was released is still in the log, and in operand rows that no longer count.
fn remove_outdated(committer: &mut Committer, records: &[Key]) -> Result<()> {
    let tables = committer.tables().clone();
    let node = committer.settings().node.clone();
    let now = committer.now();
    records.iter().try_for_each(|record| {
        committer.commit_rows(|journal| {
            let key = keys::with_keyspace(record, Keyspace::Transfers);
            let stored = journal.buffer.get(record)?;
            let row = Row::decode(stored.as_deref())?;
            let Some(listed) = journal.buffer.get(&key)? else { return Ok(()) };
            if TransferKind::find(&row, &tables.get(record).rules(), &node).is_some() {
                return Ok(());
            }
            if metadata::decode::<TransferKind>(&listed, "transfer")? == TransferKind::Release {
                delete_operands(journal, record, |operand| {
                    row.counts_operand(operand.slot(), operand.stamp.as_ref())
                })?;
                request_body_purge(journal, record, now)?;
            }
            journal.set(&key, None)
        })
    })
}

fn continue_scan(committer: &mut Committer) -> Result<()> {
    let tables = committer.tables().clone();
    let node = committer.settings().node.clone();
    committer.commit_rows(|journal| {
        let mut scan = TransferScan::load(&journal.buffer)?;
        let mut cursor =
            Cursor::forward(Keyspace::Records.full_range().at_least(&scan.resume_from));
        for _ in 0..STEP_ROWS {
            let Some((record, stored)) = cursor.next(&journal.buffer)? else {
                return journal.save(&TransferScan {
                    resume_from: Vec::new(),
                    is_finished: true,
                    ..scan
                });
            };
            let row = Row::decode(Some(stored))?;
            if !row.retained().residency.is_empty() {
                scan.tables.insert(record);
            }
            if let Some(kind) = TransferKind::find(&row, &tables.get(record).rules(), &node) {
                let (key, value) = build_transfer_row(record, kind);
                journal.set(&key, Some(&value))?;
            }
            scan.resume_from = [record, &[0]].concat();
        }
        journal.save(&scan)
    })
}
