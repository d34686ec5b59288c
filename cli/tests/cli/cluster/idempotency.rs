//! Retries with an `Idempotency-Key`.

use std::thread;

use applyonce_tests::{Engine, on_each_engine, wait_until};
use serde_json::json;

use super::http_client::Response;
use super::nodes::{Cluster, FORGET_BODY};
use crate::shell::Shell;

const ADD: &str = r#"{"add":{"n":1}}"#;
const REUSED: &str = "idempotency_key_reused";

on_each_engine!(a_retried_add_counts_once_on_any_node, an_add_retried_after_a_failover_counts_once);

#[test]
fn three_hundred_adds_retried_at_other_nodes_count_once_each() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 3, "quorum_timeout_ms = 60000");
    let add_and_retry = |first_node: u16| {
        for index in 0..100 {
            let key = format!("Idempotency-Key: {first_node}-{index}");
            let start =
                |node| cluster.client(node).with_header(&key).start_request("PATCH ~/k", ADD);
            // One retry overtakes the original's replication, and one follows its response.
            for socket in [first_node, first_node % 3 + 1].map(start) {
                Response::from(socket).expect_ok();
            }
            Response::from(start((first_node + 1) % 3 + 1)).expect_ok();
        }
    };
    thread::scope(|scope| (1..=3).for_each(|node| _ = scope.spawn(move || add_and_retry(node))));
    cluster.wait_for_equal_digests();
    for node in 1..=3 {
        assert_eq!(cluster.client(node).get("~/k").expect_ok()["fields"]["n"], 300);
    }
}

