//! Comparing the table options that shape merged state. Members whose options differ exchange
//! forgets and statuses, but no transactions.

use applyonce::MergeSchema;

use super::Node;
use crate::Result;
use crate::hash::hash_value;

pub fn hash_schema(schema: &MergeSchema) -> u64 {
    hash_value(schema) as u64
}

impl Node {
    /// Reads the hash from the store, because the options can change while it is open.
    pub(super) fn read_schema_hash(&self) -> Result<u64> {
        Ok(hash_schema(&self.store.view().merge_schema()?))
    }

    /// Compares `own` with the schema in each peer's latest status.
    pub(super) fn compare_schemas(&mut self, own: &MergeSchema) {
        let own_hash = hash_schema(own);
        for (name, peer) in &mut self.peers {
            let Some(status) = &peer.status else { continue };
            peer.has_other_schema = status.schema_hash != own_hash;
            if !peer.has_other_schema {
                peer.table_mismatch = None;
            } else if let Some(theirs) = &status.schema
                && let Err(error) = own.check_matches(theirs)
                && peer.table_mismatch.replace(error.to_string()) != peer.table_mismatch
            {
                tracing::error!(peer = name, %error, "no transactions are exchanged with a peer");
            }
        }
    }
}
