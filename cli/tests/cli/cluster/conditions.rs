//! `ETag`, `If-Match` and `If-None-Match`.

use std::thread;

use applyonce_tests::{Engine, on_each_engine, wait_until};
use serde_json::json;

use super::nodes::{Cluster, FORGET_BODY};
use crate::shell::Shell;

const FAILED: &str = "precondition_failed";

on_each_engine!(a_write_with_an_unmet_condition_gets_412_and_changes_nothing);

fn a_write_with_an_unmet_condition_gets_412_and_changes_nothing(engine: Engine) {
    let shell = &Shell::new(engine);
    let cluster = Cluster::start_new(shell, 1, "");
    let client = cluster.client(1);
    let build_client = |header: &str| cluster.client(1).with_header(header);
    build_client("If-Match: *").send("PUT ~/k", r#"{"n":0}"#).expect_error(412, FAILED);
    build_client("If-None-Match: *").send("PUT ~/k", r#"{"n":1}"#).expect_ok();
    let etag = client.get("~/k").get_header("etag");

    for header in [
        "If-None-Match: *".into(),
        format!("If-None-Match: \"other\", W/{etag}"),
        "If-Match: \"other\"".into(),
        "If-Match: unquoted".into(),
        "If-Match:".into(),
        format!("If-Match: W/{etag}"),
        format!("If-Match: {etag}\r\nIf-None-Match: {etag}"),
    ] {
        for (target, body) in
            [("PUT ~/k", "{}"), ("PATCH ~/k", r#"{"add":{"n":1}}"#), ("DELETE ~/k", "")]
        {
            build_client(&header).send(target, body).expect_error(412, FAILED);
        }
    }
    build_client("If-None-Match: unquoted").send("PUT ~/k", "{}").expect_error(400, "invalid");
    let delete = r#"{"writes":[{"op":"delete","table":"t","key":"k"}]}"#;
    build_client("If-Match: \"other\"")
        .send("POST /v1/transactions", delete)
        .expect_error(400, "invalid");
    build_client("If-Match: \"other\"")
        .send("POST ~/k/forget", FORGET_BODY)
        .expect_error(400, "invalid");
    assert_eq!(client.get("~/k").expect_ok()["fields"], json!({"n": 1}));

    let cached = build_client(&format!("If-None-Match: {etag}")).get("~/k");
    assert_eq!((cached.status, &*cached.body, cached.get_header("etag")), (304, "", etag.clone()));
    build_client("If-Match: \"other\"").get("~/k").expect_error(412, FAILED);

    // The same fields written again are a new state. A keyed retry is a replay, not a conflict.
    let current = build_client(&format!("If-Match: \"other\", {etag}"));
    let keyed = current.clone().with_header("Idempotency-Key: a");
    keyed.send("PUT ~/k", r#"{"n":1}"#).expect_ok();
    assert_eq!(keyed.send("PUT ~/k", r#"{"n":1}"#).expect_ok()["replayed"], true);
    current.send("DELETE ~/k", "").expect_error(412, FAILED);
    build_client("If-Match: *").send("DELETE ~/k", "").expect_ok();
    build_client("If-None-Match: *").send("PUT ~/k", "{}").expect_ok();
}

#[test]
fn one_of_concurrent_writes_with_the_same_etag_succeeds() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, "");
    let client = cluster.client(1);
    client.send("PUT ~/k", r#"{"n":0}"#).expect_ok();
    let conditional =
        client.clone().with_header(&format!("If-Match: {}", client.get("~/k").get_header("etag")));
    let add = || conditional.send("PATCH ~/k", r#"{"add":{"n":1}}"#).status;
    let mut statuses = thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(add)).map(|client| client.join().unwrap())
    });
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 412, 412, 412, 412, 412, 412, 412]);
    assert_eq!(client.get("~/k").expect_ok()["fields"]["n"], 1);
}

#[test]
fn an_etag_is_valid_on_every_member_and_after_collection() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 2, "horizon_delay_ms = 100");
    let (n1, n2) = (cluster.client(1), cluster.client(2));
    let written = n1.send("PATCH ~/k", r#"{"set":{"s":"v"},"add":{"n":1}}"#).expect_ok();
    let etag = n1.get("~/k").get_header("etag");
    wait_until("the patch's stamps are collected", || {
        n1.send("PUT ~/other", "{}");
        let status = n2.get("/v1/status").expect_ok();
        status["store"]["horizon"]["collected"].as_u64() >= written["version"].as_u64()
    });
    assert_eq!(n2.get("~/k").get_header("etag"), etag);
}
