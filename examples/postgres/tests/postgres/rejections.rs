//! What the follower rejects, and the remedy for each.

use std::fs;
use std::process::Command;

use applyonce::{Store, Transaction};

use crate::server::run_command;
use crate::{Follower, start_server};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, body text); INSERT INTO t VALUES (1), (2)";
const ARE_SLOTS_INACTIVE: &str = "SELECT count(*) = 0 FROM pg_replication_slots WHERE active";

#[test]
fn a_slot_that_does_not_continue_the_store_is_rejected() {
    let server = start_server(TABLE);
    let follower = Follower::new(&server);
    let restored = Follower::new(&server);
    follower.catch_up(&[]);
    restored.assert_fails(&[], "is not this store's");
    fs::remove_dir_all(restored.get_store_path()).unwrap();
    run_command(
        Command::new("cp").arg("-r").args([follower.get_store_path(), restored.get_store_path()]),
    );

    server.run_sql("DELETE FROM t WHERE id = 1");
    follower.catch_up(&[]);
    server.wait_for(ARE_SLOTS_INACTIVE);
    restored.assert_fails(&[], "is past changes that the store lacks");
    restored.assert_fails(&["--slot=second"], "the store follows");
    assert!(restored.catch_up(&["--slot=second", "--recopy"]));

    server.run_sql("SELECT pg_drop_replication_slot('applyonce')");
    server.run_sql("UPDATE t SET id = 3");
    follower.assert_fails(&[], "is missing");
    assert!(follower.catch_up(&["--recopy"]));

    follower
        .open_store()
        .apply(Transaction::new("other", 1 << 50).delete("public.t", "[3]"))
        .unwrap();
    follower.assert_fails(&["--recopy"], "ahead of the server");

    let other = Follower::new(&server);
    server.run_sql("SELECT pg_create_physical_replication_slot('standby')");
    other.assert_fails(&["--slot=standby", "--recopy"], "is not this database's");
    assert_eq!(other.run_once(&["--slot=x\" PHYSICAL"]), Some(2), "{}", other.read_stderr());
    Store::builder(other.get_store_path()).open().unwrap().write(|tx| tx.delete("t", "k")).unwrap();
    other.assert_fails(&["--slot=third"], "holds other data");
}

#[test]
fn invalid_input_is_rejected_with_its_cause_and_nothing_is_lost() {
    let server = start_server(TABLE);
    let mut follower = Follower::new(&server);
    let address = server.address;
    let valid = server.get_connection_string();
    for (connection, expected_message) in [
        (format!("{valid} password=hunter2"), "password authentication failed"),
        (format!("{valid} password=a hunter2"), "connection string is invalid"),
        (format!("postgres://postgres:hunter2%@{address}"), "connection string is invalid"),
        (format!("postgres://postgres:a@hunter2@{address}"), "more than one @"),
        (format!("{valid} sslmode=require"), "SSL was required"),
        (format!("{valid} options=-crow_security=on"), "cannot set `options`"),
    ] {
        follower.connection = connection;
        follower.assert_fails(&[], expected_message);
        assert!(!follower.read_stderr().contains("hunter2"), "{}", follower.read_stderr());
    }
    follower.connection = valid.clone();

    server.run_sql(
        "CREATE PUBLICATION inserts FOR ALL TABLES WITH (publish = 'insert');
         CREATE PUBLICATION roots FOR ALL TABLES WITH (publish_via_partition_root);
         CREATE PUBLICATION keyless FOR TABLE t (body)",
    );
    for (publication, expected_message) in [
        ("none", "\"none\" does not exist"),
        ("inserts", "every kind of change"),
        ("roots", "publish_via_partition_root"),
        ("keyless", "table public.t has a key column"),
    ] {
        follower.publication = publication.into();
        follower.assert_fails(&[], expected_message);
    }
    follower.publication = "everything".into();
    server.run_sql(&format!(
        "DROP PUBLICATION keyless; CREATE ROLE reader LOGIN REPLICATION PASSWORD '{}';
         GRANT SELECT ON t TO reader; ALTER TABLE t ENABLE ROW LEVEL SECURITY",
        server.password
    ));
    follower.connection = format!("{valid} user=reader");
    follower.assert_fails(&[], "row-level security");
    server.run_sql("ALTER TABLE t DISABLE ROW LEVEL SECURITY");
    follower.catch_up(&[]);

    server.run_sql("CREATE TABLE keyless (n int); ALTER TABLE keyless REPLICA IDENTITY FULL");
    follower.assert_fails(&[], "table public.keyless has REPLICA IDENTITY FULL");
    server.run_sql("DROP TABLE keyless; CREATE TABLE columnless ()");
    follower.assert_fails(&[], "table public.columnless has no published column");
    server.run_sql("DROP TABLE columnless");

    let enlarge_rows = "UPDATE t SET body = repeat(id::text, 600000) || random()";
    server.run_sql(enlarge_rows);
    follower.assert_fails(&["--transaction-mib=1"], "Raise --transaction-mib");
    assert!(!follower.catch_up(&["--transaction-mib=2"]));
    server.run_sql(enlarge_rows);
    assert!(follower.catch_up(&["--transaction-mib=1", "--recopy"]));
}

#[test]
fn a_long_key_and_a_publication_that_was_missing_each_name_their_remedy() {
    let server = start_server("CREATE TABLE t (id text PRIMARY KEY)");
    let follower = Follower::new(&server);
    follower.catch_up(&[]);
    server.run_sql("INSERT INTO t VALUES (repeat('k', 1100))");
    follower.assert_fails(&[], "Shorten the key");
    server.run_sql("UPDATE t SET id = 'k'");
    follower.catch_up(&["--recopy"]);

    let create = "CREATE PUBLICATION everything FOR ALL TABLES";
    server.run_transactions(&["DROP PUBLICATION everything", "INSERT INTO t VALUES ('l')", create]);
    // PostgreSQL 18 skips such changes instead of failing, and then the new copy includes them.
    if follower.run_once(&[]) != Some(0) {
        follower.assert_printed("was missing at a change");
        follower.run_once(&["--recopy"]);
    }
    follower.assert_equal();
}
