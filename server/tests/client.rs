//! Tests of the client against a scripted loopback server.

use std::net::SocketAddr;
use std::time::Duration;

use applyonce_server::client::{Client, Method, RequestError, build_record_path};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket};

const TIMEOUT: Duration = Duration::from_secs(60);

/// Accepts one connection, and passes each request line to `respond`. `None` closes the connection.
async fn start_server(respond: fn(&str) -> Option<String>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        let (stream, _) = listener.accept().await.unwrap();
        let mut lines = BufReader::new(stream).lines();
        while let Ok(Some(request_line)) = lines.next_line().await {
            while lines.next_line().await.unwrap().is_some_and(|header| !header.is_empty()) {}
            let Some(response) = respond(&request_line) else { return };
            lines.get_mut().write_all(response.as_bytes()).await.unwrap();
        }
    });
    address
}

#[tokio::test]
async fn dot_keys_are_sent_verbatim_on_one_connection() {
    let address = start_server(|line| {
        Some(format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{line}", line.len()))
    });
    let mut client = Client::new(address.await, "token").with_timeout(TIMEOUT);
    for (key, expected) in [(".", "%2E"), ("..", "%2E%2E")] {
        let path = build_record_path("t", key.as_bytes());
        let response = client.send(Method::GET, &path, "").await.unwrap();
        assert_eq!(response.body(), &format!("GET /v1/tables/t/records/{expected} HTTP/1.1"));
    }
}

#[tokio::test]
async fn a_refused_connection_is_not_sent() {
    // Bound but not listening, so no other process can take the port.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let mut client = Client::new(socket.local_addr().unwrap(), "token").with_timeout(TIMEOUT);
    let result = client.send(Method::DELETE, "/", "").await;
    assert!(matches!(result, Err(RequestError::NotSent(_))), "{result:?}");
}

#[tokio::test]
async fn a_connection_closed_after_the_request_has_no_response() {
    let mut client = Client::new(start_server(|_| None).await, "token").with_timeout(TIMEOUT);
    let result = client.send(Method::DELETE, "/", "").await;
    assert!(matches!(result, Err(RequestError::NoResponse(_))), "{result:?}");
}

#[tokio::test]
async fn a_stalled_body_times_out_as_no_response() {
    let address = start_server(|_| Some("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n".into()));
    let mut client = Client::new(address.await, "token");
    client.connect().await.unwrap();
    let mut client = client.with_timeout(Duration::from_millis(100));
    let result = client.send(Method::GET, "/", "").await;
    assert!(matches!(result, Err(RequestError::NoResponse(_))), "{result:?}");
}
