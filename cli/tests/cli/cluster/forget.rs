//! Forgets across all members, and their certificates.

use applyonce_tests::{Engine, on_each_engine, wait_until};
use serde_json::json;

use super::nodes::{Cluster, FORGET_BODY};
use crate::shell::{FORGET_OPTIONS, Shell};

on_each_engine!(a_forget_is_acknowledged_only_once_it_holds_on_every_member);

fn a_forget_is_acknowledged_only_once_it_holds_on_every_member(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut cluster = Cluster::start_new(shell, 3, "");
    let (n1, n3) = (cluster.client(1), cluster.client(3));
    n1.send("PUT ~/a", r#"{"v":"first-canary"}"#).expect_ok();
    n1.send("PUT ~/b", r#"{"v":"second-canary"}"#).expect_ok();
    cluster.wait_for_equal_digests();
    n1.get("~/a/forget").expect_error(404, "never_forgotten");
    assert!(shell.contains_text("c/n3", "first-canary"));
    assert_eq!(n1.send("POST ~/a/forget", FORGET_BODY).expect_ok()["acknowledged"], true);
    assert!(!shell.contains_text("c", "first-canary"));
    wait_until("erasure is verified", || n1.get("~/b?verify_erasure_ms=5000").status == 200);

    cluster.stop(3);
    let degraded = n1.send("POST ~/b/forget", FORGET_BODY).expect_json(202);
    assert_eq!((&degraded["acknowledged"], &degraded["degraded"]), (&json!(false), &json!(["n3"])));
    n1.get("~/b").expect_error(404, "forgotten");
    assert_eq!(n1.get("~/b/forget").expect_json(202)["degraded"], json!(["n3"]));
    assert_eq!(n1.get("~/b/certificate").expect_json(202)["acknowledged"], false);
    for path in ["~/c", "~", "/v1/changes"] {
        n1.get(&format!("{path}?verify_erasure_ms=1000")).expect_error(503, "erasure_unverified");
    }
    let status = shell.run("status c/n1/node.toml").expect_ok();
    assert!(status.contains(r#""t" "b" waits for n3"#), "{status}");
    assert_eq!(shell.run("forgets c/n1/node.toml --pending --json").parse_json()["key"], "b");
    let certificate = shell.run("certificate c/n1/node.toml t b").expect_ok();
    assert!(certificate.starts_with("NOT ACK") && certificate.contains("n3: NOT YET ERASED"));
    let again = shell.run(&format!("forget c/n2/node.toml t b {FORGET_OPTIONS}"));
    assert!(again.expect_error("not acknowledged").stdout.contains("NOT YET on n3"));

    // Even n3's first read, before the node is healthy, reflects the forget.
    cluster.spawn(3);
    n3.get("~/b").expect_error(404, "forgotten");
    wait_until("the forget completes", || n1.get("~/b/forget").status == 200);
    assert!(!shell.contains_text("c", "second-canary"));
    let certificate = n1.get("~/b/certificate").expect_ok();
    assert_eq!(certificate["forgets"][0]["erased_on"].as_object().unwrap().len(), 3);
    assert_eq!(certificate["local"]["stage"], "physical");
}

#[test]
fn the_command_forgets_a_file_of_keys_on_every_member() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 2, "");
    for key in ["a%2Fb", "c%3F"] {
        cluster.client(1).send(&format!("PUT ~/{key}"), r#"{"v":"a-canary"}"#).expect_ok();
    }
    shell.run("backup c/n2/node.toml early.backup --label early&odd").expect_ok();
    let forget = format!("forget c/n1/node.toml t --keys - {FORGET_OPTIONS} --json");
    let expected = json!({"forgotten": 3, "unknown_keys": 1, "acknowledged": true, "degraded": []});
    assert_eq!(shell.run_with_stdin("a/b\nc?\nmisspelt\n", &forget).parse_json(), expected);
    assert!(!shell.contains_text("c", "a-canary"));
    assert_eq!(shell.run("forgets c/n1/node.toml").expect_ok().matches("acknowledged").count(), 3);
    let certificate = shell.run("certificate c/n1/node.toml t a/b").expect_ok();
    assert!(certificate.contains(r#"NOT erased: Backup "early&odd""#), "{certificate}");
}

#[test]
fn a_key_accepts_no_writes_until_its_forget_is_acknowledged() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(&shell, 3, "barrier_timeout_ms = 300");
    let (n1, n2, n3) = (cluster.client(1), cluster.client(2), cluster.client(3));
    n1.send("PUT ~/k", r#"{"v":"old"}"#).expect_ok();
    cluster.wait_for_equal_digests();
    cluster.stop(3);
    n1.send("POST ~/k/forget", FORGET_BODY).expect_json(202);
    wait_until("n2 has the forget", || n2.get("~/k").status == 404);
    for client in [&n1, &n2] {
        client.send("PUT ~/k", r#"{"v":"new"}"#).expect_error(503, "being_forgotten");
    }

    // n3 is partitioned, and writes above the tombstone. The forget must then erase that version too.
    (1..=2).for_each(|node| cluster.stop(node));
    cluster.start(3);
    n3.send("PATCH ~/k", r#"{"set":{"late":1}}"#).expect_json(202);
    cluster.stop(3);
    cluster.start(1);
    n1.send("PUT ~/k", r#"{"v":"new"}"#).expect_error(503, "being_forgotten");
    (2..=3).for_each(|node| cluster.spawn(node));
    wait_until("the key accepts a write", || n1.send("PUT ~/k", r#"{"v":"new"}"#).status == 200);
    n1.get("~/k/forget").expect_ok();
    (2..=3).for_each(|node| cluster.wait_for_health(node));
    cluster.wait_for_equal_digests();
    for client in [n1, n2, n3] {
        assert_eq!(client.get("~/k").expect_ok()["fields"], json!({"v": "new"}));
    }
}

#[test]
fn a_forget_on_a_minority_keeps_a_later_write_that_got_200() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(&shell, 3, "barrier_timeout_ms = 300");
    let (n1, n2) = (cluster.client(1), cluster.client(2));
    n1.send("PUT ~/k", r#"{"v":"a-canary"}"#).expect_ok();
    cluster.wait_for_equal_digests();
    (2..=3).for_each(|node| cluster.stop(node));
    n1.send("POST ~/k/forget", FORGET_BODY).expect_json(202);
    n1.get("~/k").expect_error(404, "forgotten");
    cluster.stop(1);
    (2..=3).for_each(|node| cluster.start(node));
    wait_until("a write gets 200", || n2.send("PUT ~/k", r#"{"v":"new"}"#).status == 200);

    cluster.start(1);
    wait_until("the forget ends", || n1.get("~/k/forget").expect_json(202)["superseded"] == true);
    cluster.wait_for_equal_digests();
    assert_eq!(n1.get("~/k").expect_ok()["fields"], json!({"v": "new"}));
    assert!(!shell.contains_text("c", "a-canary"));
    assert!(shell.run("forgets c/n1/node.toml --pending").expect_ok().contains("superseded"));
    assert!(shell.run("certificate c/n1/node.toml t k").expect_ok().contains("repeat the forget"));

    wait_until("the repeated forget is acknowledged", || {
        n1.send("POST ~/k/forget", FORGET_BODY).status == 200
    });
    n1.get("~/k/certificate").expect_ok();
    assert_eq!(shell.run("forgets c/n1/node.toml --pending").expect_ok(), "");
}

#[test]
fn a_certificate_lists_the_backups_of_reseeded_members_and_removed_members() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(&shell, 3, "barrier_timeout_ms = 300");
    let n1 = cluster.client(1);
    n1.send("PUT ~/k", "{}").expect_ok();
    cluster.wait_for_equal_digests();
    shell.run("backup c/n3/node.toml n3.backup --label before-the-reseed").expect_ok();
    cluster.stop(3);
    shell.run("backup c/n3/store offline.backup --label while-stopped").expect_ok();
    std::fs::remove_dir_all(shell.path("c/n3/store")).unwrap();
    cluster.start(3);

    cluster.stop(2);
    assert!(
        n1.send("POST ~/k/forget", FORGET_BODY).expect_json(202)["degraded"]
            .to_string()
            .contains("n2")
    );
    shell.run("member remove c/n1/node.toml n2 --force").expect_ok();
    for node in [1, 3] {
        wait_until("the forget completes", || cluster.client(node).get("~/k/forget").status == 200);
        let certificate = shell.run(&format!("certificate c/n{node}/node.toml t k")).expect_ok();
        let not_erased =
            Vec::from_iter(certificate.lines().filter(|line| line.contains("NOT erased")));
        assert!(not_erased.iter().any(|line| line.contains("before-the-reseed")), "{certificate}");
        assert!(not_erased.iter().any(|line| line.contains("while-stopped")), "{certificate}");
        assert!(not_erased.iter().any(|line| line.contains("n2")), "{certificate}");
    }
}

#[test]
fn a_certificate_lists_the_offline_backup_of_a_store_in_another_directory() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 2, "");
    cluster.edit_config(2, |text| text.replace(r#""store""#, r#""../../volume""#));
    cluster.start_all(2);
    let n2 = cluster.client(2);
    n2.send("PUT ~/k", "{}").expect_ok();
    cluster.stop(2);
    shell.run("backup volume offline.backup --label while-stopped").expect_ok();

    // A restored copy has the same node name, but must leave the member's file unchanged.
    let read_membership_file = || std::fs::read(shell.path("c/n2/store.members")).unwrap();
    let contents_before = read_membership_file();
    shell.run("restore copy offline.backup --without-markers").expect_ok();
    shell.run("backup copy copy.backup").expect_ok();
    assert_eq!(read_membership_file(), contents_before);

    std::fs::remove_dir_all(shell.path("volume")).unwrap();
    cluster.start(2);
    wait_until("the forget is acknowledged", || {
        n2.send("POST ~/k/forget", FORGET_BODY).status == 200
    });
    let certificate = shell.run("certificate c/n2/node.toml t k").expect_ok();
    assert!(certificate.contains(r#"NOT erased: Backup "while-stopped""#), "{certificate}");
}

#[test]
fn a_certificate_lists_the_lagging_cursors_of_other_members() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 2, "");
    shell.run("apply c/n2/store --node n2").expect_ok();
    shell.run("cursor set c/n2/store search 1").expect_ok();
    cluster.start_all(2);
    let n1 = cluster.client(1);
    n1.send("PUT ~/k", "{}").expect_ok();
    wait_until("the forget is acknowledged", || {
        n1.send("POST ~/k/forget", FORGET_BODY).status == 200
    });
    let certificate = shell.run("certificate c/n1/node.toml t k").expect_ok();
    assert!(
        certificate.contains(r#"NOT erased: the data of cursor "search" on n2"#),
        "{certificate}"
    );
}
