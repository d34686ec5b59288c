//! A node whose clock is 400 days ahead, under libfaketime.

use std::process::Command;

use applyonce_tests::{Engine, wait_until};

use super::nodes::{Cluster, FORGET_BODY};
use crate::shell::Shell;

fn set_clock_ahead(command: &mut Command) {
    command.env("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1");
    command.env("FAKETIME", "+400d").env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
}

fn spawn_with_clock_ahead(cluster: &mut Cluster, shell: &Shell, node: u16) {
    cluster.spawn_with(node, set_clock_ahead);
    assert!(
        !shell.contains_text(format!("n{node}.log"), "cannot be preloaded"),
        "install libfaketime"
    );
}

#[test]
fn a_node_far_from_its_peers_clocks_refuses_writes() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(&shell, 3, "");
    let (n1, n3) = (cluster.client(1), cluster.client(3));
    cluster.stop(3);
    spawn_with_clock_ahead(&mut cluster, &shell, 3);
    cluster.wait_for_peers(3, 2);
    n3.send("PUT ~/k", "{}").expect_error(503, "clock_skew");
    assert_eq!(n3.get("/health").status, 503);
    wait_until("status gives the cause", || {
        shell.run("status c/n3/node.toml").expect_ok().contains("clock")
    });
    n1.send("PUT ~/k", "{}").expect_ok();

    cluster.stop(3);
    cluster.start(3);
    cluster.wait_for_peers(3, 2);
    n3.send("PUT ~/k", "{}").expect_ok();
}

#[test]
fn replication_and_forgets_continue_after_one_write_under_a_wrong_clock() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(&shell, 3, "barrier_timeout_ms = 300");
    let (n1, n3) = (cluster.client(1), cluster.client(3));
    (1..=3).for_each(|node| cluster.stop(node));
    // Alone, it has no clock to compare its own with.
    spawn_with_clock_ahead(&mut cluster, &shell, 3);
    cluster.wait_for_health(3);
    let ahead =
        n3.send("PUT ~/k", r#"{"v":"a-canary"}"#).expect_json(202)["version"].as_u64().unwrap();
    cluster.stop(3);

    cluster.start_all(3);
    let later = n3.send("PUT ~/other", "{}").expect_ok()["version"].as_u64().unwrap();
    assert!(later < ahead, "the wrong version must not spread to other keys");
    cluster.wait_for_equal_digests();
    assert_eq!(n1.get("~/k").expect_ok()["fields"]["v"], "a-canary");
    wait_until("the forget is acknowledged", || {
        n1.send("POST ~/k/forget", FORGET_BODY).status == 200
    });
    assert!(!shell.contains_text("c", "a-canary"));
    n1.send("PUT ~/k", r#"{"v":"new"}"#).expect_ok();
    cluster.wait_for_equal_digests();
    assert_eq!(n3.get("~/k").expect_ok()["fields"]["v"], "new");
}
