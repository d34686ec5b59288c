//! Forget markers, and the writes that none covers: what replicas exchange to agree on a forget.

use std::sync::Arc;

use applyonce_audit::{Op, Version};
use applyonce_engine::Cursor;
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::inner::StoreInner;
use crate::merge::Row;
use crate::read::{View, open_retained_feed};
use crate::storage::{Keyspace, decode_marker, keys, read_marker, read_row};

/// Every payload on this key at or below this version is forgotten.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marker {
    /// The table.
    pub table: String,
    /// The key.
    pub key: Vec<u8>,
    /// The version of the key's highest forget.
    pub version: Version,
}

impl View {
    /// The forget markers in order of table and key, from the first or from the one after `after`.
    pub fn markers(
        &self,
        after: Option<&Marker>,
    ) -> impl Iterator<Item = Result<Marker>> + Send + use<> {
        let after = after.map(|marker| Keyspace::Markers.build_key(&marker.table, &marker.key));
        let range = Keyspace::Markers.full_range().above(&after.unwrap_or_default());
        let rows = self.rows.clone();
        let mut cursor = Cursor::forward(range);
        let mut next = move || {
            let Some((key, value)) = cursor.next(&rows)? else { return Ok(None) };
            let (table, key) = keys::split_key(key).ok_or(Error::DamagedRow("forget marker"))?;
            let version = decode_marker(value)?.version;
            Ok(Some(Marker { table, key: key.into(), version }))
        };
        std::iter::from_fn(move || next().transpose())
    }
}

/// For each table and key, the highest version of any write to it that no forget covers.
pub fn find_highest_unforgotten(
    inner: &Arc<StoreInner>,
    records: &[(&str, &[u8])],
) -> Result<Vec<Option<Version>>> {
    // For each record: its marker, and its highest write.
    let mut found = HashMap::default();
    let highest_message = inner.with_commit_lock_synced(|committer| {
        let rows = committer.rows();
        for &(table, key) in records {
            let record = keys::build_record_key(table, key)?;
            let marker = read_marker(rows, &record)?.map(|marker| marker.version);
            let stamp = Row::decode(read_row(rows, &record)?.as_deref())?
                .stamp()
                .map(|stamp| stamp.version);
            found.insert(record, (marker, stamp));
        }
        Ok(committer.progress().highest_message)
    })?;
    if found.values().any(|&(marker, stamp)| highest_message > marker.max(stamp)) {
        for logged in open_retained_feed(inner) {
            let transaction = logged?.transaction;
            for write in transaction.writes().filter(|write| matches!(write.op, Op::Publish(_))) {
                if let Some((_, highest)) =
                    found.get_mut(&Keyspace::Records.build_key(write.table, write.key))
                {
                    *highest = (*highest).max(Some(transaction.header().version_of(&write)));
                }
            }
        }
    }
    let get_unforgotten = |&(table, key): &(&str, &[u8])| {
        let &(marker, highest) = found.get(&Keyspace::Records.build_key(table, key))?;
        if highest > marker { highest } else { None }
    };
    Ok(records.iter().map(get_unforgotten).collect())
}
