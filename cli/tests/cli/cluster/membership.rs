//! Membership outlives a store, and a node serves only while it is a member that has caught up.

use std::fs;

use applyonce_tests::{Engine, on_each_engine, wait_until};
use serde_json::json;

use super::http_client::HttpClient;
use super::nodes::{Cluster, FORGET_BODY};
use crate::shell::Shell;

const SETTINGS: &str = "barrier_timeout_ms = 300";

/// Every request that reads records or writes them.
const DATA_TARGETS: [(&str, &str); 11] = [
    ("GET ~/k", ""),
    ("GET ~", ""),
    ("GET /v1/changes?from=1", ""),
    ("GET /v1/hashes", ""),
    ("GET /v1/markers", ""),
    ("POST /v1/backup", ""),
    ("POST /v1/snapshot", ""),
    ("PUT ~/k", "{}"),
    ("DELETE ~/k", ""),
    ("POST ~/k/forget", FORGET_BODY),
    ("GET ~/k/certificate", ""),
];

on_each_engine!(
    the_founder_of_a_cluster_rejoins_after_a_reseed,
    a_removed_member_stops_serving_and_is_never_trusted_again,
);

fn assert_serves_nothing(client: &HttpClient, status: u16, code: &str) {
    for (target, body) in DATA_TARGETS {
        let response = client.send(target, body);
        assert_eq!(response.status, status, "{target}");
        response.expect_error(status, code);
    }
    assert_eq!(client.get("/health").status, 503);
}

fn get_member_names(client: &HttpClient) -> Vec<String> {
    let members = client.get("/v1/members").expect_ok()["members"].take();
    members
        .as_array()
        .unwrap()
        .iter()
        .map(|member| member["name"].as_str().unwrap().into())
        .collect()
}

fn the_founder_of_a_cluster_rejoins_after_a_reseed(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut cluster = Cluster::start_new(shell, 1, "");
    for node in [2, 3] {
        cluster.add_member(node);
        cluster.start(node);
    }
    let n1 = cluster.client(1);
    wait_until("a write meets its quorum", || {
        n1.send("PUT ~/k", r#"{"v":"a-canary"}"#).status == 200
    });
    cluster.wait_for_equal_digests();

    cluster.delete_store(1);
    cluster.start(1);
    assert_eq!(get_member_names(&n1), ["n1", "n2", "n3"]);
    assert_eq!(n1.get("~/k").expect_ok()["fields"]["v"], "a-canary");
    cluster.wait_for_peers(1, 2);
    wait_until("the forget is acknowledged", || {
        n1.send("POST ~/k/forget", FORGET_BODY).status == 200
    });
    for node in 1..=3 {
        cluster.client(node).get("~/k").expect_error(404, "forgotten");
    }
    assert!(!shell.contains_text("c", "a-canary"));
}

fn a_removed_member_stops_serving_and_is_never_trusted_again(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut cluster = Cluster::start_new(shell, 3, SETTINGS);
    let (n1, n2, n3) = (cluster.client(1), cluster.client(2), cluster.client(3));
    n1.send("PUT ~/k", r#"{"v":"a-canary"}"#).expect_ok();
    cluster.wait_for_equal_digests();
    shell.run("member remove c/n1/node.toml n3 --force").expect_ok();
    wait_until("n3 learns of its removal", || n3.get("~/k").status == 410);
    assert_serves_nothing(&n3, 410, "removed");
    n3.send("DELETE /v1/members/n1?force=true", "").expect_error(410, "removed");
    wait_until("the forget is acknowledged", || {
        n1.send("POST ~/k/forget", FORGET_BODY).status == 200
    });

    // n2's config still lists n3, which is now the only other node that runs.
    cluster.stop(1);
    cluster.delete_store(2);
    cluster.spawn(2);
    assert_serves_nothing(&n2, 503, "starting");
    assert_eq!(get_member_names(&n2), ["n1", "n2"]);
    cluster.start(1);
    cluster.wait_for_health(2);
    n2.get("~/k").expect_error(404, "forgotten");
    assert!(!shell.contains_text("c/n2", "a-canary"));

    // The removal outlasts a restart without peers, and the loss of the store.
    (1..=2).for_each(|node| cluster.stop(node));
    cluster.delete_store(3);
    cluster.spawn(3);
    assert_serves_nothing(&n3, 410, "removed");
}

#[test]
fn a_new_cluster_starts_node_by_node_but_a_filling_node_serves_nothing() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 2, SETTINGS);
    let (n1, n2, n3) = (cluster.client(1), cluster.client(2), cluster.client(3));
    cluster.start(1);
    n1.send("PUT ~/k", r#"{"n":1}"#).expect_json(202);
    // A founder that reaches no peer within this timeout serves alone, as n1 has just done.
    let long_timeout = "barrier_timeout_ms = 60000";
    cluster.edit_config(2, |text| text.replace(SETTINGS, long_timeout));
    cluster.start(2);
    cluster.edit_config(2, |text| text.replace(long_timeout, SETTINGS));
    assert_eq!(n2.get("~/k").expect_ok()["fields"], json!({"n": 1}));

    // A re-seeded member and a new one cannot catch up from each other.
    cluster.add_member(3);
    cluster.stop(1);
    cluster.delete_store(2);
    (2..=3).for_each(|node| cluster.spawn(node));
    assert_serves_nothing(&n2, 503, "starting");
    assert_serves_nothing(&n3, 503, "starting");
    assert!(shell.run("status c/n2/node.toml").expect_ok().starts_with("n2 is catching up"));
    cluster.kill(2);
    cluster.spawn(2);
    assert_serves_nothing(&n2, 503, "starting");

    cluster.spawn(1);
    for client in [n2, n3] {
        wait_until("the node serves the record", || {
            let status = client.get("~/k").status;
            assert!(matches!(status, 200 | 503), "{status}");
            status == 200
        });
    }
}

#[test]
fn a_member_whose_directory_is_written_again_catches_up_before_it_serves() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(&shell, 2, SETTINGS);
    cluster.client(1).send("PUT ~/k", "{}").expect_ok();
    cluster.stop(2);
    fs::remove_dir_all(shell.path("c/n2")).unwrap();
    cluster.add_member(2);
    cluster.stop(1);
    cluster.spawn(2);
    assert_serves_nothing(&cluster.client(2), 503, "starting");
    cluster.start(1);
    cluster.wait_for_health(2);
    cluster.client(2).get("~/k").expect_ok();
}

