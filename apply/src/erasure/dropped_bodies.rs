//! The part of a purge that removes dropped bodies from the log.

use applyonce_audit::{Position, split_outcomes};
use applyonce_engine::{Cursor, Rows};
use foldhash::{HashMap, HashSet};

use crate::commit::Committer;
use crate::error::Result;
use crate::merge::Row;
use crate::read::{Logged, Projector};
use crate::storage::{Key, Keyspace, OldestDroppedBody, TransferKind, keys};
use crate::table::Tables;

/// One purge holds the keys of its dropped bodies in memory, up to this size.
const MAX_BATCH_BYTES: usize = 16 << 20;

/// The requests that one purge serves: the value of each record's row in `DroppedBodies`.
#[derive(Default)]
pub struct DroppedBodies {
    requests: HashMap<Key, Vec<u8>>,
    pub has_more: bool,
}

impl DroppedBodies {
    pub fn read(rows: &impl Rows) -> Result<Self> {
        let mut batch = Self::default();
        let mut bytes = 0;
        let mut cursor = Cursor::forward(Keyspace::DroppedBodies.full_range());
        while !batch.has_more
            && let Some((key, request)) = cursor.next(rows)?
        {
            batch.requests.insert(keys::with_keyspace(key, Keyspace::Records), request.to_vec());
            bytes += key.len() + request.len() + 2 * size_of::<(Key, Vec<u8>)>();
            batch.has_more = bytes >= MAX_BATCH_BYTES;
        }
        Ok(batch)
    }

    pub fn contains(&self, record: &[u8]) -> bool {
        self.requests.contains_key(record)
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn list_records(&self) -> impl Iterator<Item = &Key> {
        self.requests.keys()
    }

    /// The records whose log entries can be projected, given rows that reflect those entries. One
    /// with a new body to release keeps its entries, and the release requests another purge.
    pub fn select_records(
        &self,
        rows: &impl Rows,
        tables: &Tables,
        node: &str,
    ) -> Result<HashSet<Key>> {
        let mut records = HashSet::default();
        for record in self.requests.keys() {
            let stored = rows.get(record)?;
            let row = Row::decode(stored.as_deref())?;
            if TransferKind::find(&row, &tables.get(record).rules(), node)
                != Some(TransferKind::Release)
            {
                records.insert(record.clone());
            }
        }
        Ok(records)
    }

    /// Removes the requests that have not been renewed.
    pub fn finish(&self, committer: &mut Committer) -> Result<()> {
        for (record, request) in &self.requests {
            let key = keys::with_keyspace(record, Keyspace::DroppedBodies);
            if committer.rows().get(&key)?.as_ref() == Some(request) {
                committer.commit_rows(|journal| journal.set(&key, None))?;
            }
        }
        let mut remaining = Cursor::forward(Keyspace::DroppedBodies.full_range());
        let oldest = remaining.next(committer.rows())?.map(|_| committer.now());
        committer.commit_rows(|journal| journal.save(&OldestDroppedBody(oldest)))
    }
}

/// The log entry as `node` itself may hold it, or `None` if it has no write to project.
pub fn project_entry(
    rows: &impl Rows,
    node: &str,
    records: &HashSet<Key>,
    entry: &[u8],
) -> Result<Option<Vec<u8>>> {
    let logged = Logged::decode(Position(0), entry)?;
    let is_selected = |record: &[u8]| records.contains(record);
    let mut writes = logged.transaction.writes();
    if !writes.any(|write| is_selected(&Keyspace::Records.build_key(write.table, write.key))) {
        return Ok(None);
    }
    let projected = Projector::new(rows, node)?.project_logged(&logged, is_selected)?;
    let trailer = &entry[split_outcomes(entry).0.len()..];
    Ok(projected.map(|projected| [projected.as_bytes(), trailer].concat()))
}
