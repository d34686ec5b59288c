//! Slow clients can neither exhaust a node's memory nor block other clients.

use std::io::Write;
use std::net::TcpStream;

use applyonce_tests::Engine;
use serde_json::json;

use super::http_client::{HttpClient, Response};
use super::nodes::Cluster;
use crate::shell::Shell;

/// Longer than a client's own timeout, so that the node never disconnects the slow clients.
const LONG_TIMEOUT: &str = "request_timeout_ms = 600000";

fn build_body(value_bytes: usize) -> String {
    format!(r#"{{"v":"{}"}}"#, "x".repeat(value_bytes))
}

fn wait_for_first_byte(socket: &TcpStream) {
    assert_eq!(socket.peek(&mut [0]).unwrap(), 1);
}

fn count_scanned_records(client: &HttpClient) -> usize {
    let mut record_count = 0;
    let mut query = String::new();
    loop {
        let page = client.get(&format!("~?{query}")).expect_ok();
        record_count += page["records"].as_array().unwrap().len();
        let Some(next) = page["next"].as_str() else { return record_count };
        query = format!("cursor={next}");
    }
}

#[test]
fn slow_scans_share_a_memory_limit() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, LONG_TIMEOUT);
    let client = cluster.client(1);
    let put = |key: u32| json!({"op": "put", "table": "t", "key": key.to_string(), "fields": {"v": "x".repeat(5000)}});
    for first_key in (0..1000).step_by(100) {
        let writes = Vec::from_iter((first_key..first_key + 100).map(put));
        client.send("POST /v1/transactions", &json!({ "writes": writes }).to_string()).expect_ok();
    }

    let targets = ["GET ~", "GET /v1/changes?from=1"].into_iter().cycle();
    let slow_clients =
        Vec::from_iter(targets.take(400).map(|target| client.start_request(target, "")));
    slow_clients.iter().for_each(wait_for_first_byte);
    assert_eq!(count_scanned_records(&client), 1000);
    let peak_mebibytes = cluster.get_peak_memory_bytes(1) >> 20;
    println!("peak memory with 400 slow clients: {peak_mebibytes} MiB");
    assert!(peak_mebibytes < 400, "{peak_mebibytes} MiB");
}

#[test]
fn a_large_record_waits_until_slow_clients_release_the_memory() {
    let shell = Shell::new(Engine::Lmdb);
    let settings = format!("{LONG_TIMEOUT}\nresponse_memory_bytes = 1000000");
    let cluster = Cluster::start_new(&shell, 1, &settings);
    let client = cluster.client(1);
    // More than the sockets' buffers hold, and more than the whole limit.
    client.send("PUT ~/large", &build_body(12 << 20)).expect_ok();
    client.send("PUT ~/small", "{}").expect_ok();
    let slow_client = client.start_request("GET ~/large", "");
    wait_for_first_byte(&slow_client);

    let waiting_client = client.start_request("GET ~/large", "");
    client.get("~/small").expect_ok();
    client.send("PUT ~/large", &build_body(11 << 20)).expect_ok();
    drop(slow_client);
    // It was rendered only after the second put, so it held no memory while it waited.
    let record = Response::from(waiting_client).expect_ok();
    assert_eq!(record["fields"]["v"].as_str().unwrap().len(), 11 << 20);
}

#[test]
fn stalled_uploads_do_not_delay_other_writes() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, LONG_TIMEOUT);
    let client = cluster.client(1);
    let head = client.clone().with_header("Content-Length: 100000000").build_head("PUT ~/stalled");
    let stall_after = |sent_bytes| {
        let mut socket = client.send_raw(&head);
        socket.write_all(&vec![b' '; sent_bytes]).unwrap();
        socket
    };
    let _stalled_late = [20 << 20; 2].map(stall_after);
    let _stalled_early = [100_000; 8].map(stall_after);
    for value_bytes in [10, 100_000, 2_000_000] {
        client.send("PUT ~/k", &build_body(value_bytes)).expect_ok();
    }
}
