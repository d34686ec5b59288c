//! Cache tables on real nodes.

use applyonce_tests::{Engine, on_each_engine};
use serde_json::json;

use super::nodes::Cluster;
use crate::shell::Shell;

on_each_engine!(a_node_evicts_by_its_own_budget_and_fetches_from_a_peer);

fn a_node_evicts_by_its_own_budget_and_fetches_from_a_peer(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut cluster =
        Cluster::init(shell, 2, r#"tables.t = { cache = true, stub_fields = ["name"] }"#);
    cluster
        .edit_config(1, |text| text.replace("cache = true", "cache = true, budget_bytes = 4800"));
    cluster.start_all(2);
    let (n1, n2) = (cluster.client(1), cluster.client(2));
    let fields = json!({ "name": "ada", "text": "x".repeat(1000) });
    for key in 0..5 {
        n1.send(&format!("PUT ~/{key}"), &fields.to_string()).expect_ok();
    }
    let stub = json!({
        "table": "t", "key": "0", "state": "stub", "fields": { "name": "ada" }, "lacks_body": true,
    });
    assert_eq!(n1.get("~/0").expect_ok(), stub);
    n1.get("~/0/fields/text").expect_error(404, "lacks_body");
    assert_eq!(n2.get("~/0").expect_ok()["fields"], fields);
    assert_eq!(n1.get("/v1/tables/t").expect_ok()["budget_bytes"], 4800);
    assert_eq!(n1.get("/v1/status").expect_ok()["store"]["caches"][0]["record_count"], 2);
    cluster.wait_for_equal_digests();

    let fetched = n1.get("~/0?fetch=true").expect_ok();
    assert_eq!((&fetched["fields"], &fetched["holder"]), (&fields, &json!("n2")));
    assert_eq!(n1.get("~/0").expect_ok(), stub);
    let kept = n1.send("POST ~/0/fetch", "").expect_ok();
    assert_eq!((&kept["fields"], &kept["stored"]), (&fields, &json!(true)));
    assert_eq!(n1.get("~/0").expect_ok()["fields"], fields);
    n1.get("~/absent?fetch=true").expect_error(404, "absent");
    n1.clone().with_header("If-Match: *").get("~/0?fetch=true").expect_error(400, "invalid");

    for node in [1, 2] {
        assert_eq!(shell.run(&format!("evict c/n{node}/node.toml t 0")).expect_ok(), "evicted\n");
    }
    n1.get("~/0?fetch=true").expect_error(503, "body_unavailable");
    n1.send("PUT /v1/tables/plain/records/k", r#"{"n":1}"#).expect_ok();
    n1.send("POST /v1/tables/plain/records/k/evict", "").expect_error(409, "last_copy");
}
