//! The HTTP client of a node.
//!
//! It sends paths verbatim. Clients that parse a URL, such as `reqwest`, remove the segments `%2E`
//! and `%2E%2E`, and so would address another record than the keys `.` and `..`.

mod blocking;
mod connection;

use std::fmt::Display;

pub use blocking::{BlockingClient, ResponseReader};
pub use connection::{Client, RequestError};
pub use hyper::body::Bytes;
pub use hyper::{Method, Response, StatusCode};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};

/// Percent-encodes `bytes` as one path segment or query value.
pub fn encode_component(bytes: &(impl AsRef<[u8]> + ?Sized)) -> impl Display {
    percent_encode(bytes.as_ref(), NON_ALPHANUMERIC)
}

/// Returns the request path of the record `key` in `table`.
pub fn build_record_path(table: &str, key: &[u8]) -> String {
    format!("/v1/tables/{}/records/{}", encode_component(table), encode_component(key))
}
