//! The follower is killed, and the server restarted, under load.

use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use applyonce_tests::spawn_child;
use applyonce_tests::{Engine, on_each_engine};

use crate::follower::format_engine_option;
use crate::server::{Postgres, find_program, run_command};
use crate::{Follower, start_server};

on_each_engine!(every_table_is_equal_after_kills_and_a_restart_under_load);

const KILL_COUNT: usize = 20;

const SCHEMA: &str = "
    CREATE TABLE documents (id int PRIMARY KEY, edits int, body text);
    INSERT INTO documents SELECT n, 0, random_text(200) FROM generate_series(1, 50) n;
    CREATE TABLE events (id serial PRIMARY KEY, note text)";

/// Deletes, key changes and large values. The lock prevents two clients from writing the same key.
const WORKLOAD_SCRIPT: &str = r"
    \set id random(1, 60)
    \set other random(1, 60)
    \set account random(1, 100000 * :scale)
    \set size random_exponential(1, 5000, 10)
    BEGIN;
    LOCK documents;
    DELETE FROM documents WHERE id = :other;
    UPDATE documents SET id = :other, edits = edits + 1 WHERE id = :id;
    INSERT INTO documents VALUES (:id, 0, random_text(:size)) ON CONFLICT DO NOTHING;
    UPDATE documents SET edits = edits + 1 WHERE id = :id + 1;
    DELETE FROM pgbench_accounts WHERE aid = :account;
    UPDATE pgbench_accounts SET aid = -aid WHERE aid = :account + 1;
    INSERT INTO events (note) VALUES (NULL), ('');
    END;";

fn create_pgbench_command(server: &Postgres, arguments: &str) -> Command {
    let mut pgbench = server.create_client_command(find_program("pgbench"));
    pgbench
        .current_dir(server.get_path(""))
        .args(arguments.split(' '))
        .arg(server.get_connection_string());
    pgbench
}

fn every_table_is_equal_after_kills_and_a_restart_under_load(engine: Engine) {
    let engine_option = format_engine_option(engine);
    let server = start_server(SCHEMA);
    run_command(&mut create_pgbench_command(&server, "--initialize --init-steps=dtGp"));
    fs::write(server.get_path("workload.sql"), WORKLOAD_SCRIPT).unwrap();
    let start_load = || {
        let mut load =
            create_pgbench_command(&server, "-n -c3 -R300 -T3600 -btpcb-like@4 -fworkload.sql@1");
        spawn_child(load.stdout(Stdio::null()).stderr(Stdio::null()))
    };
    let follower = Follower::new(&server);
    let mut load = start_load();

    for kill_index in 0..KILL_COUNT {
        let mut process = follower.spawn(&[&engine_option]);
        // The first kills occur during slot creation, and during the copy.
        let stages = &["creating", "copying", "following"][(kill_index / 2).min(2)..];
        follower.run_until(&mut process, || {
            stages.iter().any(|stage| follower.read_stderr().contains(stage))
        });
        if kill_index == 8 {
            server.run_sql("TRUNCATE events, pgbench_history");
        }
        if kill_index == 12 {
            assert_eq!(load.try_wait().unwrap(), None, "pgbench should still run");
            server.run_pg_ctl("restart -mimmediate");
            load = start_load();
            follower.wait_for_confirmation(&mut process);
        }
        // The delay only randomizes the time of the kill.
        let max_delay_millis = if kill_index == 0 { 1 } else { 250 };
        thread::sleep(Duration::from_millis(fastrand::u64(..max_delay_millis)));
        assert_eq!(process.try_wait().unwrap(), None, "{}", follower.read_stderr());
    }

    server.wait_for("SELECT count(*) > 0 FROM events");
    assert_eq!(load.try_wait().unwrap(), None, "pgbench should still run");
    drop(load);
    server.wait_for("SELECT count(*) = 0 FROM pg_stat_activity WHERE application_name = 'pgbench'");
    assert!(!follower.catch_up(&[]), "no table should need another copy");
}

#[test]
fn an_interrupted_copy_leaves_no_stale_row() {
    // The large rows exceed the import's buffer, which forces a flush.
    let server = start_server(
        "CREATE TABLE a_keyed (id int PRIMARY KEY);
         CREATE TABLE b_dropped (id int);
         CREATE TABLE c_large (id int PRIMARY KEY, body text);
         INSERT INTO a_keyed VALUES (1), (2);
         INSERT INTO b_dropped VALUES (1);
         INSERT INTO c_large SELECT n, repeat('x', 1000000) FROM generate_series(1, 30) n;
         INSERT INTO c_large VALUES (31, repeat('x', 3000000))",
    );
    let follower = Follower::new(&server);
    // Unlike a kill, the oversized last row interrupts the copy deterministically.
    follower.assert_fails(&["--value-mib=2"], "table public.c_large");
    assert!(follower.open_store().get("public.a_keyed", "[2]").unwrap().exists());

    server.run_sql(
        "DELETE FROM a_keyed WHERE id = 2; DROP TABLE b_dropped; DELETE FROM c_large WHERE id > 1",
    );
    assert!(follower.catch_up(&[]));
}
