//! Connections to servers on loopback.

use std::net::Ipv4Addr;

use applyonce_server::client::{Bytes, Client, Method, StatusCode};
use tokio::net::TcpStream;

use crate::Result;

/// A client's connection to a node.
#[derive(Debug)]
pub struct HttpClient(Client);

impl HttpClient {
    pub(super) async fn connect(port: u16, token: &str) -> Result<Self> {
        let mut client = Client::new((Ipv4Addr::LOCALHOST, port).into(), token);
        client.connect().await?;
        Ok(Self(client))
    }

    /// Sends a request, and returns the response's body. Any status but 200 is an error.
    pub async fn send(&mut self, method: Method, path: &str, body: String) -> Result<Bytes> {
        let (head, body) = self.0.send(method, path, body).await?.into_parts();
        match head.status {
            StatusCode::OK => Ok(body),
            status => Err(format!("{path}: {status}: {}", body.escape_ascii()).into()),
        }
    }

    /// Sends a GET request, as [`Self::send`] does.
    pub async fn get(&mut self, path: &str) -> Result<Bytes> {
        self.send(Method::GET, path, String::new()).await
    }
}

/// Connects to `port` on loopback, with `TCP_NODELAY`.
pub async fn connect_tcp(port: u16) -> Result<TcpStream> {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    stream.set_nodelay(true)?;
    Ok(stream)
}
