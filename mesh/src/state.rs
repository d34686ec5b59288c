//! A member's durable state, which is saved in both its store and its membership file. A store with
//! an older generation than the file has been wiped, restored or replaced by an older copy.

use std::collections::BTreeSet;
use std::io;
use std::path::{self, Path, PathBuf};

use applyonce::Store;
use applyonce::fs::{Disk, FileSystem};
use applyonce::integration::codec;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::hash::hash_value;
use crate::membership::Membership;
use crate::{Config, Error, MemberCopy, Result};

const STATE_NAME: &str = "mesh member state";
/// The key in [`STATE_NAME`] of the [`Paths`] row.
const PATHS_KEY: &[u8] = b"file";
const FILE_MAGIC: &[u8; 8] = b"AONCEMB1";
const FILE_EXTENSION: &str = "members";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum JoinStage {
    /// It is a founder with an empty store and has contacted no peer, so it may be the first of a
    /// new mesh.
    Bootstrapping,
    /// It was bootstrapping, and is catching up with the peers that it has contacted since.
    InitialSync,
    /// It was added, re-seeded or restored, and must reach a majority to catch up.
    Joining,
    /// It has caught up.
    Joined,
    /// It started without any state and is no founder, so it must catch up with a majority.
    AwaitingMajority,
    /// It is to join a mesh, but has no state and its configuration names no peer.
    AwaitingPeers,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct MemberState {
    pub stage: JoinStage,
    /// Incremented by each save.
    generation: u64,
    /// [`Store::restores`] when it was saved.
    restore_count: u64,
    /// The members that have not passed the barrier of a pending forget.
    pub degraded: BTreeSet<String>,
}

impl MemberState {
    /// Tells `store`, and so its feeds and its fence, that the running member has been rolled back.
    pub fn record_restore(&mut self, store: &Store) -> Result<()> {
        store.note_restore()?;
        self.restore_count = store.restores()?;
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
struct FileContents {
    node: String,
    state: MemberState,
    membership: Membership,
    own_copies: Vec<MemberCopy>,
}

/// The paths with which the member last ran, so that its store alone leads to the membership file.
#[derive(Serialize, Deserialize)]
struct Paths {
    store: String,
    membership_file: String,
}

/// The state that a member starts with.
pub struct LoadedState {
    pub state: MemberState,
    pub membership: Membership,
    pub own_copies: Vec<MemberCopy>,
    /// Whether the store is older than the file.
    pub is_rolled_back: bool,
}

pub struct StateStorage {
    store: Store,
    path: PathBuf,
}

impl StateStorage {
    pub fn new(store: &Store, membership_file: Option<&Path>) -> Self {
        let default_path = || store.path().with_added_extension(FILE_EXTENSION);
        let path = membership_file.map_or_else(default_path, Into::into);
        Self { store: store.clone(), path: path::absolute(&path).unwrap_or(path) }
    }

    pub fn load(&self, config: &Config) -> Result<LoadedState> {
        let mut loaded = LoadedState {
            state: self.read_stored_state(config)?,
            membership: Membership::load(&self.store)?,
            own_copies: Vec::new(),
            is_rolled_back: false,
        };
        // A machine that rejoins under a new name is a new member.
        if let Some(file) = self.read_file()?.filter(|file| file.node == self.store.node()) {
            loaded.membership = loaded.membership.merged_with(&file.membership);
            loaded.own_copies = file.own_copies;
            loaded.is_rolled_back = loaded.state.generation < file.state.generation;
            if loaded.is_rolled_back {
                loaded.state.generation = file.state.generation;
                loaded.state.degraded.extend(file.state.degraded);
                let stages = [loaded.state.stage, file.state.stage];
                if stages != [JoinStage::AwaitingPeers; 2] {
                    loaded.state.stage = JoinStage::Joining;
                }
            }
        }
        if loaded.state.stage == JoinStage::AwaitingPeers && config.is_founder && !config.is_joining
        {
            loaded.state.stage = JoinStage::Bootstrapping;
        }
        loaded.membership.apply_config(&config.members, config.join_secret)?;
        Ok(loaded)
    }

    fn read_stored_state(&self, config: &Config) -> Result<MemberState> {
        let mut state = match self.store.node_state(STATE_NAME, b"")? {
            Some(row) => codec::decode(&row).ok_or_else(Error::create_corrupt_state_error)?,
            None => MemberState {
                stage: self.infer_first_stage(config)?,
                generation: 0,
                restore_count: 0,
                degraded: BTreeSet::new(),
            },
        };
        let restore_count = self.store.restores()?;
        if state.restore_count != restore_count {
            state.restore_count = restore_count;
            state.stage = JoinStage::Joining;
        }
        Ok(state)
    }

    /// The stage of a store without member state: a new one, or one of protocol version 1.
    fn infer_first_stage(&self, config: &Config) -> Result<JoinStage> {
        if config.is_joining {
            let has_peers = config.members.len() > 1;
            return Ok(if has_peers { JoinStage::Joining } else { JoinStage::AwaitingPeers });
        }
        let has_data = self.store.view().highest_version()?.0 > 0;
        let has_membership = Membership::load(&self.store)?.names().next().is_some();
        if has_data || has_membership {
            return Ok(JoinStage::Joined);
        }
        Ok(if config.is_founder { JoinStage::Bootstrapping } else { JoinStage::AwaitingMajority })
    }

    /// Writes the store first, so that a crash between the two does not look like a rollback.
    pub fn save(
        &self,
        state: &mut MemberState,
        membership: &Membership,
        copies: &[MemberCopy],
    ) -> Result<()> {
        state.generation += 1;
        let state_row = (Vec::new(), Some(codec::encode(state)));
        let paths_row = (PATHS_KEY.to_vec(), self.encode_paths());
        self.store.set_node_state(STATE_NAME, &[state_row, paths_row])?;
        let node = self.store.node().to_owned();
        let own_copies = copies.iter().filter(|copy| copy.member == node).cloned().collect();
        let contents =
            FileContents { node, state: state.clone(), membership: membership.clone(), own_copies };
        self.write_file(&contents)
    }

    /// `None` if a path is not UTF-8.
    fn encode_paths(&self) -> Option<Vec<u8>> {
        let store = resolve_store_path(&self.store)?;
        let membership_file = self.path.to_str()?.into();
        Some(codec::encode(&Paths { store, membership_file }))
    }

    fn write_file(&self, contents: &FileContents) -> Result<()> {
        let mut bytes = FILE_MAGIC.to_vec();
        codec::append(&mut bytes, contents);
        bytes.extend(xxh3_64(&bytes).to_le_bytes());
        let disk: &dyn FileSystem = &Disk;
        let written = disk.replace(&self.path, |file| file.write_at(&bytes, 0));
        written.map_err(|error| self.create_error(error))
    }

    fn read_file(&self) -> Result<Option<FileContents>> {
        match std::fs::read(&self.path) {
            Ok(bytes) => match decode_file(&bytes) {
                Some(contents) => Ok(Some(contents)),
                None => Err(self.create_error(io::Error::new(io::ErrorKind::InvalidData,
                    "it is corrupt; delete it, and set is_joining if the store is empty or restored",
                ))),
            },
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(self.create_error(error)),
        }
    }

    fn create_error(&self, source: io::Error) -> Error {
        Error::MembershipFile { path: self.path.clone(), source: source.into() }
    }
}

/// As [`Node::record_copies`](crate::Node::record_copies), for the store of a stopped member.
/// `membership_file` defaults to the one with which the member last ran. It does nothing if there
/// is no such file.
///
/// # Errors
/// If the store cannot be read, or the file cannot be read or written.
pub fn record_copies(store: &Store, membership_file: Option<&Path>) -> Result<()> {
    let last_file = read_last_membership_file(store)?;
    let storage = StateStorage::new(store, membership_file.or(last_file.as_deref()));
    let Some(mut contents) = storage.read_file()?.filter(|file| file.node == store.node()) else {
        return Ok(());
    };
    let known: BTreeSet<_> = contents.own_copies.iter().map(hash_value).collect();
    let known_count = contents.own_copies.len();
    for recorded in store.view().copies() {
        let copy = MemberCopy { member: store.node().into(), copy: recorded?.copy };
        if !known.contains(&hash_value(&copy)) {
            contents.own_copies.push(copy);
        }
    }
    if contents.own_copies.len() == known_count { Ok(()) } else { storage.write_file(&contents) }
}

/// `None` for a moved or copied store, which must not write to the original's file.
fn read_last_membership_file(store: &Store) -> Result<Option<PathBuf>> {
    let Some(row) = store.node_state(STATE_NAME, PATHS_KEY)? else { return Ok(None) };
    let paths: Paths = codec::decode(&row).ok_or_else(Error::create_corrupt_state_error)?;
    let is_same_store = resolve_store_path(store) == Some(paths.store);
    Ok(is_same_store.then(|| paths.membership_file.into()))
}

fn resolve_store_path(store: &Store) -> Option<String> {
    store.path().canonicalize().ok()?.into_os_string().into_string().ok()
}

fn decode_file(bytes: &[u8]) -> Option<FileContents> {
    let (body, checksum) = bytes.split_last_chunk()?;
    if xxh3_64(body) != u64::from_le_bytes(*checksum) {
        return None;
    }
    codec::decode(body.strip_prefix(FILE_MAGIC)?)
}
