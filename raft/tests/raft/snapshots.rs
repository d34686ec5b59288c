//! Creating and installing snapshots, and their interaction with erasure.

use std::fs;

use applyonce::Stage;
use applyonce_raft::{Error, StateMachine};
use applyonce_tests::{Engine, assert_fails, assert_no_change, index, on_each_engine};
use openraft::testing::membership_ent;

use crate::command::{Request, TABLE, Types};
use crate::fixture::{RaftFixture, create_entry, create_insert_entry, downcast_error};

on_each_engine!(
    a_snapshot_has_the_state_at_its_index_and_later_entries_apply,
    a_mismatched_or_truncated_file_installs_nothing,
    a_forget_reaches_a_follower_in_a_snapshot,
    a_purge_expires_an_unsent_snapshot_and_certificates_list_sent_ones,
    open_names_a_missing_scratch_directory,
);

const SECRET: &str = "Zq8vXw3Lk7Tn";

fn a_snapshot_has_the_state_at_its_index_and_later_entries_apply(engine: Engine) {
    let mut leader = RaftFixture::new(Engine::Lmdb);
    let mut follower = RaftFixture::new(engine);
    leader.apply([create_insert_entry(0, "a", "1")]).unwrap();
    follower.apply([create_insert_entry(0, "a", "1")]).unwrap();
    let members = membership_ent::<Types>(1, 0, 1, vec![[0, 1].into()]);
    leader.apply([members, create_entry(2, Request::swap("a", Some("1"), "2"))]).unwrap();
    let snapshot = leader.take_snapshot();
    let snapshot_state = leader.get_applied_state();
    let create_next_entries = || [create_entry(3, Request::swap("a", Some("2"), "3"))];
    leader.apply(create_next_entries()).unwrap();

    follower.install(snapshot).unwrap();
    let mut killed = RaftFixture::open(follower.node.copy());
    for fixture in [&mut follower, &mut killed] {
        assert_eq!(
            (fixture.get_applied_state(), fixture.read_value("a")),
            (snapshot_state.clone(), Some("2".into()))
        );
        fixture.apply(create_next_entries()).unwrap();
        assert_eq!(
            fixture.store().view().digest().unwrap(),
            leader.store().view().digest().unwrap()
        );
        index::assert_matches_records(fixture.store());
    }
}

fn a_mismatched_or_truncated_file_installs_nothing(engine: Engine) {
    let mut leader = RaftFixture::new(engine);
    let mut follower = RaftFixture::new(engine);
    follower.apply([create_insert_entry(0, "a", "1")]).unwrap();
    leader.apply([create_insert_entry(0, "a", "1"), create_insert_entry(1, "b", "1")]).unwrap();
    let older = leader.take_snapshot().snapshot;
    leader.apply([create_insert_entry(2, "c", "1")]).unwrap();
    let truncated = leader.take_snapshot().snapshot.into_file().unwrap();
    truncated.set_len(truncated.metadata().unwrap().len() - 1).unwrap();

    let store = follower.store().clone();
    assert_no_change(&store, || {
        let mut install = |snapshot| {
            downcast_error(
                follower.install(openraft::Snapshot { meta: leader.get_applied_state(), snapshot }),
            )
        };
        assert_fails!(install(older), Error::WrongSnapshot(_));
        assert_fails!(install(truncated.into()), Error::Store(applyonce::Error::BadStream(_)));
    });
    assert_eq!(follower.get_applied_state().last_log_id.unwrap().index, 0);
}

fn a_forget_reaches_a_follower_in_a_snapshot(engine: Engine) {
    let mut leader = RaftFixture::new(engine);
    let mut follower = RaftFixture::new(engine);
    follower.apply([create_insert_entry(0, "u", SECRET)]).unwrap();
    leader
        .apply([
            create_insert_entry(0, "u", SECRET),
            create_entry(1, Request::forget("u", "request")),
        ])
        .unwrap();
    assert!(follower.node.files_contain(SECRET));

    follower.install(leader.take_snapshot()).unwrap();
    assert_eq!(follower.read_value("u"), None);
    for fixture in [&leader, &follower] {
        fixture.store().purge().unwrap();
        let certificate = fixture.store().view().certificate(TABLE, "u").unwrap().unwrap();
        assert_eq!((certificate.stage, certificate.earlier_copies), (Stage::Physical, vec![]));
        assert!(!fixture.node.files_contain(SECRET));
    }
}

fn a_purge_expires_an_unsent_snapshot_and_certificates_list_sent_ones(engine: Engine) {
    let mut fixture = RaftFixture::new(engine);
    fixture.apply([create_insert_entry(0, "u", SECRET)]).unwrap();
    let sent = fixture.take_snapshot().snapshot;
    let unsent = fixture.take_snapshot().snapshot;
    let _file = sent.into_file().unwrap();
    assert_eq!(fs::read_dir(&fixture.scratch).unwrap().count(), 0);

    fixture.apply([create_entry(1, Request::forget("u", "request"))]).unwrap();
    fixture.store().purge().unwrap();
    assert_fails!(unsent.into_file(), Error::Store(cause) if cause.is_retryable());
    let copies = fixture.store().view().certificate(TABLE, "u").unwrap().unwrap().earlier_copies;
    assert_eq!(
        copies.iter().map(|copy| &copy.label).collect::<Vec<_>>(),
        ["Raft entries before index 1"]
    );
    fixture.take_snapshot().snapshot.into_file().unwrap();
}

fn open_names_a_missing_scratch_directory(engine: Engine) {
    let root = tempfile::tempdir().unwrap();
    let missing = root.path().join("missing");
    let opened = StateMachine::<Types>::open(engine.builder(&root.path().join("store")), &missing);
    assert_fails!(opened, Error::ScratchDirectory { directory, .. } if *directory == missing);
}
