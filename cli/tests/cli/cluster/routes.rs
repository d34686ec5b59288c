//! The HTTP routes for records, transactions, scans and the change feed.

use applyonce_tests::{Engine, on_each_engine, wait_until};
use serde_json::{Value, json};

use super::http_client::{HttpClient, Response};
use super::nodes::Cluster;
use crate::shell::{Shell, build_puts};

on_each_engine!(writes_replicate_and_report_whether_they_met_their_quorum);

fn writes_replicate_and_report_whether_they_met_their_quorum(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut cluster = Cluster::start_new(shell, 2, "");
    let (n1, n2) = (cluster.client(1), cluster.client(2));
    let written = n1.send("PUT ~/k", r#"{"n":1,"f":1.0,"gone":true}"#).expect_ok();
    assert_eq!((&written["quorum_met"], &written["acks"]), (&json!(true), &json!(2)));
    n2.send("PATCH ~/k", r#"{"set":{"s":"v"},"unset":["gone"],"add":{"n":2}}"#).expect_ok();
    assert_eq!(n1.get("~/k").expect_ok()["fields"], json!({"n": 3, "f": 1.0, "s": "v"}));
    n1.send("DELETE ~/k", "").expect_ok();
    n2.get("~/k").expect_error(404, "deleted");
    n2.get("~/other").expect_error(404, "absent");

    cluster.stop(2);
    let without_quorum = n1.send("PUT ~/late", "{}").expect_json(202);
    let quorum =
        ["quorum_met", "acks", "needed", "reason", "durability"].map(|name| &without_quorum[name]);
    assert_eq!(json!(quorum), json!([false, 1, 2, "quorum_not_met", "local"]));
    let metrics = n1.get("/metrics").body;
    assert!(metrics.contains("\napplyonce_mesh_quorums_missed_total 1\n"), "{metrics}");
    cluster.start(2);
    wait_until("the write arrives", || n2.get("~/late").status == 200);
}

#[test]
fn any_bytes_can_be_a_key() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, "");
    let client = cluster.client(1);
    for (encoded_key, key) in [
        ("a%2Fforget", json!("a/forget")),
        ("a+b%20%3F%25", json!("a+b ?%")),
        ("%2E%2E", json!("..")),
        ("%C3%A9", json!("é")),
        ("%00%FF", json!({"$base64": "AP8="})),
    ] {
        client.send(&format!("PUT /v1/tables/a%2Fb/records/{encoded_key}"), "{}").expect_ok();
        let record = client.get(&format!("/v1/tables/a%2Fb/records/{encoded_key}")).expect_ok();
        assert_eq!((&record["table"], &record["key"]), (&json!("a/b"), &key));
    }
}

