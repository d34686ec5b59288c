//! Applying entries: atomicity, rejected commands and exclusive access.

use std::fmt;

use applyonce::{Draft, Op, Transaction, Version, Write, fields};
use applyonce_raft::{Answer, Command, Error, StateMachine};
use applyonce_tests::{Engine, assert_fails, create_temp_directory, on_each_engine, read_records};
use futures_util::stream;
use openraft::entry::RaftEntry;
use openraft::storage::RaftStateMachine;
use openraft::testing::{log_id, membership_ent};
use openraft::type_config::TypeConfigExt;
use serde::{Deserialize, Serialize};

use crate::command::{Request, Types};
use crate::fixture::{RaftFixture, create_entry, create_insert_entry, downcast_error};

on_each_engine!(
    a_kill_keeps_records_position_and_membership_together,
    an_entry_is_not_applied_twice,
    a_rejected_command_leaves_no_write_and_later_entries_apply,
    a_failed_hook_stops_the_machine_before_its_entry,
    only_the_log_writes_to_the_store,
    the_horizon_follows_the_log,
);

fn a_kill_keeps_records_position_and_membership_together(engine: Engine) {
    let mut fixture = RaftFixture::new(engine);
    let members = membership_ent::<Types>(0, 0, 0, vec![[0, 1, 2].into()]);
    // More than one batch.
    let creations = (1..=4200).map(|index| create_insert_entry(index, &index.to_string(), "v"));
    fixture.apply([members].into_iter().chain(creations)).unwrap();

    let mut killed = RaftFixture::open(fixture.node.copy());
    let applied = killed.get_applied_state();
    assert_eq!(applied.last_log_id, Some(log_id::<Types>(1, 0, 4200)));
    assert!(applied.last_membership.voter_ids().eq([0, 1, 2]));
    assert_eq!(read_records(killed.store()).len(), 4200);

    killed.apply([create_entry(4201, Request::swap("7", Some("v"), "w"))]).unwrap();
    assert_eq!(killed.read_value("7").as_deref(), Some("w"));
}

fn an_entry_is_not_applied_twice(engine: Engine) {
    let mut fixture = RaftFixture::new(engine);
    fixture.apply([create_insert_entry(0, "a", "1"), create_insert_entry(1, "b", "1")]).unwrap();
    assert_fails!(
        downcast_error(fixture.apply([create_insert_entry(0, "c", "1")])),
        Error::AlreadyApplied(0)
    );
    assert_eq!(fixture.read_value("c"), None);
    assert_eq!(fixture.get_applied_state().last_log_id.unwrap().index, 1);
}

/// Writes the key `before`, and then fails in the given way.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum TestCommand {
    Succeeds,
    Aborts,
    LongKey,
    ExplicitVersion,
    OversizedTransaction,
}

openraft::declare_raft_types!(TestTypes: D = TestCommand, R = Answer<()>);

impl fmt::Display for TestCommand {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

impl Command for TestCommand {
    type Output = ();

    fn apply(self, draft: &mut Draft) -> applyonce::Result<()> {
        draft.add("t", "before", "n", 1)?;
        assert!(draft.get("t", "before")?.exists());
        match self {
            Self::Succeeds => Ok(()),
            Self::Aborts => Err(applyonce::Error::abort("no")),
            Self::LongKey => draft.delete("t", [0; 1025]),
            Self::ExplicitVersion => draft
                .write(Write { version: Some(Version(99)), ..Write::new("t", b"k", Op::Delete) }),
            Self::OversizedTransaction => draft.put("t", "k", fields! { "a": vec![0; 2000] }),
        }
    }
}

fn a_rejected_command_leaves_no_write_and_later_entries_apply(engine: Engine) {
    let directory = create_temp_directory();
    let scratch = create_temp_directory();
    let limits = applyonce::Limits { transaction_bytes: 1000, ..Default::default() };
    let store = engine.builder(directory.path()).limits(limits);
    let mut machine = StateMachine::<TestTypes>::open(store, &scratch).unwrap();

    let failing_commands = [
        TestCommand::Aborts,
        TestCommand::LongKey,
        TestCommand::ExplicitVersion,
        TestCommand::OversizedTransaction,
    ];
    let commands =
        failing_commands.into_iter().flat_map(|command| [TestCommand::Succeeds, command]);
    let entries = commands.zip(0..).map(|(command, index)| {
        Ok((RaftEntry::new_normal(log_id::<TestTypes>(1, 0, index), command), None))
    });
    TestTypes::run(machine.apply(stream::iter(entries))).unwrap();

    assert_eq!(TestTypes::run(machine.applied_state()).unwrap().0.unwrap().index, 7);
    let [record] = read_records(machine.store()).try_into().unwrap();
    assert_eq!(record.field("n"), Some(4.into()));
}

fn a_failed_hook_stops_the_machine_before_its_entry(engine: Engine) {
    let mut node = engine.open_with(|builder| {
        builder.hook("failing", 1, |change, _| match change.new.key() {
            b"b" => Err("injected hook failure".into()),
            _ => Ok(()),
        })
    });
    node.close_store();
    let mut fixture = RaftFixture::open(node);
    let applied = fixture.apply([
        create_insert_entry(0, "a", "1"),
        create_insert_entry(1, "b", "1"),
        create_insert_entry(2, "c", "1"),
    ]);
    assert_fails!(downcast_error(applied), Error::Store(applyonce::Error::Hook { .. }));
    fixture.store().sync().unwrap();
    assert_eq!(fixture.get_applied_state().last_log_id.unwrap().index, 0);
    assert_eq!(fixture.read_value("c"), None);
}

fn only_the_log_writes_to_the_store(engine: Engine) {
    let fixture = RaftFixture::new(engine);
    assert_fails!(
        fixture.store().write(|draft| draft.delete("t", "k")),
        applyonce::Error::Follower
    );

    let [mut applied, mut imported] = [engine.open(), engine.open()];
    applied.apply(Transaction::new("b", 1)).unwrap();
    let mut import = imported.import("seed").unwrap();
    import.add(&Transaction::new("b", 1).put("t", "k", fields! { "n": 1 })).unwrap();
    import.flush().unwrap();
    drop(import);
    for node in [&mut applied, &mut imported] {
        node.close_store();
        let opened = StateMachine::<Types>::open(node.builder(), &fixture.scratch);
        assert_fails!(opened, Error::ForeignWrites);
    }
}

fn the_horizon_follows_the_log(engine: Engine) {
    let mut fixture = RaftFixture::new(engine);
    fixture
        .apply([
            create_insert_entry(0, "a", "1"),
            create_insert_entry(1, "", "refused"),
            create_insert_entry(2, "b", "1"),
        ])
        .unwrap();
    fixture.store().maintain().unwrap();
    assert_eq!(fixture.store().view().horizon().unwrap().effective, Some(Version(3)));

    fixture.apply([create_entry(3, Request::swap("a", Some("1"), "2"))]).unwrap();
    assert_eq!(fixture.read_value("a").as_deref(), Some("2"));
}
