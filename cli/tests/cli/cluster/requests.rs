//! Authentication, request validation, limits and shutdown.

use std::io::{ErrorKind, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use applyonce_tests::{Engine, wait_until};

use super::http_client::Response;
use super::nodes::Cluster;
use crate::shell::Shell;

/// The requests that need the cluster's token, except the fence's.
pub const TARGETS: &str = "GET ~/k,HEAD ~/k,PUT ~/k,PATCH ~/k,DELETE ~/k,POST ~/k,POST ~/k/forget,\
    GET ~/k/forget,GET ~/k/certificate,GET ~,POST /v1/transactions,GET /v1/changes?from=1,\
    GET /v1/forgets,GET /v1/status,GET /v1/digest,GET /v1/hashes,POST /v1/verify,\
    POST /v1/backup,POST /v1/snapshot,GET /v1/markers,GET /v1/members,PUT /v1/members/x,\
    DELETE /v1/members/x,POST /v1/resync,GET /metrics,GET /unknown,GET /health/../metrics";

#[test]
fn a_client_without_the_token_gets_nothing() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, "");
    let token = &cluster.token;
    let anonymous = cluster.client(1).without_token();
    cluster.client(1).send("PUT ~/k", r#"{"v":"SECRET"}"#).expect_ok();
    for header in [
        "Accept: */*".into(),
        "Authorization: Bearer ".into(),
        format!("Authorization: Bearer {}", &token[..token.len() - 1]),
        format!("Authorization: Bearer {token}x"),
        format!("Authorization: Basic {token}"),
    ] {
        for target in TARGETS.split(',') {
            let response = anonymous.clone().with_header(&header).send(target, "{}");
            assert_eq!(response.status, 401, "{target}");
            assert!(!response.body.contains("SECRET") && !response.body.contains(&token[..8]));
        }
    }
    anonymous.get("~/k").expect_error(401, "unauthorized");
    anonymous.get("/health").expect_ok();
    assert_eq!(cluster.client(1).get("~/k").expect_ok()["fields"]["v"], "SECRET");
    assert!(!shell.contains_text("n1.log", &token[..8]));
}

