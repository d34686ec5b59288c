//! A minimal HTTP client, which can also send malformed requests.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::time::Duration;

use serde_json::Value;

/// One node's HTTP port, and the headers to send with each request.
#[derive(Clone)]
pub struct HttpClient {
    pub port: u16,
    pub headers: String,
}

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    head: String,
    pub body: String,
}

impl HttpClient {
    pub fn with_header(mut self, header: &str) -> Self {
        self.headers += &format!("{header}\r\n");
        self
    }

    pub fn without_token(self) -> Self {
        Self { headers: String::new(), ..self }
    }

    /// Connects, and sends `text` unchanged.
    pub fn send_raw(&self, text: &str) -> TcpStream {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        socket.write_all(text.as_bytes()).unwrap();
        socket
    }

    /// The head of a request, after whose response the node closes the connection. `target` is a
    /// method and a path, in which `~` stands for the records of table `t`.
    pub fn build_head(&self, target: &str) -> String {
        let target = target.replace('~', "/v1/tables/t/records");
        format!("{target} HTTP/1.1\r\nHost: node\r\nConnection: close\r\n{}\r\n", self.headers)
    }

    /// Sends a complete request, without reading the response.
    pub fn start_request(&self, target: &str, body: &str) -> TcpStream {
        let sized = self.clone().with_header(&format!("Content-Length: {}", body.len()));
        self.send_raw(&(sized.build_head(target) + body))
    }

    pub fn send(&self, target: &str, body: &str) -> Response {
        self.start_request(target, body).into()
    }

    pub fn get(&self, path: &str) -> Response {
        self.send(&format!("GET {path}"), "")
    }
}

impl From<TcpStream> for Response {
    fn from(mut socket: TcpStream) -> Self {
        let mut text = String::new();
        socket.read_to_string(&mut text).unwrap();
        let (head, body) = text.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.into(), body: body.into() }
    }
}

impl Response {
    /// `name` is in lower case, as the node sends it.
    #[track_caller]
    pub fn get_header(&self, name: &str) -> String {
        let value = self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        value.unwrap_or_else(|| panic!("no {name} header in {}", self.head)).into()
    }

    /// The body of a response that must have `status`.
    #[track_caller]
    pub fn expect_json(self, status: u16) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    #[track_caller]
    pub fn expect_ok(self) -> Value {
        self.expect_json(200)
    }

    #[track_caller]
    pub fn expect_error(self, status: u16, code: &str) {
        assert!(!self.body.contains("SECRET"), "{}", self.body);
        let error = self.expect_json(status);
        assert_eq!(error["code"], code, "{error}");
        assert_eq!(error["retryable"], matches!(status, 408 | 503), "{error}");
    }
}
