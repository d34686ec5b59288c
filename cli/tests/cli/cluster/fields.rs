//! `PUT` and `GET` of one field's bytes.

use std::io::Write;

use applyonce_tests::{Engine, on_each_engine, wait_until};

use super::http_client::Response;
use super::nodes::{Cluster, FORGET_BODY};
use crate::shell::Shell;

on_each_engine!(a_streamed_field_replicates_and_is_forgotten);

fn count_value_files(shell: &Shell) -> usize {
    let paths = shell.list_tree("");
    paths.iter().filter(|path| path.parent().unwrap().ends_with("values")).count()
}

fn a_streamed_field_replicates_and_is_forgotten(engine: Engine) {
    let shell = &Shell::new(engine);
    let cluster = Cluster::start_new(shell, 2, "");
    let client = cluster.client(1);
    let content = "canary-7741 ".repeat(50_000);
    client.send("PUT ~/k", r#"{"name":"file"}"#).expect_ok();
    client.send("PUT ~/k/fields/a%2Fb", &content).expect_ok();
    client.send("PUT ~/opaque/fields/", "row").expect_ok();

    let etag = client.get("~/k").get_header("etag");
    for node in [1, 2] {
        let response = cluster.client(node).get("~/k/fields/a%2Fb");
        assert_eq!(response.get_header("content-type"), "application/octet-stream");
        assert_eq!(response.get_header("etag"), etag);
        assert!(response.body == content);
    }
    assert_eq!(client.get("~/k/fields/name").expect_ok(), "file");
    assert_eq!(client.get("~/opaque/fields/").body, "row");
    client.get("~/k/fields/other").expect_error(404, "no_field");
    let unchanged = cluster.client(1).with_header(&format!("If-None-Match: {etag}"));
    assert_eq!(unchanged.get("~/k/fields/name").status, 304);
    unchanged.send("PUT ~/k/fields/other", &content).expect_error(412, "precondition_failed");
    assert_eq!(count_value_files(shell), 2);

    client.send("POST ~/k/forget", FORGET_BODY).expect_ok();
    client.get("~/k/fields/a%2Fb").expect_error(404, "forgotten");
    assert_eq!(count_value_files(shell), 0);
    assert!(!shell.contains_text("", "canary-7741"));
}

#[test]
fn a_streamed_field_counts_once_under_its_idempotency_key() {
    let shell = &Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(shell, 1, "");
    let client = cluster.client(1).with_header("Idempotency-Key: upload");
    let content = "x".repeat(300_000);
    for is_replayed in [false, true] {
        assert_eq!(
            client.send("PUT ~/k/fields/body", &content).expect_ok()["replayed"],
            is_replayed
        );
    }
    let other = content.to_uppercase();
    client.send("PUT ~/k/fields/body", &other).expect_error(422, "idempotency_key_reused");
    assert_eq!(count_value_files(shell), 1);
}

#[test]
fn an_upload_takes_little_memory_and_an_interrupted_one_leaves_no_file() {
    let shell = &Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(shell, 1, "");
    let client = cluster.client(1);
    let start_upload = |size_bytes: usize| {
        let sized = client.clone().with_header(&format!("Content-Length: {size_bytes}"));
        client.send_raw(&sized.build_head("PUT ~/k/fields/body"))
    };
    let mut interrupted = start_upload(2 << 20);
    interrupted.write_all(&vec![b'x'; 1 << 20]).unwrap();
    wait_until("the upload has a file", || count_value_files(shell) == 1);
    drop(interrupted);
    wait_until("the file is removed", || count_value_files(shell) == 0);
    Response::from(start_upload((64 << 20) + 1)).expect_error(400, "invalid");

    client.send("PUT ~/k/fields/body", "short").expect_ok();
    let initial_bytes = cluster.get_peak_memory_bytes(1);
    let content = "x".repeat(64 << 20);
    client.send("PUT ~/k/fields/body", &content).expect_ok();
    assert!(client.get("~/k/fields/body").body == content);
    let added_kib = (cluster.get_peak_memory_bytes(1) - initial_bytes) >> 10;
    println!("streaming 64 MiB raised the peak by {added_kib} KiB");
    assert!(added_kib < 12 << 10, "{added_kib} KiB");
}
