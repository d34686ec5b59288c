//! A server restored from a disk snapshot, which keeps its system id, timeline and slots.

use applyonce::Receipts;
use applyonce_tests::{Engine, on_each_engine};
use serde_json::{Map, Value as Json};

use crate::follower::format_engine_option;
use crate::{Follower, Postgres, start_server};

on_each_engine!(
    the_rejection_of_a_rolled_back_server_is_durable,
    a_rolled_back_server_that_is_already_past_the_store_is_rejected,
    a_slot_that_is_only_behind_needs_no_copy_even_with_first_release_state,
);

const SCHEMA: &str = "
    CREATE TABLE t (id int PRIMARY KEY, body text); INSERT INTO t VALUES (1, 'old');
    CREATE TABLE unpublished (id int PRIMARY KEY);
    DROP PUBLICATION everything; CREATE PUBLICATION everything FOR TABLE t";
const NO_CHANGE: &str = "SELECT";

fn take_snapshot(server: &Postgres) {
    server.copy_while_stopped("data", "snapshot");
}

fn restore_snapshot(server: &Postgres) {
    server.copy_while_stopped("snapshot", "data");
}

/// Advances the LSN by `segment_count` WAL segments, without a published change.
fn advance_wal(server: &Postgres, segment_count: usize) {
    let switch = ["SELECT pg_current_xact_id()", "SELECT pg_switch_wal()"];
    server.run_transactions(&switch.repeat(segment_count));
    server.run_sql("CREATE TEMPORARY TABLE flushed ()");
}

fn the_rejection_of_a_rolled_back_server_is_durable(engine: Engine) {
    let server = start_server(SCHEMA);
    let follower = Follower::new(&server);
    follower.catch_up(&[&format_engine_option(engine)]);

    // With no lost change, only the stored rejection makes the later starts fail.
    for lost_change in ["INSERT INTO t VALUES (2, 'lost')", NO_CHANGE] {
        take_snapshot(&server);
        server.run_sql(lost_change);
        advance_wal(&server, 1);
        follower.catch_up(&[]);
        restore_snapshot(&server);
        follower.assert_fails(&[], "ahead of the server");
        follower.assert_fails(&["--recopy"], "ahead of the server");

        advance_wal(&server, 2);
        follower.assert_fails(&[], "has diverged");
        follower.assert_fails(&[], "has diverged");
        assert!(follower.catch_up(&["--recopy"]));
        server.run_sql("UPDATE t SET body = body || '!'");
        assert!(!follower.catch_up(&[]));
    }
}

fn a_rolled_back_server_that_is_already_past_the_store_is_rejected(engine: Engine) {
    let server = start_server(SCHEMA);
    let follower = Follower::new(&server);
    follower.catch_up(&[&format_engine_option(engine)]);

    for (lost_change, new_change) in [
        // Equal sizes, so the commits can have the same LSN and xid.
        ("INSERT INTO t VALUES (2, 'lost')", "INSERT INTO t VALUES (2, 'kept')"),
        ("INSERT INTO t VALUES (3, 'lost')", NO_CHANGE),
        (NO_CHANGE, "INSERT INTO t VALUES (4, 'kept')"),
    ] {
        take_snapshot(&server);
        server.run_sql(lost_change);
        advance_wal(&server, 1);
        follower.catch_up(&[]);
        let rows_before = follower.read_stored_rows();

        restore_snapshot(&server);
        server.run_sql(new_change);
        advance_wal(&server, 2);
        server.run_sql("UPDATE t SET body = body || '!'");
        follower.assert_fails(&[], "has diverged");
        follower.assert_fails(&[], "has diverged");
        assert_eq!(follower.read_stored_rows(), rows_before);
        assert!(follower.catch_up(&["--recopy"]));
    }
}

fn a_slot_that_is_only_behind_needs_no_copy_even_with_first_release_state(engine: Engine) {
    let server = start_server(SCHEMA);
    let follower = Follower::new(&server);
    follower.catch_up(&[&format_engine_option(engine)]);

    // Without a commit after the copy, a restart that moves the slot back can repeat the copy.
    server.run_sql("UPDATE t SET body = 'new'");
    follower.catch_up(&[]);

    // A crash loses the slot's latest confirmations, but no WAL.
    server.copy_while_stopped("data/pg_replslot", "slots");
    server.run_transactions(&[
        "INSERT INTO t VALUES (2, random_text(200))",
        "TRUNCATE t; INSERT INTO t VALUES (3, 'new')",
        "INSERT INTO unpublished VALUES (1)",
    ]);
    let end_lsn = server.run_sql("SELECT pg_current_wal_flush_lsn()");
    follower.catch_up(&[]);
    server.copy_while_stopped("slots", "data/pg_replslot");
    let is_behind = format!("SELECT confirmed_flush_lsn < '{end_lsn}' FROM pg_replication_slots");
    assert_eq!(server.run_sql(&is_behind), "t");

    convert_to_first_release_state(&follower);
    server.run_sql("INSERT INTO t VALUES (4, 'new')");
    assert!(!follower.catch_up(&[]));
}

