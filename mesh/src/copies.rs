//! The registry of all members' backups and snapshots. It is replicated, so that an entry survives
//! the loss of the store that made the copy.

use std::collections::BTreeSet;

use applyonce::integration::codec;
use applyonce::{EarlierCopy, Store};
use serde::{Deserialize, Serialize};

use crate::hash::hash_value;
use crate::{Error, Result};

const STATE_NAME: &str = "mesh copies";
const COPIES_PER_PAGE: usize = 64;

/// A backup or snapshot, and the member that made it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemberCopy {
    /// The member's name.
    pub member: String,
    /// The copy.
    pub copy: EarlierCopy,
}

/// A page of one node's registry. The registry is append-only within one incarnation.
#[derive(Serialize, Deserialize)]
pub(crate) struct CopyPage {
    pub total_count: u64,
    pub first_index: u64,
    pub copies: Vec<MemberCopy>,
}

pub(crate) struct CopyRegistry {
    store: Store,
    copies: Vec<MemberCopy>,
    hashes: BTreeSet<u128>,
    /// The store's number for the last of its own copies that is in the list.
    last_own_number: u64,
}

impl CopyRegistry {
    pub fn load(store: &Store) -> Result<Self> {
        let mut copies = Vec::new();
        for row in store.view().node_state(STATE_NAME) {
            copies.push(codec::decode(&row?.1).ok_or_else(Error::create_corrupt_state_error)?);
        }
        let hashes = copies.iter().map(hash_value).collect();
        Ok(Self { store: store.clone(), copies, hashes, last_own_number: 0 })
    }

    pub fn copies(&self) -> &[MemberCopy] {
        &self.copies
    }

    /// Adds the copies that the store has made since the last call. Returns whether there are any.
    pub fn add_own_copies(&mut self) -> Result<bool> {
        let mut copies = Vec::new();
        let mut last_number = self.last_own_number;
        for recorded in self.store.view().copies_after(last_number) {
            let recorded = recorded?;
            last_number = recorded.number;
            copies.push(MemberCopy { member: self.store.node().into(), copy: recorded.copy });
        }
        let has_copies = !copies.is_empty();
        self.add_copies(copies)?;
        self.last_own_number = last_number;
        Ok(has_copies)
    }

    /// Durably adds those of `copies` that are new.
    pub fn add_copies(&mut self, mut copies: Vec<MemberCopy>) -> Result<()> {
        copies.retain(|copy| !self.hashes.contains(&hash_value(copy)));
        if copies.is_empty() {
            return Ok(());
        }
        let create_row =
            |copy| (hash_value(copy).to_be_bytes().to_vec(), Some(codec::encode(copy)));
        self.store
            .set_node_state(STATE_NAME, &copies.iter().map(create_row).collect::<Vec<_>>())?;
        for copy in copies {
            if self.hashes.insert(hash_value(&copy)) {
                self.copies.push(copy);
            }
        }
        Ok(())
    }

    /// Returns the page that starts at `first_index`, or an empty page for `None`.
    pub fn create_page(&self, first_index: Option<u64>) -> CopyPage {
        let total_count = self.copies.len() as u64;
        let first_index = first_index.unwrap_or(total_count).min(total_count);
        let copies = self.copies[first_index as usize..].iter().take(COPIES_PER_PAGE);
        CopyPage { total_count, first_index, copies: copies.cloned().collect() }
    }
}
