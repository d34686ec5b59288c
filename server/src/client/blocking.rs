//! A synchronous JSON client for the node that a config file describes.

use std::io::{self, BufRead, BufReader, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use applyonce::BoxError;
use http_body_util::BodyExt;
use hyper::Method;
use hyper::body::{Bytes, Incoming};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::runtime::{self, Runtime};

use super::connection::{Client, RequestError};
use crate::config::ConfigFile;
use crate::error::{Error, Result};
use crate::tls::settings::build_client_tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A synchronous client. It must not be used inside an asynchronous runtime.
#[derive(Debug)]
pub struct BlockingClient {
    /// The node's config.
    pub file: ConfigFile,
    client: Client,
    runtime: Arc<Runtime>,
}

#[derive(Deserialize)]
struct ErrorBody {
    code: String,
    error: String,
}

impl BlockingClient {
    /// Checks that the node of `config_path` responds. Later requests have no timeout.
    ///
    /// # Errors
    /// [`Error::Unreachable`] if the node does not respond within 10 seconds, or the error from
    /// reading its config, token or authority file.
    pub fn connect(config_path: &Path) -> Result<Self> {
        let file = ConfigFile::load(config_path)?;
        let address = replace_unspecified_ip(file.config.http);
        let client = Client::new(address, &file.read_token()?).with_tls(build_client_tls(&file)?);
        let runtime = runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.map_err(Error::with_context("cannot start the async runtime"))?;

        let mut probe = client.clone().with_timeout(CONNECT_TIMEOUT);
        match runtime.block_on(probe.send(Method::GET, "/health", Bytes::new())) {
            Ok(_) => Ok(Self { file, client, runtime: runtime.into() }),
            Err(RequestError::NotSent(cause) | RequestError::NoResponse(cause)) => {
                let url = file.config.get_url();
                Err(Error::Unreachable { node: file.config.node, url, cause })
            }
        }
    }

    /// Sends `GET path`, and parses the response.
    ///
    /// # Errors
    /// As [`open_response`](Self::open_response) and [`parse_json`](Self::parse_json).
    pub fn get_json<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.parse_json(self.open_response(Method::GET, path)?)
    }

    /// Sends `body` as JSON, and parses the response.
    ///
    /// # Errors
    /// As [`open_response`](Self::open_response) and [`parse_json`](Self::parse_json).
    pub fn send_json<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: &impl Serialize,
    ) -> Result<T> {
        let body = serde_json::to_vec(body).map_err(|cause| self.build_error(cause))?;
        self.parse_json(self.send_request(method, path, body.into())?)
    }

    /// Sends `GET path`, and parses each line of the response as it arrives.
    ///
    /// # Errors
    /// As [`open_response`](Self::open_response).
    pub fn get_json_lines<T: DeserializeOwned>(
        &self,
        path: &str,
    ) -> Result<impl Iterator<Item = io::Result<T>> + use<T>> {
        let lines = BufReader::new(self.open_response(Method::GET, path)?).lines();
        Ok(lines.map(|line| Ok(serde_json::from_str(&line?)?)))
    }

    /// Sends a request without a body, and returns the body of the response.
    ///
    /// # Errors
    /// [`Error::Request`] if the request fails or the status is not 2xx.
    pub fn open_response(&self, method: Method, path: &str) -> Result<ResponseReader> {
        self.send_request(method, path, Bytes::new())
    }

    /// Parses a whole response body.
    ///
    /// # Errors
    /// [`Error::Request`] if the body is truncated or is not a `T` in JSON.
    pub fn parse_json<T: DeserializeOwned>(&self, response: ResponseReader) -> Result<T> {
        serde_json::from_reader(BufReader::new(response)).map_err(|cause| self.build_error(cause))
    }

    /// Wraps `cause` in an [`Error::Request`] that names the node.
    pub fn build_error(&self, cause: impl Into<BoxError>) -> Error {
        let node = self.file.config.node.clone();
        Error::Request { node, code: String::new(), cause: cause.into() }
    }

    fn send_request(&self, method: Method, path: &str, body: Bytes) -> Result<ResponseReader> {
        let response = self.runtime.block_on(self.client.send_streaming(method, path, body));
        let (head, body) = response.map_err(|cause| self.build_error(cause))?.into_parts();
        let runtime = Arc::clone(&self.runtime);
        let reader = ResponseReader { body, chunk: Bytes::new(), runtime };
        if head.status.is_success() {
            return Ok(reader);
        }
        let Ok(ErrorBody { code, error }) = self.parse_json(reader) else {
            return Err(self.build_error(head.status.to_string()));
        };
        Err(Error::Request { node: self.file.config.node.clone(), code, cause: error.into() })
    }
}

/// Maps `0.0.0.0` and `::` to the loopback address.
fn replace_unspecified_ip(address: SocketAddr) -> SocketAddr {
    let ip = match address.ip() {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    };
    SocketAddr::new(ip, address.port())
}

/// A streamed response body. Reading fails if the node aborts the response.
pub struct ResponseReader {
    body: Incoming,
    chunk: Bytes,
    runtime: Arc<Runtime>,
}

impl Read for ResponseReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            match self.runtime.block_on(self.body.frame()) {
                None => return Ok(0),
                Some(Ok(frame)) => self.chunk = frame.into_data().unwrap_or_default(),
                Some(Err(_)) => {
                    return Err(io::Error::other("the node aborted its response; see its log"));
                }
            }
        }
        let part = self.chunk.split_to(buffer.len().min(self.chunk.len()));
        buffer[..part.len()].copy_from_slice(&part);
        Ok(part.len())
    }
}

impl std::fmt::Debug for ResponseReader {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_struct("ResponseReader").finish_non_exhaustive()
    }
}
