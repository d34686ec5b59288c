//! Bodies stay on their residents, with real nodes.

use applyonce_tests::{Engine, on_each_engine, wait_until};
use serde_json::{Value, json};

use super::nodes::Cluster;
use crate::shell::Shell;

on_each_engine!(
    a_body_reaches_no_file_of_a_non_resident,
    a_relocate_moves_the_body_and_the_old_holder_erases_it,
    a_damaged_body_is_found,
);

const SETTINGS: &str = r#"
barrier_timeout_ms = 300
purge_delay_ms = 100
tables.t = { stub_fields = ["name"] }"#;

/// Characters that RocksDB's compression leaves as they are, since none repeats.
const PUT_CANARY: &str = "Qz7Kx2Wv9Jb4";
const PATCH_CANARY: &str = "Hy3Fm8Gd5Lp6";

fn put_and_patch(cluster: &Cluster, node: u16, key: &str, residency: &str) {
    let client = cluster.client(node);
    let fields = json!({ "name": "ada", "put": PUT_CANARY, "n": 1 }).to_string();
    let patch = json!({ "set": { "name": "kim", "patch": PATCH_CANARY }, "add": { "n": 2 } });
    assert!(client.send(&format!("PUT ~/{key}?{residency}"), &fields).status < 300);
    assert!(client.send(&format!("PATCH ~/{key}"), &patch.to_string()).status < 300);
}

fn build_whole_fields() -> Value {
    json!({ "name": "kim", "put": PUT_CANARY, "patch": PATCH_CANARY, "n": 3 })
}

fn has_canary(shell: &Shell, node: u16) -> bool {
    let directory = format!("c/n{node}");
    [PUT_CANARY, PATCH_CANARY].iter().any(|canary| shell.contains_text(&directory, canary))
}

fn wait_for_body(cluster: &Cluster, node: u16, key: &str) {
    wait_until("the node has the whole body", || {
        let response = cluster.client(node).get(&format!("~/{key}"));
        response.status == 200 && response.expect_ok()["fields"] == build_whole_fields()
    });
}

#[track_caller]
fn assert_has_only_stub(shell: &Shell, cluster: &Cluster, key: &str) {
    let stub = wait_until("n3 has the patch", || {
        let stub = cluster.client(3).get(&format!("~/{key}")).expect_json(404);
        (stub["fields"]["name"] == "kim").then_some(stub)
    });
    assert_eq!((&stub["code"], &stub["residency"]), (&json!("relocated"), &json!(["n1", "n2"])));
    assert_eq!(stub["fields"], json!({ "name": "kim" }));
    assert!(!has_canary(shell, 3));
}

fn a_body_reaches_no_file_of_a_non_resident(engine: Engine) {
    const RESIDENCY: &str = "residency=n1&residency=n2";
    let shell = &Shell::new(engine);
    // No purge may hide a body that has reached n3.
    let settings = SETTINGS.replace("purge_delay_ms = 100", "");
    let mut cluster = Cluster::start_new(shell, 3, &settings);
    put_and_patch(&cluster, 1, "live", RESIDENCY);
    wait_for_body(&cluster, 2, "live");
    assert!(has_canary(shell, 1) && has_canary(shell, 2));
    assert_has_only_stub(shell, &cluster, "live");

    let fetched = shell.run("fetch c/n3/node.toml t live").parse_json();
    assert_eq!(fetched["fields"], build_whole_fields());
    assert!(fetched["holder"] == "n1" || fetched["holder"] == "n2", "{fetched}");
    assert_has_only_stub(shell, &cluster, "live");

    // n3 catches up from n2 on what n1 wrote.
    cluster.stop(3);
    put_and_patch(&cluster, 1, "relayed", RESIDENCY);
    wait_for_body(&cluster, 2, "relayed");
    cluster.stop(1);
    cluster.start(3);
    assert_has_only_stub(shell, &cluster, "relayed");

    cluster.start(1);
    cluster.delete_store(3);
    cluster.start(3);
    for key in ["live", "relayed"] {
        assert_has_only_stub(shell, &cluster, key);
    }
    shell.run("resync c/n3/node.toml --from n1").expect_ok();
    cluster.wait_for_equal_digests();
    cluster.stop(3);
    assert!(!has_canary(shell, 3));
    let dumped = shell.run("dump c/n3/store").parse_json_lines().remove(0);
    let expected = json!({
        "table": "t", "key": "live", "state": "relocated", "fields": { "name": "kim" },
        "residency": ["n1", "n2"],
    });
    assert_eq!(dumped, expected);

    // A resident that is re-seeded gets the body, although one of its peers has only the stub.
    cluster.start(3);
    cluster.delete_store(2);
    cluster.start(2);
    wait_for_body(&cluster, 2, "relayed");
    assert!(!has_canary(shell, 3));
}