#[test]
fn members_that_have_lost_their_membership_files_too_serve_nothing_until_they_have_caught_up() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(&shell, 3, SETTINGS);
    cluster.client(3).send("PUT ~/k", "{}").expect_ok();
    cluster.stop(3);
    for node in 1..=2 {
        cluster.delete_store(node);
        fs::remove_file(shell.path(&format!("c/n{node}/store.members"))).unwrap();
    }
    for node in 1..=2 {
        cluster.spawn(node);
        assert_serves_nothing(&cluster.client(node), 503, "starting");
    }
    cluster.start(3);
    cluster.wait_for_health(1);
    cluster.client(1).get("~/k").expect_ok();
}

#[test]
fn a_member_whose_sponsor_is_lost_introduces_itself() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(&shell, 3, SETTINGS);
    cluster.client(2).send("PUT ~/k", "{}").expect_ok();
    (2..=3).for_each(|node| cluster.stop(node));
    cluster.add_member(4);
    cluster.kill(1);
    (2..=4).for_each(|node| cluster.spawn(node));
    cluster.wait_for_health(4);
    cluster.client(4).get("~/k").expect_ok();
    assert_eq!(get_member_names(&cluster.client(2)), ["n1", "n2", "n3", "n4"]);
}

#[test]
fn a_cluster_that_lost_every_store_recovers_from_one_backup() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(&shell, 3, SETTINGS);
    let n3 = cluster.client(3);
    n3.send("PUT ~/k", "{}").expect_ok();
    n3.send("PUT ~/gone", r#"{"v":"a-canary"}"#).expect_ok();
    shell.run("backup c/n3/node.toml n3.backup").expect_ok();
    wait_until("the forget is acknowledged", || {
        n3.send("POST ~/gone/forget", FORGET_BODY).status == 200
    });
    shell.run("markers c/n1/node.toml markers").expect_ok();
    (1..=3).for_each(|node| cluster.delete_store(node));

    // Two empty members are a majority, but must not conclude that the cluster is empty.
    (1..=2).for_each(|node| cluster.spawn(node));
    cluster.wait_for_peers(1, 1);
    assert_serves_nothing(&cluster.client(1), 503, "starting");
    shell.run("restore c/n3/store n3.backup --markers markers").expect_ok();
    cluster.start(3);
    for node in 1..=3 {
        cluster.wait_for_health(node);
        cluster.client(node).get("~/k").expect_ok();
        cluster.client(node).get("~/gone").expect_error(404, "forgotten");
    }
}