#[test]
fn an_invalid_request_is_named_but_not_quoted_and_writes_nothing() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, "");
    let client = cluster.client(1);
    let deep = format!(r#"{{"v":{}"SECRET"{}}}"#, "[".repeat(101), "]".repeat(101));
    for (target, body) in [
        ("PUT ~/k", r#""SECRET""#),
        ("PUT ~/k", r#"{"v":SECRET}"#),
        ("PUT ~/k", ""),
        ("PUT ~/k", &deep),
        ("PUT ~/k?SECRET", "{}"),
        (&format!("PUT ~/{}", "SECRET".repeat(171)), "{}"),
        ("PUT /v1/tables/%FF/records/k", "{}"),
        ("PATCH ~/k", r#"{"add":{"n":"SECRET"}}"#),
        ("POST ~/k/forget", r#""SECRET""#),
        ("POST ~/k/forget", r#"{"requestor":"SECRET","basis":""}"#),
        ("GET ~/k?verify_erasure=5", ""),
        ("GET ~?limit=0", ""),
        ("GET ~?limit=1&limit=2", ""),
        ("GET ~?cursor=*", ""),
        ("GET /v1/changes?wait_ms=60001", ""),
        ("PUT /v1/members/n2", r#"{"address":"SECRET"}"#),
    ] {
        client.send(target, body).expect_error(400, "invalid");
    }
    client
        .clone()
        .with_header("Idempotency-Key:")
        .send("PUT ~/k", "{}")
        .expect_error(400, "invalid");
    client.send("PUT ~/a/b", "{}").expect_error(404, "no_route");
    client.send("POST ~/k", "{}").expect_error(405, "bad_method");
    assert_eq!(client.get("/v1/status").expect_ok()["store"]["counts"]["applied"], 0);
}

#[test]
fn oversized_requests_are_rejected() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, "max_body_bytes = 100000");
    let client = cluster.client(1);
    let build_body = |bytes: usize| format!(r#"{{"v":"{}"}}"#, "x".repeat(bytes - 8));
    // Together they exceed the memory budget, so each must release its reservation.
    for _ in 0..3 {
        client.send("PUT ~/k", &build_body(100_000)).expect_ok();
    }
    client.send("PUT ~/k", &build_body(100_001)).expect_error(413, "too_large");

    let declared_length =
        client.clone().with_header("Content-Length: 99999999999").build_head("PUT ~/k");
    Response::from(client.send_raw(&declared_length)).expect_error(413, "too_large");
    let chunked = client.clone().with_header("Transfer-Encoding: chunked").build_head("PUT ~/k");
    let unterminated = chunked + &format!("1000\r\n{}\r\n", " ".repeat(4096)).repeat(30);
    Response::from(client.send_raw(&unterminated)).expect_error(413, "too_large");
    let padded = client.with_header(&format!("Padding: {}", "x".repeat(40_000)));
    assert_eq!(padded.get("~/k").status, 431);
}

/// Sends a byte every 20 ms until the node closes the connection, and returns the response.
fn send_slowly(mut socket: TcpStream) -> String {
    socket.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
    let mut response = String::new();
    wait_until("the node closes the connection", || {
        let _ = socket.write(b" ");
        !socket
            .read_to_string(&mut response)
            .is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    });
    response
}

#[test]
fn slow_requests_are_rejected() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, "request_timeout_ms = 700");
    let client = cluster.client(1);
    let mut idle = client.send_raw("");
    assert_eq!(send_slowly(client.send_raw("GET /health HTTP/1.1\r\nSlow: ")), "");
    let response = send_slowly(
        client.send_raw(&client.clone().with_header("Content-Length: 30000").build_head("PUT ~/k")),
    );
    assert!(response.starts_with("HTTP/1.1 408") && response.contains("too_slow"), "{response}");
    assert_eq!(idle.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_client_that_stops_reading_loses_its_connection() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, "request_timeout_ms = 700\nmax_connections = 1");
    let client = cluster.client(1);
    client.send("PUT ~/k", &format!(r#"{{"v":"{}"}}"#, "x".repeat(1 << 20))).expect_ok();
    let requests = client.build_head("GET ~/k").replace("Connection: close\r\n", "").repeat(100);
    let mut stalled = client.send_raw(&requests);
    // With `max_connections = 1`, this succeeds only after the node closes the stalled connection.
    client.get("/health").expect_ok();
    let mut received = Vec::new();
    let _ = stalled.read_to_end(&mut received);
    assert!(received.len() < 100 << 20);
}

#[test]
fn connections_past_the_limit_wait_for_a_free_slot() {
    let shell = Shell::new(Engine::Lmdb);
    let cluster = Cluster::start_new(&shell, 1, "max_connections = 2\nrequest_timeout_ms = 60000");
    let client = cluster.client(1);
    let first = client.send_raw("");
    let _second = client.send_raw("");
    let third = client.start_request("GET /health", "");
    third.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
    assert_eq!(third.peek(&mut [0]).unwrap_err().kind(), ErrorKind::WouldBlock);
    drop(first);
    third.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
    Response::from(third).expect_ok();
}

#[test]
fn sigterm_lets_in_flight_requests_finish_and_closes_the_store() {
    let shell = Shell::new(Engine::Lmdb);
    let mut cluster = Cluster::start_new(&shell, 1, "");
    let client = cluster.client(1);
    let head = client
        .clone()
        .with_header("Content-Length: 7")
        .with_header("Expect: 100-continue")
        .build_head("PUT ~/k");
    let _idle = client.send_raw("");
    let mut in_flight = client.send_raw(&head);
    in_flight.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()]).unwrap();

    cluster.terminate(1);
    wait_until("the node stops listening", || {
        TcpStream::connect((Ipv4Addr::LOCALHOST, client.port)).is_err()
    });
    in_flight.write_all(br#"{"n":1}"#).unwrap();
    Response::from(in_flight).expect_ok();
    cluster.stop(1);
    assert_eq!(shell.get_state("c/n1/store", "k"), "live");
    assert!(!shell.contains_text("n1.log", "WARN"));
}
