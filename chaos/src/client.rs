//! Requests to one node, with replies in the form that the checks match on.

use std::net::SocketAddr;
use std::time::Duration;

use applyonce_server::client::{Client, Method, RequestError};
use serde_json::Value;

use crate::network::Host;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// A client of one node. It never retries a request, and a clone has its own connection.
#[derive(Clone)]
pub struct NodeClient {
    node_name: String,
    client: Client,
}

pub enum Reply {
    /// The status code and the body, which is `null` unless it is JSON.
    Response(u16, Value),
    /// The request may have reached the node, but no complete response arrived.
    NoResponse,
    /// No byte of the request was sent.
    NotSent,
}

impl NodeClient {
    pub fn new(node_name: &str, host: Host, address: SocketAddr, token: &str) -> Self {
        let client = Client::new(address, token)
            .with_timeout(REQUEST_TIMEOUT)
            .with_socket_factory(move || host.create_socket());
        Self { node_name: node_name.to_owned(), client }
    }

    pub fn node_name(&self) -> &str {
        &self.node_name
    }

    pub async fn get(&mut self, path: &str) -> Reply {
        self.send(Method::GET, path, String::new()).await
    }

    pub async fn send(&mut self, method: Method, path: &str, body: String) -> Reply {
        match self.client.send(method, path, body).await {
            Ok(response) => {
                let body = serde_json::from_slice(response.body()).unwrap_or_default();
                Reply::Response(response.status().as_u16(), body)
            }
            Err(RequestError::NoResponse(_)) => Reply::NoResponse,
            Err(RequestError::NotSent(_)) => Reply::NotSent,
        }
    }

    /// Returns the failure message for an unexpected `reply` to `request`.
    pub fn describe_reply(&self, request: &str, reply: &Reply) -> String {
        let name = &self.node_name;
        match reply {
            Reply::Response(status, body) => {
                format!("{request} on {name} returned {status} {body}")
            }
            Reply::NoResponse => format!("{request} on {name} received no response"),
            Reply::NotSent => format!("{request} on {name} could not be sent"),
        }
    }
}
