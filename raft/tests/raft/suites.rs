//! openraft's own tests of a storage implementation.

use std::io;

use applyonce_raft::{Answer, Refused, StateMachine};
use applyonce_tests::{Engine, create_temp_directory, on_each_engine, read_records};
use openraft::StorageError;
use openraft::testing::log::{ApplicationStoreBuilder, ApplicationSuite, StoreBuilder, Suite};
use openraft::testing::{blank_ent, membership_ent};
use openraft::type_config::TypeConfigExt;
use openraft::type_config::alias::EntryOf;
use tempfile::TempDir;

use crate::command::{Reply, Request, Types, read_value};
use crate::fixture::{create_entry, create_insert_entry};
use crate::log::MemoryLog;

on_each_engine!(the_storage_suite_passes, responses_do_not_depend_on_how_entries_are_grouped);

fn the_storage_suite_passes(engine: Engine) {
    Types::run(Suite::test_all(TestStoreBuilder(engine))).unwrap();
}

fn responses_do_not_depend_on_how_entries_are_grouped(engine: Engine) {
    Types::run(ApplicationSuite::test_all(&TestStoreBuilder(engine))).unwrap();
}

struct TestStoreBuilder(Engine);

impl StoreBuilder<Types, MemoryLog, StateMachine<Types>, TempDir> for TestStoreBuilder {
    async fn build(
        &self,
    ) -> Result<(TempDir, MemoryLog, StateMachine<Types>), StorageError<Types>> {
        let directory = create_temp_directory();
        let machine =
            StateMachine::open(self.0.builder(&directory.path().join("store")), &directory);
        Ok((directory, MemoryLog::default(), machine.unwrap()))
    }
}

impl ApplicationStoreBuilder<Types, MemoryLog, StateMachine<Types>, TempDir> for TestStoreBuilder {
    type State = Vec<(Vec<u8>, Option<String>)>;

    fn entries(&self) -> Vec<EntryOf<Types>> {
        vec![
            membership_ent::<Types>(0, 0, 0, vec![[0, 1, 2].into()]),
            blank_ent::<Types>(1, 0, 1),
            create_insert_entry(2, "a", "1"),
            create_insert_entry(3, "a", "2"),
            create_insert_entry(4, "", "3"),
            create_entry(5, Request::swap("a", Some("1"), "4")),
            create_insert_entry(6, "b", "5"),
            create_entry(7, Request::forget("b", "request")),
            create_entry(8, Request::swap("b", Some("5"), "6")),
            create_insert_entry(9, "b", "7"),
        ]
    }

    fn expected_responses(&self) -> Vec<Answer<Reply>> {
        let mut responses: Vec<_> = (0..10).map(|_| Ok(Reply::Done)).collect();
        responses[3] = Ok(Reply::Found(Some("1".into())));
        responses[4] = Err(Refused { reason: applyonce::Invalid::Empty("key").to_string() });
        responses[8] = Ok(Reply::Found(None));
        responses
    }

    fn expected_state(&self) -> Self::State {
        vec![("a".into(), Some("4".into())), ("b".into(), Some("7".into()))]
    }

    async fn read_state(&self, machine: &mut StateMachine<Types>) -> io::Result<Self::State> {
        Ok(read_records(machine.store())
            .iter()
            .map(|record| (record.key().into(), read_value(record)))
            .collect())
    }
}
