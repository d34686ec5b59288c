//! Forget markers, and erasing the payloads that they cover from log entries.

use applyonce_audit::{Header, Op, Stamp, TransactionRef, Version, Write, split_outcomes};
use applyonce_engine::Rows;

use super::keys::Keyspace;
use crate::error::Result;
use crate::storage::{keys, metadata};

/// The stamp of the highest forget of the record with key `record`.
pub fn read_marker(rows: &impl Rows, record: &[u8]) -> Result<Option<Stamp>> {
    let row = rows.get(&keys::with_keyspace(record, Keyspace::Markers))?;
    row.as_deref().map(decode_marker).transpose()
}

pub fn decode_marker(row: &[u8]) -> Result<Stamp> {
    metadata::decode(row, "forget marker")
}

/// The log entry without the payloads that a marker covers, or `None` if none is covered. The
/// outcome trailer is kept. `get_marker` is called with each payload's record key and version.
pub fn erase_covered(
    entry: &[u8],
    mut get_marker: impl FnMut(&[u8], Version) -> Result<Option<Version>>,
) -> Result<Option<Vec<u8>>> {
    let (encoded, _) = split_outcomes(entry);
    let mut transaction = TransactionRef::decode(encoded)?;
    let header = transaction.header;
    let mut has_erased = false;
    for write in transaction.writes.iter_mut().filter(|write| write.op.has_payload()) {
        let marker = get_marker(
            &Keyspace::Records.build_key(write.table, write.key),
            header.version_of(write),
        )?;
        has_erased |= marker.is_some_and(|marker| erase_write(&header, write, marker));
    }
    Ok(has_erased.then(|| [&transaction.encode(), &entry[encoded.len()..]].concat()))
}

/// Replaces `write` by an `erased` write if it has a payload at or below `marker`. Returns whether
/// it did.
pub fn erase_write(header: &Header, write: &mut Write, marker: Version) -> bool {
    let is_covered = write.op.has_payload() && header.version_of(write) <= marker;
    if is_covered {
        write.op = Op::Erased { forgotten_at: marker };
        write.expires_at = None;
        write.is_projected = false;
    }
    is_covered
}

/// The transaction without the payloads that the markers in `rows` cover, if they cover any.
pub fn redact_entry(
    rows: &impl Rows,
    highest_marker: Option<Version>,
    encoded: &[u8],
) -> Result<Option<Vec<u8>>> {
    let Some(highest_marker) = highest_marker else { return Ok(None) };
    erase_covered(encoded, |record, version| {
        let marker = if version <= highest_marker { read_marker(rows, record)? } else { None };
        Ok(marker.map(|marker| marker.version))
    })
}
