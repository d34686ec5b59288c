//! Sends each request to whichever member of the etcd cluster responds.
//!
//! `etcd_client`'s balancer keeps sending requests to a member that is down, so each endpoint has a
//! client of its own. A request may run more than once, also after its call has returned.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use etcd_client::{Client, ConnectOptions, Error as EtcdError};
use parking_lot::Mutex;
use tokio::runtime::{self, Runtime};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::{Error, Result};

/// How long an attempt may go without a response before the next endpoint is tried beside it.
const HEDGE_DELAY: Duration = Duration::from_millis(400);
/// The delay after every endpoint has failed once more.
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// The second round has fresh connections and auth tokens.
const MAX_FAILED_ROUNDS: usize = 2;
/// gRPC's `UNAVAILABLE`.
const UNAVAILABLE_CODE: i32 = 14;

pub struct ClientPool {
    /// `None` only during `drop`.
    runtime: Option<Runtime>,
    cluster: Arc<Cluster>,
}

struct Cluster {
    endpoints: Vec<Endpoint>,
    options: ConnectOptions,
    call_timeout: Duration,
    /// The endpoint that responded last.
    preferred_index: AtomicUsize,
}

struct Endpoint {
    url: String,
    client: Mutex<Option<Client>>,
}

impl ClientPool {
    /// Validates `urls` and `options`, and connects when first used.
    pub fn new(urls: &[String], options: ConnectOptions, call_timeout: Duration) -> Result<Self> {
        if urls.is_empty() {
            return Err(Error::Invalid("the list of etcd endpoints is empty".into()));
        }
        // The pings replace a connection that has stopped responding.
        let options = options
            .with_require_leader(true)
            .with_auto_token_refresh(true)
            .with_connect_timeout(call_timeout)
            .with_keep_alive(call_timeout, call_timeout);
        let endpoints = urls.iter().map(|url| Endpoint { url: url.clone(), client: None.into() });
        let cluster = Arc::new(Cluster {
            endpoints: endpoints.collect(),
            options,
            call_timeout,
            preferred_index: 0.into(),
        });
        let runtime = runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("applyonce-etcd")
            .enable_all()
            .build()
            .map_err(Error::witness)?;
        let pool = Self { runtime: Some(runtime), cluster: Arc::clone(&cluster) };
        pool.block_on(async move { cluster.validate_endpoints().await })?;
        Ok(pool)
    }

    /// The first successful response to `request`.
    pub fn call<T, F>(&self, request: impl Fn(Client) -> F + Send + Sync + 'static) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, EtcdError>> + Send + 'static,
    {
        self.block_on(Arc::clone(&self.cluster).call(request))
    }

    /// Waits on a channel and not on the runtime, so that it may be called from another runtime.
    fn block_on<T: Send + 'static>(
        &self,
        future: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = mpsc::channel();
        if let Some(runtime) = &self.runtime {
            runtime.spawn(async move { _ = sender.send(future.await) });
        } else {
            drop(sender);
        }
        receiver.recv().map_err(|_| Error::witness("the etcd client's task has stopped"))?
    }
}

impl Drop for ClientPool {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl Cluster {
    /// `Client::connect` checks the URL and the TLS settings before its first network operation.
    async fn validate_endpoints(&self) -> Result<()> {
        for Endpoint { url, .. } in &self.endpoints {
            let connect = Client::connect([url], Some(self.options.clone()));
            match timeout(Duration::ZERO, connect).await {
                Err(_) | Ok(Ok(_) | Err(EtcdError::GRpcStatus(_))) => {}
                Ok(Err(error)) => {
                    let cause = describe_error(&error);
                    return Err(Error::Invalid(format!("etcd endpoint {url:?}: {cause}")));
                }
            }
        }
        Ok(())
    }

    async fn call<T, F>(
        self: Arc<Self>,
        request: impl Fn(Client) -> F + Send + Sync + 'static,
    ) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T, EtcdError>> + Send + 'static,
    {
        let request = Arc::new(request);
        let deadline = Instant::now() + self.call_timeout;
        let mut index = self.preferred_index.load(Ordering::Relaxed);
        let mut attempts = JoinSet::new();
        let mut failure_counts = vec![0; self.endpoints.len()];
        let mut last_failure = format!("etcd did not respond within {:?}", self.call_timeout);
        while Instant::now() < deadline {
            let (cluster, request) = (Arc::clone(&self), Arc::clone(&request));
            attempts.spawn(async move { (index, cluster.send_request(index, &*request).await) });
            index = (index + 1) % self.endpoints.len();

            let hedge_time = deadline.min(Instant::now() + HEDGE_DELAY);
            let Ok(Some(joined)) = timeout_at(hedge_time, attempts.join_next()).await else {
                continue;
            };
            let (responder_index, result) = joined.map_err(Error::witness)?;
            let error = match result {
                Ok(response) => {
                    self.preferred_index.store(responder_index, Ordering::Relaxed);
                    return Ok(response);
                }
                Err(error) => error,
            };
            let url = &self.endpoints[responder_index].url;
            last_failure = format!("etcd endpoint {url:?}: {}", describe_error(&error));
            if !is_electing(&error) {
                failure_counts[responder_index] += 1;
            }
            if failure_counts.iter().all(|count| *count >= MAX_FAILED_ROUNDS) {
                break;
            }
            if index == self.preferred_index.load(Ordering::Relaxed) {
                sleep(RETRY_DELAY).await;
            }
        }
        Err(Error::witness(last_failure))
    }

    async fn send_request<T, F>(
        &self,
        index: usize,
        request: &impl Fn(Client) -> F,
    ) -> Result<T, EtcdError>
    where
        F: Future<Output = Result<T, EtcdError>>,
    {
        let endpoint = &self.endpoints[index];
        let cached_client = endpoint.client.lock().clone();
        let client = match cached_client {
            Some(client) => client,
            None => {
                let client = Client::connect([&endpoint.url], Some(self.options.clone())).await?;
                endpoint.client.lock().insert(client).clone()
            }
        };
        let result = request(client).await;
        if result.as_ref().is_err_and(|error| !is_electing(error)) {
            // A new client authenticates again, which a change of etcd's users also requires.
            endpoint.client.lock().take();
        }
        result
    }
}

/// Whether the member is running, and reports a lost or changed leader.
fn is_electing(error: &EtcdError) -> bool {
    let EtcdError::GRpcStatus(status) = error else { return false };
    i32::from(status.code()) == UNAVAILABLE_CODE && status.message().starts_with("etcdserver:")
}

/// The error with its root cause, and without a response's metadata.
fn describe_error(error: &EtcdError) -> String {
    let (message, source) = match error {
        EtcdError::GRpcStatus(status) => {
            (status.message().into(), std::error::Error::source(status))
        }
        EtcdError::TransportError(error) => (error.to_string(), std::error::Error::source(error)),
        other => (other.to_string(), None),
    };
    match std::iter::successors(source, |cause| cause.source()).last() {
        Some(root_cause) => format!("{message}: {root_cause}"),
        None => message,
    }
}
