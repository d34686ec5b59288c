//! Server-side settings and encodings, which must not break a copy or change its values.

use applyonce::fields;

use crate::{Follower, start_server};

const TABLE: &str = "CREATE TABLE t (id int PRIMARY KEY, body text); INSERT INTO t VALUES (1, 'é')";

#[test]
fn published_generated_columns_are_followed() {
    let server = start_server(
        "CREATE TABLE t (id int PRIMARY KEY, n int, twice int GENERATED ALWAYS AS (n * 2) STORED);
         INSERT INTO t VALUES (1, 10)",
    );
    server.require_version(18);
    server.run_sql("ALTER TABLE t ADD thrice int GENERATED ALWAYS AS (n * 3) VIRTUAL");
    let mut follower = Follower::new(&server);
    let assert_row = |follower: &Follower, expected: applyonce::Fields| {
        let record = follower.open_store().get("public.t", "[1]").unwrap();
        assert_eq!(record.fields(), Some(expected.as_ref()));
    };
    follower.catch_up(&[]);
    assert_row(&follower, fields! { "id": 1, "n": 10 });

    server.run_sql(
        "ALTER PUBLICATION everything SET (publish_generated_columns = stored);
         CREATE TABLE keyed (n int, id int GENERATED ALWAYS AS (-n) STORED PRIMARY KEY);
         INSERT INTO keyed VALUES (1), (2)",
    );
    assert!(follower.catch_up(&[]));
    assert_row(&follower, fields! { "id": 1, "n": 10, "twice": 20 });
    server.run_sql(
        "UPDATE t SET n = 11; INSERT INTO t VALUES (2, 5);
         UPDATE keyed SET n = 3 WHERE n = 1; DELETE FROM keyed WHERE n = 2",
    );
    assert!(!follower.catch_up(&[]));
    assert_row(&follower, fields! { "id": 1, "n": 11, "twice": 22 });
    assert!(follower.open_store().get("public.keyed", "[-3]").unwrap().exists());

    server.run_sql("ALTER TABLE t ALTER twice SET EXPRESSION AS (n + n + 1)");
    assert!(follower.catch_up(&[]));

    // A column list publishes a generated column without the option.
    server.run_sql("CREATE PUBLICATION listed FOR TABLE t (id, twice)");
    follower.publication = "listed".into();
    follower.catch_up(&["--recopy"]);
    server.run_sql("UPDATE t SET n = 12");
    assert!(!follower.catch_up(&[]));
    assert_row(&follower, fields! { "id": 1, "twice": 25 });
}

#[test]
fn transaction_timeout_does_not_interrupt_a_copy() {
    let server = start_server(TABLE);
    server.require_version(17);
    server.run_sql("INSERT INTO t SELECT generate_series(2, 5000)");
    let follower = server.create_reader(&["transaction_timeout = '1ms'"]);
    assert!(follower.catch_up(&[]));
    assert!(!follower.read_stderr().contains("warning"), "{}", follower.read_stderr());
}

#[test]
fn other_timeouts_do_not_interrupt_the_follower() {
    let server = start_server(TABLE);
    let follower = server.create_reader(&[
        "statement_timeout = '1ms'",
        "lock_timeout = '1ms'",
        "idle_in_transaction_session_timeout = '1ms'",
        "idle_session_timeout = '100ms'",
        "wal_sender_timeout = '10ms'",
    ]);
    let _blocker = server.block_slot_creation();
    let mut process = follower.spawn(&[]);
    let has_warned = || follower.read_stderr().contains("warning");
    follower.run_until(&mut process, || server.is_slot_creation_blocked() || has_warned());
    assert!(!has_warned(), "{}", follower.read_stderr());
    server.unblock_slot_creation();

    follower.run_until(&mut process, || follower.read_stderr().contains("following"));
    server.run_sql("INSERT INTO t VALUES (2)");
    follower.wait_for_confirmation(&mut process);
    drop(process);
    assert!(!has_warned(), "{}", follower.read_stderr());
    follower.assert_equal();
}

#[test]
fn session_defaults_change_no_name_value_or_row_filter() {
    let server = start_server(
        r"CREATE TABLE t (id int PRIMARY KEY, body text, time timestamptz, span interval,
              ratio float8, raw bytea, class regclass);
          CREATE PUBLICATION filtered FOR TABLE t WHERE (body = ANY ('{é\\,NULL}'))",
    );
    let mut follower = server.create_reader(&[
        "client_encoding = 'LATIN1'",
        "DateStyle = 'SQL, DMY'",
        "TimeZone = 'Asia/Tokyo'",
        "IntervalStyle = 'iso_8601'",
        "extra_float_digits = -10",
        "bytea_output = 'escape'",
        "quote_all_identifiers = on",
        "standard_conforming_strings = off",
        "array_nulls = off",
        "default_transaction_isolation = 'serializable'",
        "default_transaction_read_only = on",
        "default_transaction_deferrable = on",
    ]);
    follower.publication = "filtered".into();
    for (id, is_copied) in [(1, true), (2, false)] {
        server.run_sql(&format!(
            r"INSERT INTO t VALUES
                  ({id}, 'é\', '2020-01-02 03:04Z', '1 day', 0.1234567890123, '\x00', 'pg_class');
              INSERT INTO t VALUES (-{id}, 'NULL')"
        ));
        assert_eq!(follower.catch_up(&[]), is_copied);
    }
}

#[test]
fn text_that_cannot_be_converted_to_utf8_stops_the_follower_with_its_cause() {
    let mut server = start_server("");
    // 0x81 is invalid in UTF-8, and has no character in WIN1252.
    for encoding in ["SQL_ASCII", "WIN1252"] {
        server.run_sql(&format!(
            r#"CREATE DATABASE "{encoding}" ENCODING '{encoding}' TEMPLATE template0"#
        ));
        server.database = encoding;
        server.run_sql(&format!("{TABLE}; CREATE PUBLICATION everything FOR ALL TABLES"));
        let slot = format!("--slot={}", encoding.to_lowercase());
        let follower = Follower::new(&server);
        follower.catch_up(&[&slot]);

        server.run_sql(&format!(r"INSERT INTO t VALUES (2, convert_from('\x81', '{encoding}'))"));
        follower.assert_fails(&[&slot], "slot has text that the server cannot convert to UTF-8");
        follower.assert_fails(&[&slot, "--recopy"], "table public.t has text that");
        follower.assert_printed("0x81");
        server.run_sql("UPDATE t SET body = 'ü' WHERE id = 2");
        assert!(follower.catch_up(&[&slot, "--recopy"]));
    }
}
