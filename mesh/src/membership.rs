//! The set of members. Any member may change it, and concurrent changes merge: a removal is
//! permanent, and the address with the highest revision wins.

use std::collections::{BTreeMap, BTreeSet};

use applyonce::Store;
use applyonce::integration::codec;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const STATE_NAME: &str = "mesh members";
const MAX_NAME_BYTES: usize = 63;

/// One member of the mesh.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    /// The node name of its store.
    pub name: String,
    /// Its transport address, which the node does not interpret.
    pub address: String,
}

impl Member {
    /// A member called `name`, at `address`.
    pub fn new(name: impl Into<String>, address: impl Into<String>) -> Self {
        Self { name: name.into(), address: address.into() }
    }

    /// Checks that the name is a DNS label, so that a certificate can contain it.
    ///
    /// # Errors
    /// [`Error::BadName`] if it is not.
    pub fn check_name(&self) -> Result<()> {
        let is_allowed =
            |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        let is_label = (1..=MAX_NAME_BYTES).contains(&self.name.len())
            && self.name.bytes().all(is_allowed)
            && self.name.trim_matches('-') == self.name;
        if is_label { Ok(()) } else { Err(Error::BadName(self.name.clone())) }
    }
}

/// A secret with which a node that has a valid certificate may add itself to the mesh.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JoinSecret([u8; 16]);

impl JoinSecret {
    /// A secret of these `bytes`, which should be random. Members store and exchange them.
    pub fn new(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }
}

impl std::fmt::Debug for JoinSecret {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("JoinSecret(..)")
    }
}

/// Of two entries for one name, the greater wins.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Entry {
    is_removed: bool,
    revision: u64,
    address: String,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Membership {
    entries: BTreeMap<String, Entry>,
    /// The join secrets. A node gets one from its configuration, or from a member.
    secrets: BTreeSet<JoinSecret>,
}

impl Membership {
    /// Loads the stored membership, which is empty in a new store.
    pub fn load(store: &Store) -> Result<Self> {
        let Some(row) = store.node_state(STATE_NAME, b"")? else { return Ok(Self::default()) };
        // Protocol version 1 stored the entries alone.
        let decode_entries = || Some(Self { entries: codec::decode(&row)?, ..Self::default() });
        codec::decode(&row).or_else(decode_entries).ok_or_else(Error::create_corrupt_state_error)
    }

    /// Adds `join_secret`, and those of the configured `members` that have no entry.
    pub fn apply_config(
        &mut self,
        members: &[Member],
        join_secret: Option<JoinSecret>,
    ) -> Result<()> {
        for member in members {
            member.check_name()?;
            let entry = Entry { is_removed: false, revision: 0, address: member.address.clone() };
            let known = self.entries.entry(member.name.clone()).or_insert_with(|| entry.clone());
            // The configured address applies until `add_member` changes it.
            if known.revision == 0 && !known.is_removed {
                *known = entry;
            }
        }
        self.secrets.extend(join_secret);
        Ok(())
    }

    pub fn add_secret_if_none(&mut self, secret: JoinSecret) {
        if self.secrets.is_empty() {
            self.secrets.insert(secret);
        }
    }

    pub fn shares_secret(&self, other: &Self) -> bool {
        !self.secrets.is_disjoint(&other.secrets)
    }

    /// Whether `name` was added or moved in a running mesh.
    pub fn was_added(&self, name: &str) -> bool {
        self.entries.get(name).is_some_and(|entry| entry.revision > 0)
    }

    pub fn is_removed(&self, name: &str) -> bool {
        self.entries.get(name).is_some_and(|entry| entry.is_removed)
    }

    pub fn list_removed(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().filter(|(_, entry)| entry.is_removed).map(|(name, _)| name.as_str())
    }

    pub fn save(&self, store: &Store) -> Result<()> {
        Ok(store.set_node_state(STATE_NAME, &[(Vec::new(), Some(codec::encode(self)))])?)
    }

    pub fn members(&self) -> impl Iterator<Item = Member> {
        self.names().map(|name| Member::new(name, &self.entries[name].address))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> + Clone {
        self.entries.iter().filter(|(_, entry)| !entry.is_removed).map(|(name, _)| name.as_str())
    }

    pub fn check_member(&self, name: &str) -> Result<()> {
        match self.entries.get(name) {
            Some(entry) if entry.is_removed => Err(Error::Removed(name.into())),
            Some(_) => Ok(()),
            None => Err(Error::NotAMember(name.into())),
        }
    }

    /// Lists the current and removed members, each with whether it is removed.
    pub fn list_all(&self) -> impl Iterator<Item = (&str, bool)> {
        self.entries.iter().map(|(name, entry)| (name.as_str(), entry.is_removed))
    }

    /// Returns a copy with `member` added, or moved to its new address.
    pub fn with_member(&self, member: Member) -> Result<Self> {
        member.check_name()?;
        let known = self.entries.get(&member.name);
        if known.is_some_and(|known| known.is_removed) {
            return Err(Error::Removed(member.name));
        }
        let revision = known.map_or(1, |known| known.revision.saturating_add(1));
        Ok(self.with_entry(
            member.name,
            Entry { is_removed: false, revision, address: member.address },
        ))
    }

    pub fn without_member(&self, name: &str) -> Result<Self> {
        if !self.entries.contains_key(name) {
            return Err(Error::NotAMember(name.into()));
        }
        if self.names().all(|member| member == name) {
            return Err(Error::Refused("the last member cannot be removed"));
        }
        Ok(self.with_removal(name))
    }

    pub fn with_removal(&self, name: &str) -> Self {
        let mut changed = self.clone();
        changed.entries.entry(name.into()).and_modify(|entry| entry.is_removed = true);
        changed
    }

    fn with_entry(&self, name: String, entry: Entry) -> Self {
        let mut changed = self.clone();
        changed.entries.insert(name, entry);
        changed
    }

    pub fn merged_with(&self, other: &Self) -> Self {
        let mut merged = self.clone();
        for (name, theirs) in &other.entries {
            let ours = merged.entries.entry(name.clone()).or_insert_with(|| theirs.clone());
            // Configured addresses (revision 0) may differ between members, and are not merged.
            if (theirs.is_removed || theirs.revision > 0) && *theirs > *ours {
                *ours = theirs.clone();
            }
        }
        merged.secrets.extend(&other.secrets);
        merged
    }
}