fn an_add_retried_after_a_failover_counts_once(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut cluster = Cluster::start_new(shell, 2, "write_quorum = 1\nbarrier_timeout_ms = 200");
    let [n1, n2] = [1, 2].map(|node| cluster.client(node).with_header("Idempotency-Key: a"));
    cluster.stop(2);
    n1.send("PATCH ~/k", ADD).expect_ok();
    cluster.kill(1);
    cluster.start(2);
    assert_eq!(n2.send("PATCH ~/k", ADD).expect_ok()["replayed"], false);
    cluster
        .client(2)
        .with_header("Idempotency-Key: b")
        .send("PATCH ~/k", r#"{"add":{"n":10}}"#)
        .expect_ok();
    cluster.start(1);
    cluster.wait_for_equal_digests();
    for keyed in [n1, n2] {
        assert_eq!(keyed.send("PATCH ~/k", ADD).expect_ok()["replayed"], true);
        assert_eq!(keyed.get("~/k").expect_ok()["fields"]["n"], 11);
    }
}

fn a_retried_add_counts_once_on_any_node(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut cluster = Cluster::start_new(shell, 2, "");
    let [n1, n2] = [1, 2].map(|node| cluster.client(node).with_header("Idempotency-Key: first"));
    let responses = thread::scope(|scope| {
        [(); 8]
            .map(|()| scope.spawn(|| n1.send("PATCH ~/k", ADD).expect_ok()))
            .map(|client| client.join().unwrap())
    });
    assert_eq!(responses.iter().filter(|response| response["replayed"] == false).count(), 1);
    let other_node_response = n2.send("PATCH ~/k", r#"{ "add": {"n": 1} }"#).expect_ok();
    assert_eq!(
        (&other_node_response["replayed"], &other_node_response["acks"]),
        (&json!(true), &json!(2))
    );
    assert_eq!(other_node_response["version"], responses[0]["version"]);
    n2.send("PATCH ~/k", r#"{"add":{"n":2}}"#).expect_error(422, REUSED);
    n2.send("PATCH ~/other", ADD).expect_error(422, REUSED);
    n2.send("DELETE ~/k", "").expect_error(422, REUSED);
    assert_eq!(n2.get("~/k").expect_ok()["fields"]["n"], 1);

    // A replay reports the original transaction's current quorum state.
    cluster.stop(2);
    let second = cluster.client(1).with_header("Idempotency-Key: second");
    second.send("PATCH ~/k", ADD).expect_json(202);
    cluster.stop(1);
    cluster.start(1);
    assert_eq!(second.send("PATCH ~/k", ADD).expect_json(202)["replayed"], true);
    cluster.start(2);
    wait_until("the quorum is met", || second.send("PATCH ~/k", ADD).status == 200);
    assert_eq!(n2.get("~/k").expect_ok()["fields"]["n"], 2);
}

#[test]
fn after_a_forget_a_retry_neither_writes_nor_confirms_a_guess() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(&shell, 1, "");
    let keyed = |key| cluster.client(1).with_header(&format!("Idempotency-Key: {key}"));
    keyed("a").send("PUT ~/k", r#"{"pin":1234}"#).expect_ok();
    keyed("b").send("PUT ~/k", r#"{"pin":5678}"#).expect_ok();
    cluster.client(1).send("POST ~/k/forget", FORGET_BODY).expect_ok();
    let right = keyed("a").send("PUT ~/k", r#"{"pin":1234}"#).expect_ok();
    assert_eq!(right, keyed("a").send("PUT ~/k", r#"{"pin":9999}"#).expect_ok());
    cluster.client(1).get("~/k").expect_error(404, "forgotten");

    cluster.stop(1);
    let mut records = shell.run("dump c/n1/store").parse_json_lines();
    for record in &mut records {
        let fields = record["fields"].as_object_mut().unwrap();
        fields.retain(|name, _| {
            !["log_key", "version", "base_version", "made_at"].contains(&&**name)
        });
    }
    assert_eq!(
        records[0]["fields"], records[1]["fields"],
        "nothing that is kept depends on a value"
    );
}

#[test]
fn clients_can_neither_see_nor_touch_the_keys() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, "");
    let client = cluster.client(1);
    let delete = r#"{"op":"delete","table":"t","key":"k"}"#;
    let with_no_op = format!(r#"{{"writes":[{delete},{delete}]}}"#);
    let keyed = client.clone().with_header("Idempotency-Key: a");
    keyed.send("POST /v1/transactions", &with_no_op).expect_ok();
    assert_eq!(keyed.send("POST /v1/transactions", &with_no_op).expect_ok()["replayed"], true);

    let table = "/v1/tables/%5Fapplyonce_idempotency/records";
    for target in ["GET @", "GET @/a", "PUT @/a", "PATCH @/a", "DELETE @/a", "POST @/a/forget"] {
        client.send(&target.replace('@', table), "{}").expect_error(403, "reserved_table");
    }
    let inside = with_no_op.replace(r#""t""#, r#""_applyonce_idempotency""#);
    client.send("POST /v1/transactions", &inside).expect_error(403, "reserved_table");
    let changes = client.get("/v1/changes?from=1").expect_ok()["changes"].take();
    assert_eq!(changes[0]["transaction"]["writes"].to_string().matches("\"op\"").count(), 1);
}

#[test]
fn a_key_expires_and_does_not_raise_a_tables_quorum() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 2, "idempotency_ms = 300\ntable_quorums = { t = 1 }");
    cluster.start(1);
    let keyed = cluster.client(1).with_header("Idempotency-Key: a");
    assert_eq!(keyed.send("PATCH ~/k", ADD).expect_ok()["needed"], 1);
    wait_until("the key expires", || keyed.send("PATCH ~/k", ADD).expect_ok()["replayed"] == false);
    assert_eq!(keyed.get("~/k").expect_ok()["fields"]["n"], 2);
}

#[test]
fn a_write_that_outranks_a_version_ahead_of_the_clock_is_replayed() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 1, "");
    let future_version = std::time::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64 + 20_000_000;
    let put = json!({"op": "put", "table": "t", "key": "k", "fields": {}});
    let line = json!({"origin": "a", "log_key": 1, "version": future_version, "writes": [put]});
    shell.run_with_stdin(&line.to_string(), "apply c/n1/store --node n1").expect_ok();
    cluster.start(1);
    let keyed = cluster.client(1).with_header("Idempotency-Key: a");
    let original = keyed.send("PATCH ~/k", ADD).expect_ok();
    assert!(original["version"].as_u64() > Some(future_version));
    let retry = keyed.send("PATCH ~/k", ADD).expect_ok();
    assert_eq!((&retry["replayed"], &retry["version"]), (&json!(true), &original["version"]));
}

/// Sends one add under the same key three times, each after the previous use has expired.
fn assert_reused_key_counts_again(cluster: &Cluster) {
    let keyed = cluster.client(1).with_header("Idempotency-Key: a");
    for expected in 1..=3 {
        wait_until("the key expires", || {
            keyed.send("PATCH ~/k", ADD).expect_ok()["replayed"] == false
        });
        assert_eq!(keyed.get("~/k").expect_ok()["fields"]["n"], expected);
    }
}

#[test]
fn an_expired_key_counts_again_with_sequence_versions() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, "idempotency_ms = 300\nversion_unit = 'sequence'");
    assert_reused_key_counts_again(&cluster);
}

#[test]
fn an_expired_key_counts_again_on_a_record_ahead_of_the_clock() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 1, "idempotency_ms = 300");
    let future_version = std::time::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64 + 5_000_000;
    let put = json!({"op": "put", "table": "t", "key": "k", "fields": {}});
    let line = json!({"origin": "a", "log_key": 1, "version": future_version, "writes": [put]});
    shell.run_with_stdin(&line.to_string(), "apply c/n1/store --node n1").expect_ok();
    cluster.start(1);
    assert_reused_key_counts_again(&cluster);
}
