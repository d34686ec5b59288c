//! Rows that span several socket reads or TLS records, in a copy and in the replication stream.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use crate::server::Postgres;
use crate::{Follower, start_server};

/// Arguments of `random_text`, for rows of 19 kB, 96 kB and 3.2 MB, with their row counts.
const ROW_SIZES: [(u32, u32); 3] = [(600, 1000), (3000, 20), (100_000, 4)];

fn enable_tls(server: &Postgres) {
    let certified = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let key_path = server.get_path("data/server.key");
    fs::write(server.get_path("data/server.crt"), certified.cert.pem()).unwrap();
    fs::write(&key_path, certified.signing_key.serialize_pem()).unwrap();
    fs::set_permissions(&key_path, fs::Permissions::from_mode(0o600)).unwrap();
    let owner = fs::metadata(server.get_path("data")).unwrap().uid();
    chown(&key_path, Some(owner), None).unwrap();
    server.run_sql("ALTER SYSTEM SET ssl = on");
    server.run_pg_ctl("restart -mfast");
}

fn insert_large_rows(server: &Postgres) {
    for (size, row_count) in ROW_SIZES {
        server.run_sql(&format!(
            "INSERT INTO t (body)
             SELECT body FROM random_text({size}) AS body, generate_series(1, {row_count})"
        ));
    }
}

fn follow_large_rows(ssl_mode: &str, is_copied: bool) {
    let server = start_server("CREATE TABLE t (id serial PRIMARY KEY, body text)");
    enable_tls(&server);
    let mut follower = Follower::new(&server);
    follower.connection += &format!(" sslmode={ssl_mode}");
    if !is_copied {
        follower.catch_up(&[]);
    }
    insert_large_rows(&server);
    assert_eq!(follower.catch_up(&[]), is_copied);
    let stderr = follower.read_stderr();
    assert!(!stderr.contains("warning"), "{stderr}");
}

#[test]
fn large_rows_are_copied() {
    follow_large_rows("disable", true);
}

#[test]
fn large_rows_are_copied_over_tls() {
    follow_large_rows("require", true);
}

#[test]
fn large_rows_are_streamed() {
    follow_large_rows("disable", false);
}

#[test]
fn large_rows_are_streamed_over_tls() {
    follow_large_rows("require", false);
}