/// Leaves only the fields that the first release stored, and asserts that they keep their names.
fn convert_to_first_release_state(follower: &Follower) {
    edit_state(follower, retain_first_release_fields);
}

fn retain_first_release_fields(state: &mut Map<String, Json>) {
    let state_fields = ["upstream", "has_slot", "tables", "copied_at", "files"];
    state.retain(|name, _| state_fields.contains(&&**name));
    assert_eq!(state.len(), state_fields.len());

    let table = state["tables"]["public.t"].as_object().unwrap();
    let mut table_fields = Vec::from_iter(table.keys());
    table_fields.sort();
    assert_eq!(
        table_fields,
        ["columns", "history", "id", "identity", "key", "name", "path", "toast"]
    );
    assert_eq!(table["columns"][0], serde_json::json!({"name": "id", "kind": 23}));
}

fn edit_state(follower: &Follower, edit: impl FnOnce(&mut Map<String, Json>)) {
    let store = follower.open_store();
    let json = store.view().metadata("postgres").unwrap().unwrap();
    let mut state = serde_json::from_slice(&json).unwrap();
    edit(&mut state);
    let mut import = store.import("postgres").unwrap();
    import.set_metadata("postgres", Some(&serde_json::to_vec(&state).unwrap())).unwrap();
    import.finish(&Receipts::default()).unwrap();
}

#[test]
fn a_copy_that_was_rolled_back_is_repeated() {
    assert_rolled_back_copy_is_repeated(|_, _| {});
}

#[test]
fn a_copy_that_was_rolled_back_without_a_restart_is_repeated() {
    // A server that is resumed from a snapshot of its memory keeps its start time.
    assert_rolled_back_copy_is_repeated(|server, follower| {
        let start_time = server
            .run_sql("SET DateStyle = ISO; SET TimeZone = UTC; SELECT pg_postmaster_start_time()");
        let start_time = start_time.lines().last().unwrap();
        edit_state(follower, |state| state["server_start_time"] = start_time.into());
    });
}

fn assert_rolled_back_copy_is_repeated(after_restore: fn(&Postgres, &Follower)) {
    let server = start_server(SCHEMA);
    let follower = Follower::new(&server);
    follower.catch_up(&[]);

    // Both histories have the same xids and catalog rows, and the slot sends nothing in either.
    let publish_row = |id: u32| {
        server.run_transactions(&[
            &format!("INSERT INTO unpublished VALUES ({id})"),
            "ALTER PUBLICATION everything ADD TABLE unpublished",
        ])
    };
    take_snapshot(&server);
    publish_row(1);
    assert!(follower.catch_up(&[]));
    restore_snapshot(&server);
    after_restore(&server, &follower);
    publish_row(2);
    advance_wal(&server, 1);
    assert!(follower.catch_up(&[]));
}

#[test]
fn a_history_that_cannot_be_compared_is_replaced_by_a_copy() {
    let server = start_server(SCHEMA);
    let follower = server.create_reader(&["work_mem = '64kB'"]);
    follower.catch_up(&[]);

    // The store's log lacks the commits that --recopy skipped.
    take_snapshot(&server);
    server.run_sql("INSERT INTO t VALUES (2, 'lost')");
    follower.catch_up(&["--recopy"]);
    restore_snapshot(&server);
    advance_wal(&server, 1);
    assert!(follower.catch_up(&[]));
    follower.assert_printed("cannot rule out a rollback");

    // The server cannot buffer the unconfirmed changes.
    take_snapshot(&server);
    advance_wal(&server, 1);
    follower.catch_up(&[]);
    restore_snapshot(&server);
    server.run_sql("INSERT INTO t SELECT n, random_text(10) FROM generate_series(2, 1000) n");
    server.run_sql("ALTER ROLE reader SET temp_file_limit = 0");
    advance_wal(&server, 2);
    assert!(follower.catch_up(&[]));
    follower.assert_printed("temp_file_limit");
}

#[test]
fn connecting_to_another_server_by_mistake_does_not_affect_later_starts() {
    let server = start_server(SCHEMA);
    let other_server = start_server(SCHEMA);
    advance_wal(&server, 1);
    let mut follower = Follower::new(&server);
    follower.catch_up(&[]);

    follower.server = &other_server;
    follower.connection = other_server.get_connection_string();
    follower.assert_fails(&[], "ahead of the server");
    follower.server = &server;
    follower.connection = server.get_connection_string();
    assert!(!follower.catch_up(&[]));
}
