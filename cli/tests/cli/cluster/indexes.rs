//! The HTTP routes for indexes, and the `[indexes]` table of a node's config.

use applyonce_tests::{Engine, on_each_engine, wait_until};
use serde_json::{Value, json};

use super::http_client::HttpClient;
use super::nodes::Cluster;
use crate::shell::{Shell, build_puts};

on_each_engine!(configured_indexes_refuse_local_duplicates_and_list_replicated_ones);

const BY_EMAIL: &str = r#"indexes.by_email = { table = "t", fields = ["email"], unique = true }"#;

/// The `member` of all items under `list`, from each page of `path`.
fn read_pages(client: &HttpClient, path: &str, list: &str, member: &str) -> Value {
    let mut pages = Vec::new();
    let mut cursor = String::new();
    loop {
        let page = client.get(&format!("{}{cursor}", path.replace('"', "%22"))).expect_ok();
        pages.push(Value::from_iter(
            page[list].as_array().unwrap().iter().map(|item| item[member].clone()),
        ));
        let Some(next) = page["next"].as_str() else { return pages.into() };
        cursor = format!("&cursor={next}");
    }
}

fn configured_indexes_refuse_local_duplicates_and_list_replicated_ones(engine: Engine) {
    let shell = &Shell::new(engine);
    let mut cluster = Cluster::init(shell, 2, BY_EMAIL);
    for (node, key, email) in [(1, "a", "x"), (2, "b", "x"), (1, "c", "y"), (2, "d", "y")] {
        shell
            .run(&format!(
                r#"put c/n{node}/store t {key} {{"email":"{email}"}} --node n{node} ENGINE"#
            ))
            .expect_ok();
    }
    cluster.start_all(2);
    cluster.wait_for_equal_digests();
    cluster.client(1).send("PUT ~/e", r#"{"email":"SECRET"}"#).expect_ok();
    for client in [1, 2].map(|node| cluster.client(node)) {
        client.send("PUT ~/f", r#"{"email":"SECRET"}"#).expect_error(409, "unique_violation");
        let violations = "/v1/indexes/by_email/violations?limit=1";
        let keys = read_pages(&client, violations, "violations", "keys");
        assert_eq!(keys, json!([[["a", "b"]], [["c", "d"]]]));
    }

    cluster.stop(1);
    cluster.edit_config(1, |text| text.replace("unique = true", "unique = false"));
    shell.run("serve c/n1/node.toml").expect_error("drop it first");
    cluster.edit_config(1, |text| text.replace(r#"table = "t""#, r#"table = "_applyonce_x""#));
    shell.run("serve c/n1/node.toml").expect_error("reserved table");
}

#[test]
fn an_index_is_created_paged_and_dropped_on_a_running_node() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::init(&shell, 1, "");
    shell.run_with_stdin(&build_puts(1..=3000), "apply c/n1/store --node n1").expect_ok();
    shell.run("index create c/n1/store hidden _applyonce_idempotency v").expect_ok();
    cluster.start(1);
    let client = cluster.client(1);
    for (key, age) in [("a", 30), ("b", 9), ("c", 100), ("d", 30)] {
        client
            .send(&format!("PUT ~/{key}"), &json!({"city": "Oslo", "age": age}).to_string())
            .expect_ok();
    }
    let put_index =
        || client.send("PUT /v1/indexes/people", r#"{"table":"t","fields":["city","age"]}"#);
    assert_eq!(put_index().expect_json(202)["ready"], false);
    wait_until("the index is ready", || {
        let response = client.get("/v1/indexes/people/records");
        let is_ready = response.status == 200;
        if !is_ready {
            response.expect_error(503, "index_not_ready");
        }
        is_ready
    });
    assert_eq!(client.get("/v1/indexes").expect_ok()["indexes"][1], put_index().expect_ok());

    let scan = |query| {
        read_pages(&client, &format!("/v1/indexes/people/records?{query}"), "records", "key")
    };
    assert_eq!(scan("limit=2"), json!([["b", "a"], ["d", "c"]]));
    assert_eq!(scan(r#"equal="Oslo"&equal=30.0&limit=1"#), json!([["a"], ["d"]]));
    assert_eq!(
        scan(r#"equal="Oslo"&from=10&through=100&reverse=true&limit=2"#),
        json!([["c", "d"], ["a"]])
    );
    assert_eq!(scan(r#"equal="Oslo"&to=30"#), json!([["b"]]));
    assert_eq!(scan(r#"prefix="Ot""#), json!([[]]));
    for query in [
        "equal=SECRET",
        "equal=1&equal=2&from=3",
        "to=1&through=1",
        "to=1&to=1",
        "prefix=1",
        "cursor=AAAA",
    ] {
        client.get(&format!("/v1/indexes/people/records?{query}")).expect_error(400, "invalid");
    }
    client.get("/v1/indexes/people/violations").expect_error(400, "invalid");
    client.get("/v1/indexes/hidden/records").expect_error(404, "unknown_index");
    assert_eq!(client.clone().without_token().get("/v1/indexes/people/records").status, 401);
    let reserved = r#"{"table":"_applyonce_idempotency","fields":["v"]}"#;
    client.send("PUT /v1/indexes/other", reserved).expect_error(403, "reserved_table");

    assert_eq!(client.send("DELETE /v1/indexes/people", "").expect_ok()["dropped"], true);
    client.get("/v1/indexes/people/records").expect_error(404, "unknown_index");
}

#[test]
fn a_page_of_large_records_ends_early_and_erasure_can_be_verified() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster =
        Cluster::start_new(&shell, 2, &format!("response_memory_bytes = 1\n{BY_EMAIL}"));
    let client = cluster.client(1);
    for key in ["b", "a"] {
        client
            .send(&format!("PUT ~/{key}"), &json!({"email": "x".repeat(40_000) + key}).to_string())
            .expect_ok();
    }
    let keys = read_pages(&client, "/v1/indexes/by_email/records?limit=10", "records", "key");
    assert_eq!(keys, json!([["a"], ["b"]]));

    cluster.stop(2);
    for route in ["records", "violations"] {
        let path = format!("/v1/indexes/by_email/{route}?verify_erasure_ms=1");
        let response = wait_until("the bound passes", || {
            Some(client.get(&path)).filter(|response| response.status != 200)
        });
        response.expect_error(503, "erasure_unverified");
    }
}
