//! An asynchronous client with one keep-alive connection.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use http_body_util::{BodyExt, Full};
use hyper::body::{Bytes, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{AUTHORIZATION, HOST};
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpSocket, TcpStream};

use crate::tls::settings::ClientTls;

type Connection = SendRequest<Full<Bytes>>;
type SocketFactory = dyn Fn() -> io::Result<TcpSocket> + Send + Sync;

/// Why a request has no response.
#[derive(Debug, thiserror::Error)]
pub enum RequestError {
    /// No byte of the request was written, so it had no effect.
    #[error("the request was not sent: {0}")]
    NotSent(#[source] io::Error),
    /// The node may or may not have executed the request.
    #[error("the request got no complete response: {0}")]
    NoResponse(#[source] io::Error),
}

/// A client of one node. It connects on demand, and never repeats a request.
///
/// A clone has its own connection.
pub struct Client {
    endpoint: Endpoint,
    connection: Option<Connection>,
}

#[derive(Clone)]
struct Endpoint {
    address: SocketAddr,
    authorization: Arc<str>,
    tls: Option<ClientTls>,
    timeout: Option<Duration>,
    socket_factory: Option<Arc<SocketFactory>>,
}

impl Client {
    /// Creates a plain-HTTP client that sends `token` as its bearer token, without a timeout.
    pub fn new(address: SocketAddr, token: &str) -> Self {
        let authorization = format!("Bearer {token}").into();
        let endpoint =
            Endpoint { address, authorization, tls: None, timeout: None, socket_factory: None };
        Self { endpoint, connection: None }
    }

    /// Limits connecting to `timeout`, and separately each request with its response.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.endpoint.timeout = Some(timeout);
        self
    }

    /// Creates sockets with `factory`, for example in another network namespace.
    #[must_use]
    pub fn with_socket_factory(
        mut self,
        factory: impl Fn() -> io::Result<TcpSocket> + Send + Sync + 'static,
    ) -> Self {
        self.endpoint.socket_factory = Some(Arc::new(factory));
        self
    }

    pub(super) fn with_tls(mut self, tls: Option<ClientTls>) -> Self {
        self.endpoint.tls = tls;
        self
    }

    /// Opens the connection now, unless it is open. Otherwise the next request does so.
    ///
    /// # Errors
    /// [`RequestError::NotSent`] if connecting fails or times out.
    pub async fn connect(&mut self) -> Result<(), RequestError> {
        self.connection = Some(self.take_connection().await?);
        Ok(())
    }

    /// Sends a request, and reads the whole response, whatever its status.
    ///
    /// # Errors
    /// A [`RequestError`], which says whether the node can have received the request.
    pub async fn send(
        &mut self,
        method: Method,
        path: &str,
        body: impl Into<Bytes>,
    ) -> Result<Response<Bytes>, RequestError> {
        let request = self.endpoint.build_request(method, path, body.into())?;
        let mut connection = self.take_connection().await?;
        let exchange = async {
            let (head, body) = send_request(&mut connection, request).await?.into_parts();
            match body.collect().await {
                Ok(body) => Ok(Response::from_parts(head, body.to_bytes())),
                Err(error) => Err(RequestError::NoResponse(io::Error::other(error))),
            }
        };
        let result = self.endpoint.run_with_timeout(exchange).await;
        let response = result.map_err(RequestError::NoResponse)??;
        self.connection = Some(connection);
        Ok(response)
    }

    /// Sends a request on a new connection, and returns once the response's headers have arrived.
    pub(super) async fn send_streaming(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
    ) -> Result<Response<Incoming>, RequestError> {
        let request = self.endpoint.build_request(method, path, body)?;
        let mut connection = self.endpoint.connect().await.map_err(RequestError::NotSent)?;
        send_request(&mut connection, request).await
    }

    async fn take_connection(&mut self) -> Result<Connection, RequestError> {
        let idle_connection = self.connection.take();
        let connect = async {
            if let Some(mut connection) = idle_connection
                && connection.ready().await.is_ok()
            {
                return Ok(connection);
            }
            self.endpoint.connect().await
        };
        self.endpoint.run_with_timeout(connect).await.flatten().map_err(RequestError::NotSent)
    }
}

impl Clone for Client {
    fn clone(&self) -> Self {
        Self { endpoint: self.endpoint.clone(), connection: None }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Client").field("address", &self.endpoint.address).finish_non_exhaustive()
    }
}

impl Endpoint {
    fn build_request(
        &self,
        method: Method,
        path: &str,
        body: Bytes,
    ) -> Result<Request<Full<Bytes>>, RequestError> {
        Request::builder()
            .method(method)
            .uri(path)
            .header(HOST, self.address.to_string())
            .header(AUTHORIZATION, &*self.authorization)
            .body(Full::new(body))
            .map_err(|error| RequestError::NotSent(io::Error::other(error)))
    }

    async fn connect(&self) -> io::Result<Connection> {
        let stream = match &self.socket_factory {
            Some(create_socket) => create_socket()?.connect(self.address).await?,
            None => TcpStream::connect(self.address).await?,
        };
        stream.set_nodelay(true)?;
        match &self.tls {
            Some(ClientTls { connector, server_name }) => {
                start_http(connector.connect(server_name.clone(), stream).await?).await
            }
            None => start_http(stream).await,
        }
    }

    async fn run_with_timeout<T>(&self, future: impl Future<Output = T>) -> io::Result<T> {
        match self.timeout {
            Some(timeout) => Ok(tokio::time::timeout(timeout, future).await?),
            None => Ok(future.await),
        }
    }
}

async fn start_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> io::Result<Connection> {
    let (connection, driver) =
        http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    // An error of `driver` also fails the request in flight.
    tokio::spawn(driver);
    Ok(connection)
}

async fn send_request(
    connection: &mut Connection,
    request: Request<Full<Bytes>>,
) -> Result<Response<Incoming>, RequestError> {
    connection.try_send_request(request).await.map_err(|mut error| {
        // hyper returns the request only if it has not started to serialize it.
        let is_unsent = error.take_message().is_some();
        let cause = io::Error::other(error.into_error());
        if is_unsent { RequestError::NotSent(cause) } else { RequestError::NoResponse(cause) }
    })
}
