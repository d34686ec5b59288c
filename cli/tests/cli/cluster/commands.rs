//! The commands that operate on a running node.

use std::fs;

use applyonce_tests::{Engine, on_each_engine, wait_until};
use serde_json::json;

use super::nodes::{Cluster, FORGET_BODY};
use crate::shell::Shell;

on_each_engine!(a_running_node_is_compared_backed_up_and_restored);

fn a_running_node_is_compared_backed_up_and_restored(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut cluster = Cluster::start_new(shell, 2, "");
    let n1 = cluster.client(1);
    for key in ["kept", "%FF", "gone"] {
        n1.send(&format!("PUT ~/{key}"), r#"{"v":1}"#).expect_ok();
    }
    assert_eq!(shell.run("diff c/n1/node.toml c/n2/node.toml").expect_ok(), "");
    shell.run("backup c/n2/node.toml c/n2/store/x").expect_error("inside the store's directory");
    shell.run("backup c/n2/node.toml n2.backup").expect_ok();
    shell.run("snapshot create c/n2/node.toml n2.snapshot").expect_ok();
    shell.run("snapshot install copy n2.snapshot").expect_ok();
    assert_eq!(
        shell.run("digest c/n1/node.toml").expect_ok(),
        shell.run("digest copy").expect_ok()
    );
    assert!(shell.run("verify c/n1/node.toml").expect_ok().ends_with(": 0 problems\n"));

    n1.send("POST ~/gone/forget", FORGET_BODY).expect_ok();
    n1.send("PUT ~/new", "{}").expect_ok();
    let differences = shell.run("diff copy c/n1/node.toml");
    assert_eq!(differences.code, Some(1));
    assert_eq!(differences.stdout, "differs    \"t\" \"gone\"\nonly right \"t\" \"new\"\n");

    cluster.stop(2);
    shell.run("digest c/n2/node.toml").expect_error("node n2 does not respond");
    shell.run("diff c/n1/node.toml c/n2/node.toml").expect_exit_code_2("does not respond");
    fs::remove_dir_all(shell.path("c/n2/store")).unwrap();
    shell.run("markers c/n1/node.toml now.markers").expect_ok();
    shell.run("restore c/n2/store n2.backup --markers now.markers").expect_ok();
    assert_eq!(shell.get_state("c/n2/store", "gone"), "forgotten");
    cluster.start(2);
    cluster.wait_for_equal_digests();
}

#[test]
fn members_are_added_and_removed_while_the_rest_run() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(&shell, 2, "write_quorum = 1");
    cluster.client(1).send("PUT ~/k", "{}").expect_ok();
    let port = cluster.client(3).port;
    let addresses = cluster.format_addresses(3);
    let add = |name: &str, options: &str| {
        shell.run(&format!("member add c/n1/node.toml {name} {addresses}{options}"))
    };
    add("../n3", "").expect_error("cannot name a member");
    add("n2", "").expect_error("another member has that name");
    add("n3", " --authority-key c/n1/node.key").expect_error("not this cluster's authority key");
    add("n3", " --folder c/n2").expect_error("never overwritten");
    assert_eq!(shell.run("member list c/n1/node.toml").expect_ok().lines().count(), 2);
    assert_eq!(add("n3", " --json").parse_json()["name"], "n3");
    cluster.start(3);
    wait_until("n3 catches up", || cluster.client(3).get("~/k").status == 200);
    cluster.wait_for_peers(2, 2);
    assert_eq!(cluster.client(3).send("PUT ~/k", "{}").expect_ok()["needed"], 1);
    cluster.wait_for_equal_digests();

    shell.run("member remove c/n2/node.toml n2").expect_error("cannot remove itself");
    shell.run("member remove c/n2/node.toml n3").expect_error("still reachable");
    cluster.stop(3);
    cluster.wait_for_peers(1, 1);
    cluster.client(1).send("PUT ~/k", "{}").expect_ok();
    let status = shell.run("status c/n1/node.toml").expect_ok();
    let row = status.lines().find(|line| line.starts_with("n3")).unwrap();
    assert_eq!(Vec::from_iter(row.split_whitespace())[2..5], ["UNREACHABLE", "1", "0"], "{status}");

    let moved = format!("127.0.0.1:{}", port + 3);
    let members = shell.run(&format!("member move c/n1/node.toml n3 {moved} --json")).parse_json();
    assert_eq!(members["members"][2], json!({"name": "n3", "address": moved}));
    shell.run("member remove c/n1/node.toml n3").expect_ok();
    wait_until("n2 learns of the removal", || {
        !shell.run("member list c/n2/node.toml").expect_ok().contains("n3")
    });
    add("n3", " --folder again").expect_error("has been removed");
    assert!(!shell.path("again").exists());
}

#[test]
fn a_diverged_node_is_shown_and_resynced() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 2, "digest_interval_ms = 200");
    let divergent_record = r#"{"table":"t","key":"divergent","state":"live","fields":{}}"#;
    shell.run_with_stdin(divergent_record, "import c/n2/store --node n2 --version 1").expect_ok();
    (1..=2).for_each(|node| cluster.spawn(node));
    cluster.client(1).send("PUT ~/k", "{}");
    wait_until("status shows the divergence", || {
        shell.run("status c/n1/node.toml").expect_ok().contains("DIFFERS")
    });
    shell.run("resync c/n2/node.toml --from n9").expect_error("not a member");
    shell.run("resync c/n2/node.toml --from n1 --replace").expect_ok();
    cluster.client(2).get("~/divergent").expect_error(404, "absent");
    wait_until("the digests are equal", || {
        shell.run("status c/n1/node.toml").expect_ok().contains("equal")
    });
}
