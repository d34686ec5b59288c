//! Accepts a bounded number of connections, and shuts them down gracefully.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::io::{self, AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::app::App;
use super::write_timeout::WriteTimeoutStream;
use super::{idempotency, routes};

const MAX_HEAD_BYTES: usize = 32 << 10;
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);
const LINGER_TIMEOUT: Duration = Duration::from_secs(2);
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

pub struct Server {
    app: Arc<App>,
    routes: TowerToHyperService<Router>,
    tls: Option<TlsAcceptor>,
}

impl Server {
    pub fn new(app: Arc<App>, token: &str, tls: Option<TlsAcceptor>) -> Arc<Self> {
        let routes = TowerToHyperService::new(routes::build_router(Arc::clone(&app), token));
        Arc::new(Self { app, routes, tls })
    }

    /// Serves until `stop` completes, and then waits up to `SHUTDOWN_TIMEOUT` for running requests.
    pub async fn run(self: Arc<Self>, listener: TcpListener, stop: impl Future<Output = ()>) {
        let mut connections = JoinSet::new();
        tokio::select! {
            () = stop => {}
            () = self.accept_connections(listener, &mut connections) => {}
            () = self.app.health.run_probe_loop(&self.app.mesh) => {}
            () = super::metrics::run_drain_loop(&self.app.metrics) => {}
            () = idempotency::run_expiry_loop(&self.app) => {}
        }
        self.app.is_stopping.send_replace(true);
        let all_ended = async { while connections.join_next().await.is_some() {} };
        if timeout(SHUTDOWN_TIMEOUT, all_ended).await.is_err() {
            tracing::warn!("requests still running after {SHUTDOWN_TIMEOUT:?} were aborted");
        }
    }

    /// At the connection limit, further clients wait in the listener's backlog.
    async fn accept_connections(
        self: &Arc<Self>,
        listener: TcpListener,
        connections: &mut JoinSet<()>,
    ) {
        let limit = compute_connection_limit(self.app.max_connections);
        loop {
            tokio::select! {
                Some(_) = connections.join_next() => {}
                accepted = listener.accept(), if connections.len() < limit => match accepted {
                    Ok((socket, _)) => _ = connections.spawn(Arc::clone(self).accept_tls(socket)),
                    Err(error) => {
                        tracing::warn!(%error, "a connection could not be accepted");
                        sleep(ACCEPT_RETRY_DELAY).await;
                    }
                },
            }
        }
    }

    /// Performs the TLS handshake, if HTTPS is enabled, and serves the connection.
    async fn accept_tls(self: Arc<Self>, socket: TcpStream) {
        // It fails only on a connection that has already ended.
        let _ = socket.set_nodelay(true);
        let socket = WriteTimeoutStream::new(socket, self.app.request_timeout);
        let Some(tls) = &self.tls else { return self.serve_connection(socket).await };
        if let Ok(Ok(stream)) = timeout(self.app.request_timeout, tls.accept(socket)).await {
            self.serve_connection(stream).await;
        }
    }

    /// An error affects only this client, so it closes the connection and is not logged.
    async fn serve_connection(&self, mut stream: impl AsyncRead + AsyncWrite + Unpin) {
        let service = service_fn(|request| {
            let response = self.routes.call(request);
            async {
                let Ok(response) = response.await;
                let status = response.status().as_str().to_owned();
                metrics::counter!("applyonce_http_answers_total", "status" => status).increment(1);
                Ok::<_, Infallible>(response)
            }
        });
        {
            let mut connection = pin!(
                http1::Builder::new()
                    .timer(TokioTimer::new())
                    .header_read_timeout(self.app.request_timeout)
                    // Queues a body instead of copying it, so its reservation lasts until it is sent.
                    .writev(true)
                    .max_header_size(MAX_HEAD_BYTES)
                    .serve_connection(TokioIo::new(&mut stream), service)
            );
            tokio::select! {
                result = &mut connection => if result.is_err_and(|error| !error.is_parse()) { return },
                () = self.app.wait_for_shutdown() => {
                    connection.as_mut().graceful_shutdown();
                    return drop(connection.await);
                }
            }
        }
        // Closing with an unread request body would send RST, and discard the error response.
        let _ = timeout(LINGER_TIMEOUT, io::copy(&mut stream, &mut io::sink())).await;
    }
}

/// Leaves half of the process's descriptors to the store and the mesh.
fn compute_connection_limit(configured: u32) -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    // If this fails, the current soft limit applies.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let allowed = getrlimit(Resource::Nofile).current.map_or(u64::MAX, |files| files / 2);
    u64::from(configured).min(allowed).max(1) as usize
}