fn a_relocate_moves_the_body_and_the_old_holder_erases_it(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut cluster = Cluster::start_new(shell, 3, SETTINGS);
    put_and_patch(&cluster, 1, "k", "residency=n1");
    cluster.wait_for_equal_digests();

    // The old holder keeps the body while the new resident is down.
    cluster.stop(2);
    shell.run("relocate c/n1/node.toml t k n2").expect_ok();
    wait_until("the status shows the transfer", || {
        let status = shell.run("status c/n1/node.toml").expect_ok();
        status.contains("n1 has bodies to move: 0 to fetch, 1 to drop")
    });
    assert!(has_canary(shell, 1) && !has_canary(shell, 2));

    cluster.start(2);
    wait_for_body(&cluster, 2, "k");
    wait_until("n1 has purged the body", || !has_canary(shell, 1));
    cluster.client(1).get("~/k").expect_error(404, "relocated");
    assert_eq!(cluster.client(1).get("~/k?fetch=true").expect_ok()["holder"], "n2");
    cluster.stop(1);
    assert!(!has_canary(shell, 1) && !has_canary(shell, 3));

    cluster.start(1);
    shell.run("relocate c/n3/node.toml t k --everywhere").expect_ok();
    (1..=3).for_each(|node| wait_for_body(&cluster, node, "k"));
}

fn a_damaged_body_is_found(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut cluster = Cluster::init(shell, 3, SETTINGS);
    // n2 has other bytes under the same stamp, as after a bit flip. An import leaves no receipt.
    for (node, text) in [(1, "intact"), (2, "damaged")] {
        let record = json!({
            "table": "t", "key": "k", "state": "live", "fields": { "name": "ada", "text": text },
            "residency": ["n1", "n2"],
        });
        shell
            .run(&format!("table set c/n{node}/store t --stub-fields name --node n{node} ENGINE"))
            .expect_ok();
        let import = format!("import c/n{node}/store --version 1");
        shell.run_with_stdin(&record.to_string(), &import).expect_ok();
    }
    cluster.start_all(3);

    let get_digest = |node: u16, options: &str| {
        shell.run(&format!("digest c/n{node}/node.toml{options}")).expect_ok()
    };
    assert_eq!(get_digest(1, ""), get_digest(2, ""));
    assert_ne!(get_digest(1, " --compared-with n2"), get_digest(2, " --compared-with n1"));
    let differences = shell.run("diff c/n1/node.toml c/n2/node.toml --json");
    assert!(differences.stdout.contains(r#""key":"k""#), "{}", differences.stderr);
    wait_until("n1 reports the key", || {
        let status = cluster.client(1).get("/v1/status").expect_ok();
        status["peers"][0]["divergent_keys"][0]["key"] == "k"
    });

    // A non-resident differs from neither.
    shell.run("resync c/n3/node.toml --from n1").expect_ok();
    for node in [1, 2] {
        assert_eq!(shell.run(&format!("diff c/n{node}/node.toml c/n3/node.toml")).expect_ok(), "");
    }
}

#[test]
fn the_only_holder_is_removed_only_on_request() {
    let shell = &Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(shell, 3, SETTINGS);
    let n1 = cluster.client(1);
    for key in ["a", "b"] {
        put_and_patch(&cluster, 3, key, "residency=n3");
    }
    n1.send("PUT ~/c?residency=n9", "{}").expect_error(409, "no_resident");
    n1.send("PUT ~/a/residency", r#"{"residency":"SECRET"}"#).expect_error(400, "invalid");
    n1.send("PUT ~/a/residency", r#"{"residency":[""]}"#).expect_error(400, "invalid");
    cluster.wait_for_equal_digests();

    // A stored fetch serves later ones, until it is evicted.
    assert_eq!(shell.run("fetch c/n1/node.toml t a --keep").parse_json()["stored"], true);
    cluster.stop(3);
    cluster.wait_for_peers(1, 1);
    let filled = n1.get("~/a?fetch=true").expect_ok();
    assert_eq!((&filled["fields"], &filled["holder"]), (&build_whole_fields(), &json!("n1")));
    assert_eq!(n1.send("POST ~/a/evict", "").expect_ok()["evicted"], true);
    n1.get("~/a?fetch=true").expect_error(503, "body_unavailable");

    shell.run("member remove c/n1/node.toml n3 --force").expect_error("only copy of 2 records");
    let refusal = n1.send("DELETE /v1/members/n3", "").expect_json(409);
    assert_eq!((&refusal["code"], &refusal["record_count"]), (&json!("only_copy"), &json!(2)));
    shell.run("member remove c/n1/node.toml n3 --discard-bodies").expect_ok();
    n1.get("~/a").expect_error(404, "relocated");
}