#[test]
fn a_transaction_is_atomic() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, "");
    let client = cluster.client(1);
    let post = |second: &str| {
        let first = r#"{"op":"put","table":"t","key":"a","fields":{"v":"SECRET"}}"#;
        let body = format!(r#"{{"provenance":{{"actor":"me"}},"writes":[{first},{{{second}}}]}}"#);
        client.send("POST /v1/transactions", &body)
    };
    for invalid_write in [
        r#""op":"delete","table":"t","key":"""#,
        r#""op":"delete","table":"t","key":"b","version":1"#,
        r#""op":"forget","table":"t","key":"b","requestor":"r","basis":"b""#,
        r#""op":"erased","table":"t","key":"b","forgotten_at":1"#,
    ] {
        post(invalid_write).expect_error(400, "invalid");
    }
    client
        .send("POST /v1/transactions", r#"{"origin":"x","writes":[]}"#)
        .expect_error(400, "invalid");
    client.get("~/a").expect_error(404, "absent");

    post(r#""op":"relocate","table":"t","key":"a","residency":["n9"]"#)
        .expect_error(409, "no_resident");
    post(r#""op":"relocate","table":"t","key":"a","residency":["n1"]"#).expect_ok();
    let logged = &client.get("/v1/changes?from=1").expect_ok()["changes"][0]["transaction"];
    assert_eq!(logged["provenance"]["actor"], "me");
    assert_eq!(logged["writes"].as_array().unwrap().len(), 2);
}

/// Returns the concatenated keys of each page of a scan.
fn scan_pages(client: &HttpClient, query: &str) -> Vec<String> {
    let mut pages = Vec::new();
    let mut cursor = String::new();
    loop {
        let page = client.get(&format!("~?{query}{cursor}")).expect_ok();
        let records = page["records"].as_array().unwrap();
        pages.push(records.iter().map(|record| record["key"].as_str().unwrap()).collect());
        let Some(next) = page["next"].as_str() else { return pages };
        cursor = format!("&cursor={next}");
    }
}

#[test]
fn scans_are_paginated() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, "");
    let client = cluster.client(1);
    for key in ["a", "b", "b1", "b2", "c", "d"] {
        client.send(&format!("PUT ~/{key}"), "{}").expect_ok();
    }
    client.send("PUT /v1/tables/t2/records/z", "{}").expect_ok();
    assert_eq!(scan_pages(&client, "limit=3"), ["abb1", "b2cd"]);
    assert_eq!(scan_pages(&client, "limit=2&prefix=b"), ["bb1", "b2"]);
    assert_eq!(scan_pages(&client, "limit=3&from=b&to=d&reverse=true"), ["cb2b1", "b"]);
    assert_eq!(scan_pages(&client, "from=d&to=a"), [""]);
}

#[test]
fn the_feed_continues_from_a_scan_and_waits_for_changes() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 2, "");
    let (n1, n2) = (cluster.client(1), cluster.client(2));
    let list_keys = |page: &Value| {
        let changes = page["changes"].as_array().unwrap().iter();
        Value::from_iter(changes.map(|change| change["transaction"]["writes"][0]["key"].clone()))
    };
    n1.send("PUT ~/before", "{}").expect_ok();
    let from = n2.get("~").expect_ok()["changes_from"].take();
    assert_eq!(
        list_keys(&n2.get(&format!("/v1/changes?from={from}&wait_ms=1")).expect_ok()),
        json!([])
    );

    let waiting =
        n2.start_request(&format!("GET /v1/changes?from={from}&wait_ms=50000&limit=1"), "");
    for key in ["a", "b", "c"] {
        n1.send(&format!("PUT ~/{key}"), "{}").expect_ok();
    }
    let first = Response::from(waiting).expect_ok();
    assert_eq!(list_keys(&first), json!(["a"]));
    let rest = n2.get(&format!("/v1/changes?from={}", first["next"])).expect_ok();
    assert_eq!(list_keys(&rest), json!(["b", "c"]));
    n2.get("/v1/changes?from=1000000").expect_error(410, "needs_snapshot");
}

#[test]
fn adds_are_exact_and_an_add_to_a_string_is_refused() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, "");
    let client = cluster.client(1);
    client.send("PUT ~/k", r#"{"balance":250.0,"rate":0.1,"name":"SECRET"}"#).expect_ok();
    let keyed = client.clone().with_header("Idempotency-Key: a");
    for _ in 0..2 {
        keyed.send("PATCH ~/k", r#"{"add":{"balance":5,"rate":0.2}}"#).expect_ok();
    }
    client.send("PATCH ~/k", r#"{"add":{"balance":1,"name":1}}"#).expect_error(409, "not_a_number");
    let expected = json!({"balance": 255, "rate": 0.3, "name": "SECRET"});
    assert_eq!(client.get("~/k").expect_ok()["fields"], expected);
}

#[test]
fn the_feed_marks_writes_that_changed_nothing() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 1, "version_unit = \"sequence\"");
    let delete = r#"{"origin":"a","log_key":2,"writes":[{"op":"delete","table":"t","key":"k1"}]}"#;
    shell
        .run_with_stdin(
            &format!("{delete}\n{}", build_puts([1])),
            "apply c/n1/store --node n1 --sequence-versions",
        )
        .expect_ok();
    cluster.start(1);
    let changes = cluster.client(1).get("/v1/changes?from=1").expect_ok()["changes"].take();
    assert_eq!(changes[1]["transaction"]["writes"][0]["outcome"], "rejected");
    assert_eq!(cluster.client(1).send("PUT ~/k", "{}").expect_ok()["version"], 3);
}
