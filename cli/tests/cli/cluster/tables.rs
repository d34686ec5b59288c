//! Tables, their options, expiry and the `max`, `min` and `merge` edits over HTTP.

use applyonce_tests::{Engine, on_each_engine};
use serde_json::json;

use super::nodes::Cluster;
use crate::shell::Shell;
use crate::tables::FAR_EXPIRY;

on_each_engine!(configured_tables_merge_and_can_be_dropped, a_retried_merge_counts_once);

const TABLES: &str = r#"
tables.t = { merge = "json_merge_patch" }
tables.strict = { update_only = true, capture_changes = true, merge = "set_union" }"#;

fn configured_tables_merge_and_can_be_dropped(engine: Engine) {
    let shell = &Shell::new(engine);
    let cluster = Cluster::start_new(shell, 2, TABLES);
    let (n1, n2) = (cluster.client(1), cluster.client(2));
    n1.send("PUT ~/k", r#"{"high":5,"low":5,"doc":{"a":1,"b":2}}"#).expect_ok();
    let edits = r#"{"max":{"high":7},"min":{"low":7},"merge":{"doc":{"a":null,"c":3}}}"#;
    cluster.client(2).with_header("Idempotency-Key: a").send("PATCH ~/k", edits).expect_ok();
    let expected = json!({"high": 7, "low": 5, "doc": {"b": 2, "c": 3}});
    assert_eq!(n1.get("~/k").expect_ok()["fields"], expected);

    let strict = "/v1/tables/strict/records/k";
    let without_record = n1.send(&format!("PATCH {strict}"), r#"{"set":{"a":1}}"#).expect_ok();
    assert_eq!(without_record["no_record_writes"], 1);
    n2.get(strict).expect_error(404, "absent");
    n1.send(&format!("PUT {strict}"), "{}").expect_ok();
    let merge = r#"{"merge":{"tags":"SECRET"}}"#;
    n1.send(&format!("PATCH {strict}"), merge).expect_error(409, "merge_refused");
    n1.send("PATCH /v1/tables/plain/records/k", merge).expect_error(409, "no_merge_function");

    let strict_status = json!({
        "table": "strict", "has_records": true, "update_only": true, "capture_changes": true,
        "merge": "set_union",
    });
    let tables = n2.get("/v1/tables").expect_ok()["tables"].take();
    assert_eq!((tables.as_array().unwrap().len(), &tables[0]), (2, &strict_status));
    assert_eq!(shell.run("table show c/n2/node.toml strict --json").parse_json(), strict_status);

    // A client turns the key `..` into the first of these paths.
    n1.send("DELETE /v1/tables/t/", "").expect_error(404, "no_route");
    n1.send("DELETE /v1/tables/t?x", "").expect_error(400, "invalid");
    n1.send("DELETE /v1/tables/_applyonce_idempotency", "").expect_error(403, "reserved_table");
    assert_eq!(n1.send("DELETE /v1/tables/t", "").expect_ok()["quorum_met"], true);
    n2.get("~/k").expect_error(404, "deleted");
    assert!(shell.run("table drop c/n1/node.toml strict").expect_ok().contains("2 of the 2"));
    let listed = shell.run("table list c/n2/node.toml --json").parse_json_lines();
    assert_eq!(Vec::from_iter(listed.iter().map(|table| &table["has_records"])), [false, false]);
}

#[test]
fn records_expire_and_renew() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 2, "");
    let (n1, n2) = (cluster.client(1), cluster.client(2));
    let get_expiry = || n2.get("~/k").expect_ok()["expires_at"].take();
    n1.send(&format!("PUT ~/k?expires_at={FAR_EXPIRY}"), r#"{"n":1}"#).expect_ok();
    n1.send("PATCH ~/k", r#"{"add":{"n":1}}"#).expect_ok();
    assert_eq!(get_expiry(), FAR_EXPIRY);
    n1.send("PATCH ~/k", r#"{"expires_at":0}"#).expect_ok();
    assert_eq!(get_expiry(), json!(null));

    let keyed = cluster.client(1).with_header("Idempotency-Key: a");
    let build_renewal = |expiry: u64| format!(r#"{{"add":{{"n":1}},"expires_at":{expiry}}}"#);
    keyed.send("PATCH ~/k", &build_renewal(FAR_EXPIRY)).expect_ok();
    assert_eq!(keyed.send("PATCH ~/k", &build_renewal(FAR_EXPIRY)).expect_ok()["replayed"], true);
    let other_expiry = keyed.send("PATCH ~/k", &build_renewal(FAR_EXPIRY + 1));
    other_expiry.expect_error(422, "idempotency_key_reused");
    assert_eq!(n2.get("~/k").expect_ok()["fields"]["n"], 3);

    n1.send("PATCH ~/k", r#"{"expires_at":1000}"#).expect_ok();
    n2.get("~/k").expect_error(404, "expired");
    assert_eq!(n2.get("/v1/tables/t/records").expect_ok()["records"], json!([]));
    for target in ["PUT ~/k?expires_at=soon", "PUT ~/k?", "PUT ~/k?x", "PATCH ~/k?expires_at=1"] {
        n1.send(target, "{}").expect_error(400, "invalid");
    }
}

/// The built-in functions are idempotent, so the test also checks that the operand has a token.
fn a_retried_merge_counts_once(engine: Engine) {
    let shell = &Shell::new(engine);
    let settings = format!("write_quorum = 1\nbarrier_timeout_ms = 200{TABLES}");
    let mut cluster = Cluster::start_new(shell, 2, &settings);
    let [n1, n2] = [1, 2].map(|node| cluster.client(node).with_header("Idempotency-Key: a"));
    let edits = r#"{"add":{"n":1},"max":{"high":3},"min":{"low":3},"merge":{"doc":{"a":1}}}"#;
    cluster.stop(2);
    n1.send("PATCH ~/k", edits).expect_ok();
    cluster.kill(1);
    cluster.start(2);
    assert_eq!(n2.send("PATCH ~/k", edits).expect_ok()["replayed"], false);
    cluster.client(2).send("PATCH ~/k", r#"{"merge":{"doc":{"a":2}}}"#).expect_ok();
    cluster.start(1);
    cluster.wait_for_equal_digests();
    for keyed in [n1, n2] {
        assert_eq!(keyed.send("PATCH ~/k", edits).expect_ok()["replayed"], true);
        let expected = json!({"n": 1, "high": 3, "low": 3, "doc": {"a": 2}});
        assert_eq!(keyed.get("~/k").expect_ok()["fields"], expected);
        let changes = keyed.get("/v1/changes?from=1").expect_ok()["changes"].take();
        let tokens = &changes[0]["transaction"]["writes"][0]["once"];
        assert!(tokens["doc"]["hash"].is_string(), "{changes}");
    }
}

#[test]
fn a_key_reused_after_its_expiry_keeps_the_first_merge() {
    let shell = Shell::new(Engine::Lmdb);
    let settings = format!("version_unit = \"sequence\"\nidempotency_ms = 1{TABLES}");
    let cluster = Cluster::start_new(&shell, 1, &settings);
    let keyed = cluster.client(1).with_header("Idempotency-Key: a");
    keyed.send("PATCH ~/k", r#"{"merge":{"doc":{"a":1}}}"#).expect_ok();
    applyonce_tests::wait_until("the key expires", || {
        keyed.send("PATCH ~/k", r#"{"merge":{"doc":{"b":2}}}"#).status == 200
    });
    assert_eq!(keyed.get("~/k").expect_ok()["fields"]["doc"], json!({"a": 1, "b": 2}));
    cluster.client(1).send("PUT ~/k?expires_at=5", "{}").expect_error(400, "invalid");
}
