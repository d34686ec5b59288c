//! Cheap checks that let a transport skip its work for residency.

use applyonce_engine::Cursor;

use crate::error::{Error, Result};
use crate::read::View;
use crate::storage::{Keyspace, Meta, Progress, TransferKind, TransferScan, keys, metadata};

type TableAndKey = (String, Vec<u8>);

impl View {
    /// False only if no record or log entry has a residency, so that every projection is the
    /// transaction itself.
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn may_have_residency(&self) -> Result<bool> {
        let scan = TransferScan::load(&self.rows)?;
        let committed = Progress::load(&self.rows)?.tables_with_residency;
        Ok(!scan.is_finished || !scan.tables.is_empty() || !committed.is_empty())
    }

    /// False only if this node has no body to fetch. It reads a bounded number of rows.
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn may_lack_bodies(&self) -> Result<bool> {
        const MAX_READ_ROWS: usize = 1024;
        let mut cursor = Cursor::forward(Keyspace::Transfers.full_range());
        for _ in 0..MAX_READ_ROWS {
            let Some((_, row)) = cursor.next(&self.rows)? else {
                return Ok(!TransferScan::load(&self.rows)?.is_finished);
            };
            if metadata::decode::<TransferKind>(row, "transfer")? == TransferKind::Fetch {
                break;
            }
        }
        Ok(true)
    }

    /// Up to `limit` tables and keys, which include those of every pending transfer. It returns
    /// `None` until [`list_transfers`](crate::Store::list_transfers) has read every record.
    ///
    /// # Errors
    ///
    /// If the view has expired, or on a storage error.
    pub fn list_transfer_keys(&self, limit: usize) -> Result<Option<Vec<TableAndKey>>> {
        if !TransferScan::load(&self.rows)?.is_finished {
            return Ok(None);
        }
        let mut cursor = Cursor::forward(Keyspace::Transfers.full_range());
        let mut listed = Vec::new();
        while listed.len() < limit
            && let Some((key, _)) = cursor.next(&self.rows)?
        {
            let (table, key) = keys::split_key(key).ok_or(Error::DamagedRow("transfer key"))?;
            listed.push((table, key.into()));
        }
        Ok(Some(listed))
    }
}
