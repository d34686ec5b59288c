//! Only errors that can clear without intervention are retried.

use crate::{Follower, start_server};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)";
const DISCONNECT_READER: &str =
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'reader'";

#[test]
fn an_error_that_would_recur_stops_the_follower() {
    let server = start_server(TABLE);
    server.run_sql("CREATE PUBLICATION filtered FOR TABLE t WHERE (10 / id > 0)");
    let mut follower = Follower::new(&server);
    follower.publication = "filtered".into();
    follower.catch_up(&[]);

    server.run_sql("INSERT INTO t VALUES (0)");
    follower.assert_fails(&[], "division by zero");
    follower.assert_fails(&["--recopy"], "division by zero");

    // A copy needs a second, temporary slot.
    server.run_transactions(&["DELETE FROM t", "ALTER SYSTEM SET max_replication_slots = 1"]);
    server.run_pg_ctl("restart -mfast");
    follower.assert_fails(&[], "max_replication_slots");
}

#[test]
fn a_terminated_connection_is_retried_but_a_rejected_login_is_not() {
    let server = start_server(TABLE);
    let follower = server.create_reader(&[]);
    let mut process = follower.start_following();
    server.run_transactions(&[DISCONNECT_READER, "INSERT INTO t VALUES (2)"]);
    follower.wait_for_confirmation(&mut process);

    server.run_transactions(&["ALTER ROLE reader NOLOGIN", DISCONNECT_READER]);
    assert_eq!(follower.wait_for_exit(&mut process), Some(1));
    follower.assert_printed("not permitted to log in");
    follower.assert_equal();
}

#[test]
fn a_copy_that_fails_because_of_concurrent_ddl_is_retried() {
    let server = start_server(TABLE);
    let follower = Follower::new(&server);
    follower.catch_up(&[]);

    for concurrent_ddl in ["ALTER TABLE u ADD n int DEFAULT 7", "DROP TABLE u"] {
        server.run_sql("DROP TABLE IF EXISTS u; CREATE TABLE u AS SELECT 1 AS id");
        let _blocker = server.block_slot_creation();
        let mut process = follower.spawn(&["--once"]);
        follower.run_until(&mut process, || server.is_slot_creation_blocked());
        server.run_sql(concurrent_ddl);
        server.unblock_slot_creation();

        assert_eq!(follower.wait_for_exit(&mut process), Some(0), "{}", follower.read_stderr());
        follower.assert_printed("table public.u changed during its copy");
        follower.assert_equal();
    }
}
