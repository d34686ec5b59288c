//! Keys longer than the 511 bytes that a default build of LMDB accepts.
//!
//! Raising that limit takes a Cargo feature that would also change a host's own LMDB, and that is
//! lost if the linker picks another crate's LMDB. So long keys form a trie, in a named database:
//!
//! | row | key | value |
//! |---|---|---|
//! | leaf | node id, the key's last 1 to 502 bytes | the value |
//! | link | node id, the key's next 502 bytes, a zero byte | the child's node id |
//!
//! Node ids are 8 bytes, big-endian, and the root's is 0. No node is empty. A node's rows sort as
//! the keys under them do.

use std::ops::Bound;

use heed::types::Bytes;
use heed::{MdbError, RoTxn, RwTxn};

use crate::Direction;

/// LMDB stores a database's name as a key of the main database. This one sorts before most rows,
/// which keeps appends at the end of the tree, where they fill their pages.
pub(super) const DATABASE_NAME: &str = "\u{1}applyonce-long-keys";

const MAX_LMDB_KEY_BYTES: usize = 511;
const CHUNK_BYTES: usize = MAX_LMDB_KEY_BYTES - size_of::<NodeId>() - 1;
const ROOT: NodeId = [0; 8];

type NodeId = [u8; 8];
pub(super) type Row<'txn> = (Vec<u8>, &'txn [u8]);

/// Whether `key` cannot be put in the main database.
pub(super) fn is_long(key: &[u8]) -> bool {
    key.len() > MAX_LMDB_KEY_BYTES || key == DATABASE_NAME.as_bytes()
}

#[derive(Clone, Copy)]
pub(super) struct LongKeys<'a>(pub heed::Database<'a, Bytes, Bytes>);

impl LongKeys<'_> {
    pub fn get<'txn>(&self, txn: &'txn RoTxn, key: &[u8]) -> heed::Result<Option<&'txn [u8]>> {
        match self.find_path(txn, key)?.as_deref() {
            Some([.., leaf_key]) => self.0.get(txn, leaf_key),
            _ => Ok(None),
        }
    }

    pub fn put(&self, txn: &mut RwTxn, key: &[u8], value: &[u8]) -> heed::Result<()> {
        let mut node = ROOT;
        let mut remaining_key = key;
        while remaining_key.len() > CHUNK_BYTES {
            let link_key = encode_row_key(node, remaining_key);
            node = match self.0.get(txn, &link_key)? {
                Some(child) => decode_node_id(child)?,
                None => {
                    let child = self.allocate_node(txn, node)?;
                    self.0.put(txn, &link_key, &child)?;
                    child
                }
            };
            remaining_key = &remaining_key[CHUNK_BYTES..];
        }
        self.0.put(txn, &encode_row_key(node, remaining_key), value)
    }

    /// Deletes the leaf of `key`, and the link to each node that this leaves empty.
    pub fn delete(&self, txn: &mut RwTxn, key: &[u8]) -> heed::Result<()> {
        for row_key in self.find_path(txn, key)?.iter().flatten().rev() {
            self.0.delete(txn, row_key)?;
            if self.0.prefix_iter(txn, &decode_node_id(row_key)?)?.next().is_some() {
                break;
            }
        }
        Ok(())
    }

    /// Finds the first row at or above `bound`, or in reverse the last row below it.
    pub fn seek<'txn>(
        &self,
        txn: &'txn RoTxn,
        bound: Option<&[u8]>,
        direction: Direction,
    ) -> heed::Result<Option<Row<'txn>>> {
        self.seek_in_node(txn, ROOT, bound, direction, 0)
    }

    fn seek_in_node<'txn>(
        &self,
        txn: &'txn RoTxn,
        node: NodeId,
        bound: Option<&[u8]>,
        direction: Direction,
        depth: usize,
    ) -> heed::Result<Option<Row<'txn>>> {
        // A corrupt link could form a cycle.
        if depth * CHUNK_BYTES > crate::MAX_KEY_BYTES {
            return Err(MdbError::Corrupted.into());
        }
        let bound_key = bound.map(|bound| encode_row_key(node, bound));
        let bound_key = bound_key.as_deref();
        let next_node = u64::from_be_bytes(node).saturating_add(1).to_be_bytes();
        let node_start = Bound::Included(node.as_slice());
        let node_end = Bound::Excluded(next_node.as_slice());
        let rows: &mut dyn Iterator<Item = heed::Result<(&[u8], &[u8])>> = match direction {
            Direction::Forward => &mut self
                .0
                .range(txn, &(bound_key.map_or(node_start, Bound::Included), node_end))?,
            Direction::Reverse => {
                let end = match bound_key {
                    // The link on the bound's path can also lead to keys below the bound.
                    Some(bound_key) if is_link(bound_key) => Bound::Included(bound_key),
                    Some(bound_key) => Bound::Excluded(bound_key),
                    None => node_end,
                };
                &mut self.0.rev_range(txn, &(node_start, end))?
            }
        };
        for row in rows {
            let (row_key, value) = row?;
            let chunk = row_key.get(node.len()..).ok_or(MdbError::Corrupted)?;
            if !is_link(row_key) {
                return Ok(Some((chunk.to_vec(), value)));
            }
            let child_bound = match bound {
                Some(bound) if bound_key == Some(row_key) => Some(&bound[CHUNK_BYTES..]),
                _ => None,
            };
            let child = decode_node_id(value)?;
            let found = self.seek_in_node(txn, child, child_bound, direction, depth + 1)?;
            if let Some((suffix, value)) = found {
                return Ok(Some(([&chunk[..CHUNK_BYTES], &suffix].concat(), value)));
            }
        }
        Ok(None)
    }

    /// The row keys from the root to the leaf of `key`, or `None` if a link is missing.
    fn find_path(&self, txn: &RoTxn, key: &[u8]) -> heed::Result<Option<Vec<Vec<u8>>>> {
        let mut path = Vec::new();
        let mut node = ROOT;
        let mut remaining_key = key;
        while remaining_key.len() > CHUNK_BYTES {
            let link_key = encode_row_key(node, remaining_key);
            let Some(child) = self.0.get(txn, &link_key)? else { return Ok(None) };
            path.push(link_key);
            node = decode_node_id(child)?;
            remaining_key = &remaining_key[CHUNK_BYTES..];
        }
        path.push(encode_row_key(node, remaining_key));
        Ok(Some(path))
    }

    /// An id above all that are in use. `parent` may be new, and have no row yet.
    fn allocate_node(&self, txn: &RoTxn, parent: NodeId) -> heed::Result<NodeId> {
        let last = match self.0.last(txn)? {
            Some((row_key, _)) => decode_node_id(row_key)?,
            None => ROOT,
        };
        let id = u64::from_be_bytes(last.max(parent)).checked_add(1).ok_or(MdbError::Corrupted)?;
        Ok(id.to_be_bytes())
    }
}

/// The key of the row in `node` for a key that continues with `remaining_key`.
fn encode_row_key(node: NodeId, remaining_key: &[u8]) -> Vec<u8> {
    if remaining_key.len() > CHUNK_BYTES {
        [&node, &remaining_key[..CHUNK_BYTES], &[0]].concat()
    } else {
        [&node, remaining_key].concat()
    }
}

fn is_link(row_key: &[u8]) -> bool {
    row_key.len() == MAX_LMDB_KEY_BYTES
}

fn decode_node_id(bytes: &[u8]) -> heed::Result<NodeId> {
    Ok(*bytes.first_chunk().ok_or(MdbError::Corrupted)?)
}
