//! A state machine without a cluster, driven by blocking calls.

use std::io;

use applyonce::Store;
use applyonce_raft::{Error, Snapshot, StateMachine};
use applyonce_tests::{Engine, TestStore, create_temp_directory, index};
use futures_util::stream;
use openraft::entry::RaftEntry;
use openraft::storage::RaftStateMachine;
use openraft::testing::log_id;
use openraft::type_config::TypeConfigExt;
use openraft::type_config::alias::{EntryOf, SnapshotMetaOf, SnapshotOf};
use tempfile::TempDir;

use crate::command::{Request, TABLE, Types, read_value};

pub struct RaftFixture {
    pub machine: StateMachine<Types>,
    /// The store's directory and settings. The machine has it open.
    pub node: TestStore,
    pub scratch: TempDir,
}

impl RaftFixture {
    pub fn new(engine: Engine) -> Self {
        let mut node = engine.open_with(|builder| index::install(builder).manual_maintenance());
        node.close_store();
        Self::open(node)
    }

    pub fn open(node: TestStore) -> Self {
        let scratch = create_temp_directory();
        Self { machine: StateMachine::open(node.builder(), &scratch).unwrap(), node, scratch }
    }

    pub fn store(&self) -> &Store {
        self.machine.store()
    }

    pub fn read_value(&self, key: &str) -> Option<String> {
        read_value(&self.store().get(TABLE, key).unwrap())
    }

    pub fn apply(&mut self, entries: impl IntoIterator<Item = EntryOf<Types>>) -> io::Result<()> {
        let entries: Vec<_> = entries.into_iter().map(|entry| Ok((entry, None))).collect();
        Types::run(self.machine.apply(stream::iter(entries)))
    }

    pub fn get_applied_state(&mut self) -> SnapshotMetaOf<Types> {
        let (last_log_id, last_membership) = Types::run(self.machine.applied_state()).unwrap();
        openraft::SnapshotMeta { last_log_id, last_membership }
    }

    pub fn take_snapshot(&mut self) -> SnapshotOf<Types, Snapshot> {
        Types::run(self.machine.get_current_snapshot()).unwrap().unwrap()
    }

    pub fn install(&mut self, snapshot: SnapshotOf<Types, Snapshot>) -> io::Result<()> {
        Types::run(self.machine.install_snapshot(&snapshot.meta, snapshot.snapshot))
    }
}

pub fn create_entry(index: u64, request: Request) -> EntryOf<Types> {
    RaftEntry::new_normal(log_id::<Types>(1, 0, index), request)
}

/// An entry that gives a new key a value.
pub fn create_insert_entry(index: u64, key: &str, value: &str) -> EntryOf<Types> {
    create_entry(index, Request::swap(key, None, value))
}

/// Extracts the state machine's error from the `io::Error` that wraps it for openraft.
pub fn downcast_error(result: io::Result<()>) -> Result<(), Error> {
    result.map_err(|error| error.downcast().unwrap())
}
