//! Each kind of change to rows and to tables.

use applyonce::{Value, fields};

use crate::{Follower, start_server};

#[test]
fn every_kind_of_row_change_is_followed_without_a_copy() {
    let server = start_server(
        r#"CREATE TABLE plain (id int PRIMARY KEY, note text, body text);
        CREATE TABLE full_identity (LIKE plain INCLUDING ALL);
        ALTER TABLE full_identity REPLICA IDENTITY FULL;
        CREATE TABLE indexed (id int NOT NULL, note text, body text, other serial PRIMARY KEY);
        CREATE UNIQUE INDEX by_id ON indexed (id) INCLUDE (note);
        ALTER TABLE indexed REPLICA IDENTITY USING INDEX by_id;
        CREATE TABLE partitioned (LIKE plain INCLUDING ALL) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF partitioned FOR VALUES FROM (0) TO (10);
        CREATE TABLE high PARTITION OF partitioned DEFAULT;
        CREATE TABLE pairs (a text, b text, note text, PRIMARY KEY (b, a));
        ALTER TABLE pairs ALTER a SET STORAGE EXTERNAL;
        CREATE TABLE keyless (note text);
        CREATE TABLE nothing (id int PRIMARY KEY);
        ALTER TABLE nothing REPLICA IDENTITY NOTHING;
        CREATE TABLE types (id bigint PRIMARY KEY, yes bool, day timestamptz, raw bytea, n numeric,
            doc jsonb, padded char(3), "odd "" name" text, twice bigint GENERATED ALWAYS AS (id * 2) STORED)"#,
    );
    let build_inserts = |id| {
        format!(
            r#"INSERT INTO types VALUES ({id}, true, '2020-01-02 03:04Z', '\x00ff', 1.50, 'null', 'a', E'\\N\t"é\n');
            INSERT INTO keyless VALUES ('same'), ('same'), (NULL); INSERT INTO nothing VALUES ({id})"#
        )
    };
    let keyed_tables = ["plain", "full_identity", "indexed", "partitioned"];
    let expand_for_keyed_tables =
        |statements: &str| keyed_tables.map(|table| statements.replace('@', table)).join(";");
    server.run_sql(&build_inserts(1));
    server.run_sql(&expand_for_keyed_tables(
        "INSERT INTO @ SELECT n, 'first', random_text(200) FROM generate_series(1, 5) n",
    ));
    let follower = Follower::new(&server);
    assert!(follower.catch_up(&[]));

    server.run_transactions(&[
        &build_inserts(2),
        &expand_for_keyed_tables("UPDATE @ SET note = NULL WHERE id = 1"),
        &expand_for_keyed_tables("UPDATE @ SET id = 12 WHERE id = 2"),
        &expand_for_keyed_tables("UPDATE @ SET id = 2, body = 'short' WHERE id = 3; DELETE FROM @ WHERE id = 4"),
        // The unchanged TOASTed value exists only in the same transaction.
        &expand_for_keyed_tables(
            "UPDATE @ SET body = random_text(200) WHERE id = 5; UPDATE @ SET id = 6 WHERE id = 5;
             UPDATE @ SET id = 5, note = 'back' WHERE id = 6",
        ),
        r#"INSERT INTO pairs VALUES ('', ''), ('a","b', 'c'), ('b', 'c","a'), ('x', 'y');
           UPDATE pairs SET a = 'z' WHERE a = 'x'"#,
        // In a wide row the key itself is TOASTed.
        "ALTER TABLE pairs SET (toast_tuple_target = 128); INSERT INTO pairs VALUES (random_text(30), 'k', random_text(200))",
        "UPDATE pairs SET note = 'kept' WHERE b = 'k'",
    ]);
    assert!(!follower.catch_up(&[]));
    let expected = fields! {
        "id": 2, "yes": true, "day": "2020-01-02 03:04:00+00", "raw": "\\x00ff", "n": "1.50",
        "doc": "null", "padded": "a  ", "odd \" name": "\\N\t\"é\n",
    };
    let store = follower.open_store();
    assert_eq!(store.get("public.types", "[2]").unwrap().fields(), Some(expected.as_ref()));
    let moved = store.get("public.pairs", r#"["y","z"]"#).unwrap();
    assert_eq!(moved.field("note"), Some(Value::Json("null".into())));
    drop(store);

    server.run_sql(&expand_for_keyed_tables(
        "INSERT INTO @ VALUES (7); TRUNCATE @, keyless; INSERT INTO @ VALUES (1, 'new', random_text(200));
         UPDATE @ SET id = 8; INSERT INTO keyless VALUES ('after')",
    ));
    assert!(!follower.catch_up(&[]));
}

#[test]
fn an_altered_added_or_unpublished_table_is_copied_or_removed() {
    let server = start_server(
        r#"CREATE TYPE mood AS ENUM ('good');
        CREATE TABLE t (id int PRIMARY KEY, n int, mood mood);
        CREATE SCHEMA "a.b"; CREATE TABLE "a.b"."'; ""c\" (id int PRIMARY KEY, body text, secret text);
        INSERT INTO t VALUES (1, 1, 'good'), (2, 2, NULL);
        INSERT INTO "a.b"."'; ""c\" SELECT n, random_text(200), 'x' FROM generate_series(1, 3) n;
        CREATE PUBLICATION "It's, ""odd\" FOR TABLE t"#,
    );
    let mut follower = Follower::new(&server);
    follower.publication = r#"It's, "odd\"#.into();
    follower.connection = format!("postgres://postgres@{}/postgres?sslmode=prefer", server.address);
    let expand_names = |statements: &str| {
        statements
            .replace("PUB", r#"PUBLICATION "It's, ""odd\""#)
            .replace("ODD", r#""a.b"."'; ""c\""#)
    };
    assert!(follower.catch_up(&[]));

    for statements in [
        "UPDATE t SET n = 3; ALTER TABLE t ADD added text DEFAULT 'old rows too'",
        "ALTER TABLE t DROP added; INSERT INTO t VALUES (3)",
        "ALTER TABLE t ALTER n TYPE int USING n + 1",
        "ALTER TYPE mood RENAME VALUE 'good' TO 'fine'",
        "ALTER PUB DROP TABLE t; DELETE FROM t WHERE id = 2; ALTER PUB ADD TABLE t",
        "ALTER TABLE t RENAME TO u; ALTER TABLE u DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (id, ts), ADD ts int DEFAULT 0",
        // Only a Relation message shows this change.
        "ALTER TABLE u REPLICA IDENTITY FULL; UPDATE u SET n = 9; ALTER TABLE u REPLICA IDENTITY DEFAULT",
        "ALTER PUB ADD TABLE ODD (id, body) WHERE (id > 1)",
        // The row enters the row filter without its TOASTed value.
        "UPDATE ODD SET id = 4 WHERE id = 1",
    ] {
        server.run_sql(&expand_names(statements));
        assert!(follower.catch_up(&[]), "{statements}");
    }
    server.run_sql(&expand_names(
        "UPDATE u SET n = 10; ALTER PUB DROP TABLE u; UPDATE ODD SET id = 0 WHERE id = 2",
    ));
    assert!(!follower.catch_up(&[]));

    // A running follower also detects an added table, although none of its rows changes.
    let mut process = follower.start_following();
    server.run_sql(&expand_names("ALTER PUB ADD TABLE u"));
    follower.run_until(&mut process, || follower.read_stderr().matches("following").count() == 2);
    drop(process);
    follower.assert_equal();
}

#[test]
fn a_change_that_the_slot_omits_causes_a_copy() {
    let server = start_server(
        "CREATE TYPE mood AS ENUM ('good'); CREATE DOMAIN moods AS mood[];
         CREATE TYPE pair AS (a int, b moods); CREATE SCHEMA s;
         CREATE TABLE s.t (id int PRIMARY KEY); INSERT INTO s.t VALUES (1), (2);
         CREATE TABLE s.u (id int PRIMARY KEY, p pair); INSERT INTO s.u VALUES (1, (1, '{good}'));
         CREATE PUBLICATION in_s FOR TABLES IN SCHEMA s",
    );
    let mut follower = Follower::new(&server);
    follower.publication = "in_s".into();
    follower.catch_up(&[]);
    let set_unlogged = "ALTER TABLE s.t SET UNLOGGED";
    let set_logged = "ALTER TABLE s.t SET LOGGED";
    for transactions in [
        &[set_unlogged, "UPDATE s.t SET id = 3 WHERE id = 1", set_logged][..],
        &["TRUNCATE s.t", set_unlogged, "INSERT INTO s.t VALUES (4)", set_logged],
        &[&format!("TRUNCATE s.t; {set_unlogged}; INSERT INTO s.t VALUES (7); {set_logged}")],
        &[
            "ALTER TABLE s.t SET SCHEMA public; INSERT INTO t VALUES (5); ALTER TABLE t SET SCHEMA s",
        ],
        &["ALTER TYPE mood RENAME VALUE 'good' TO 'fine'"],
        &["ALTER TYPE pair ADD ATTRIBUTE c int"],
    ] {
        server.run_transactions(transactions);
        assert!(follower.catch_up(&[]), "{transactions:?}");
    }
    server.run_transactions(&[
        "TRUNCATE s.t",
        "INSERT INTO s.t VALUES (6)",
        "TRUNCATE s.u; INSERT INTO s.u VALUES (2)",
    ]);
    assert!(!follower.catch_up(&[]));
    assert!(!follower.catch_up(&[]));
}

#[test]
fn an_idle_follower_lets_the_server_drop_its_wal_and_shut_down() {
    let server = start_server(
        "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2);
         CREATE TABLE other (id int); CREATE PUBLICATION only_t FOR TABLE t",
    );
    let mut follower = Follower::new(&server);
    follower.publication = "only_t".into();
    let mut process = follower.start_following();

    server.run_sql("INSERT INTO other SELECT generate_series(1, 1000)");
    let end_lsn = server.run_sql("SELECT pg_current_wal_flush_lsn()");
    let is_wal_released =
        format!("SELECT restart_lsn >= '{end_lsn}' FROM pg_replication_slots WHERE NOT temporary");
    follower.run_until(&mut process, || {
        server.run_transactions(&["CHECKPOINT", &is_wal_released]) == "t"
    });

    server.run_pg_ctl("restart -mfast");
    server.run_sql("DELETE FROM t WHERE id = 1");
    follower.wait_for_confirmation(&mut process);
    // Confirmed changes survive a kill.
    drop(process);
    follower.assert_equal();
    assert!(follower.open_store().view().horizon().unwrap().effective.is_some());
}

#[test]
fn a_copy_decodes_every_escape_sequence() {
    let server = start_server(
        r"CREATE TABLE t (id serial PRIMARY KEY, body text, suffix text DEFAULT 'end');
        INSERT INTO t (body) VALUES (NULL), (''), ('\N'), ('\'), ('\\t'), ('\.'), ('é\101');
        INSERT INTO t (body) SELECT 'a' || chr(code) || 'b' FROM generate_series(1, 127) code",
    );
    assert!(Follower::new(&server).catch_up(&[]));
}
