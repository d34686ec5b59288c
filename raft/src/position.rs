//! The applied log id and the membership. They are stored as host metadata, so that commits and
//! snapshots include them.

use applyonce::{Draft, View};
use openraft::RaftTypeConfig;
use openraft::entry::RaftEntry;
use openraft::type_config::alias::{SnapshotMetaOf, StoredMembershipOf};
use serde::de::DeserializeOwned;

use crate::Result;

const APPLIED_KEY: &str = "raft/applied";
const MEMBERSHIP_KEY: &str = "raft/membership";

/// The metadata that an entry sets: its log id, and the membership if it changes that.
pub struct Position {
    pub index: u64,
    log_id_json: Vec<u8>,
    membership_json: Option<Vec<u8>>,
}

impl Position {
    pub fn from_entry<C: RaftTypeConfig>(entry: &C::Entry) -> Result<Self> {
        let mut membership_json = None;
        if let Some(membership) = entry.get_membership() {
            let stored = StoredMembershipOf::<C>::new(Some(entry.log_id()), membership);
            membership_json = Some(serde_json::to_vec(&stored)?);
        }
        let log_id_json = serde_json::to_vec(&entry.log_id())?;
        Ok(Self { index: entry.index(), log_id_json, membership_json })
    }

    /// Raft indexes start at 0, and log keys at 1.
    pub fn log_key(&self) -> u64 {
        self.index.saturating_add(1)
    }

    pub fn save(&self, draft: &mut Draft) -> applyonce::Result<()> {
        draft.set_metadata(APPLIED_KEY, Some(&self.log_id_json))?;
        if let Some(membership_json) = &self.membership_json {
            draft.set_metadata(MEMBERSHIP_KEY, Some(membership_json))?;
        }
        Ok(())
    }
}

/// Reads the last applied log id and the membership from `view`.
pub fn read_snapshot_meta<C: RaftTypeConfig>(view: &View) -> Result<SnapshotMetaOf<C>> {
    Ok(SnapshotMetaOf::<C> {
        last_log_id: read_json_or_default(view, APPLIED_KEY)?,
        last_membership: read_json_or_default(view, MEMBERSHIP_KEY)?,
    })
}

fn read_json_or_default<T: Default + DeserializeOwned>(view: &View, key: &str) -> Result<T> {
    match view.metadata(key)? {
        Some(json) => Ok(serde_json::from_slice(&json)?),
        None => Ok(T::default()),
    }
}
