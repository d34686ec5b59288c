//! The state that all request handlers share.

use std::sync::Arc;
use std::time::Duration;

use applyonce::Store;
use applyonce_fence::Fence;
use applyonce_mesh::Node;
use applyonce_mesh::net::Mesh;
use axum::body::Bytes;
use hyper::StatusCode;
use metrics_exporter_prometheus::PrometheusHandle;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::body::BodyLimits;
use super::budget::ResponseBudget;
use super::error::{ApiError, Result};
use super::grants::GrantCache;
use super::health::HealthMonitor;
use super::target::Query;
use super::task::run_blocking;
use crate::api::TlsStatus;
use crate::config::ConfigFile;

/// Fits the longest value in base64.
const DEFAULT_MAX_BODY_BYTES: u32 = 96 << 20;
const DEFAULT_RESPONSE_MEMORY_BYTES: u32 = 128 << 20;
const DEFAULT_MAX_CONNECTIONS: u32 = 4096;
const DEFAULT_REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
const DEFAULT_IDEMPOTENCY_LIFETIME: Duration = Duration::from_hours(24);

/// The query parameter that bounds the staleness of erasure for a read.
pub const VERIFY_ERASURE: &str = "verify_erasure_ms";

pub type State = axum::extract::State<Arc<App>>;

pub struct App {
    pub(super) mesh: Mesh,
    pub(super) fence: Option<Fence>,
    pub(super) grants: GrantCache,
    pub(super) metrics: PrometheusHandle,
    pub(super) tls_status: Arc<Mutex<TlsStatus>>,
    pub(super) health: HealthMonitor,
    pub(super) bodies: BodyLimits,
    pub(super) responses: ResponseBudget,
    pub(super) max_connections: u32,
    pub(super) request_timeout: Duration,
    pub(super) idempotency_lifetime: Duration,
    pub(super) is_stopping: watch::Sender<bool>,
    /// Until this deadline, requests wait for the node to become ready.
    startup_deadline: Instant,
}

impl App {
    pub fn new(
        mesh: Mesh,
        fence: Option<Fence>,
        file: &ConfigFile,
        metrics: PrometheusHandle,
        tls_status: Arc<Mutex<TlsStatus>>,
    ) -> Arc<Self> {
        let config = &file.config;
        let request_timeout = config.request_timeout_ms.map_or(DEFAULT_REQUEST_TIMEOUT, Into::into);
        let max_body_bytes = config.max_body_bytes.map_or(DEFAULT_MAX_BODY_BYTES, Into::into);
        let response_memory_bytes =
            config.response_memory_bytes.map_or(DEFAULT_RESPONSE_MEMORY_BYTES, Into::into);
        Arc::new(Self {
            mesh,
            fence,
            grants: GrantCache::default(),
            metrics,
            tls_status,
            health: HealthMonitor::new(file.resolve(&config.store)),
            bodies: BodyLimits::new(max_body_bytes, request_timeout),
            responses: ResponseBudget::new(response_memory_bytes, request_timeout),
            max_connections: config.max_connections.map_or(DEFAULT_MAX_CONNECTIONS, Into::into),
            request_timeout,
            idempotency_lifetime: config
                .idempotency_ms
                .map_or(DEFAULT_IDEMPOTENCY_LIFETIME, Into::into),
            is_stopping: watch::Sender::new(false),
            startup_deadline: Instant::now() + 2 * config.build_mesh_config().barrier_timeout,
        })
    }

    /// Fails unless the node is a member that has caught up. Just after the start, a request waits
    /// for that, so that a restart with reachable peers shows clients no error.
    pub(super) async fn check_readable(&self) -> Result<()> {
        if !self.mesh.is_ready() {
            let _ = timeout_at(self.startup_deadline, self.mesh.ready()).await;
        }
        Ok(self.mesh.check_readable()?)
    }

    pub(super) async fn check_writable(&self) -> Result<()> {
        self.check_readable().await?;
        Ok(self.mesh.check_writable()?)
    }

    /// For the operator routes that are available while the node is catching up.
    pub(super) fn check_not_removed(&self) -> Result<()> {
        match self.mesh.check_readable() {
            Err(error @ applyonce_mesh::Error::Removed(_)) => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Checks readiness and [`VERIFY_ERASURE`]. Every route that returns payloads calls it first.
    pub(super) async fn admit_read(&self, query: &Query) -> Result<()> {
        let staleness = query.get_number(VERIFY_ERASURE)?.map(Duration::from_millis);
        self.check_readable().await?;
        match staleness {
            Some(bound) => self.with_node(move |node, now| node.verify_erasure(now, bound)).await,
            None => Ok(()),
        }
    }

    pub(super) async fn with_node<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Node, Duration) -> applyonce_mesh::Result<T> + Send + 'static,
    ) -> Result<T> {
        Ok(self.mesh.with_node(work).await??)
    }

    /// Runs `work` on a blocking thread, so that disk I/O delays no other request.
    pub(super) async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.mesh.store().clone();
        run_blocking(move || work(&store)).await
    }

    /// As [`with_store`](Self::with_store), but retries if a purge or install expires the view.
    pub(super) async fn read<T: Send + 'static>(
        &self,
        read: impl Fn(&Store) -> applyonce::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.with_store(move |store| retry_expired_view(|| read(store))).await
    }

    /// As [`read`](Self::read), for a response that may be large: see [`ResponseBudget::render`].
    pub(super) async fn render<T: Send + 'static>(
        &self,
        render: impl Fn(&Store, usize) -> applyonce::Result<(Vec<u8>, T)> + Send + Sync + 'static,
    ) -> Result<(Bytes, T)> {
        let store = self.mesh.store().clone();
        let render = move |page_bytes| retry_expired_view(|| render(&store, page_bytes));
        self.responses.render(render).await
    }

    pub(super) fn get_fence(&self) -> Result<Fence> {
        let message = "the node's config has no [fence] table";
        self.fence.clone().ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "no_fence", message))
    }

    /// Fails with the reason why the node rejects writes. It does not access the store.
    pub(super) fn check_health(&self) -> Result<()> {
        self.mesh.check_writable()?;
        self.health.get_latest_result()
    }

    pub(super) async fn wait_for_shutdown(&self) {
        // This cannot fail, since `self` owns the sender.
        let _ = self.is_stopping.subscribe().wait_for(|is_stopping| *is_stopping).await;
    }
}

fn retry_expired_view<T>(read: impl Fn() -> applyonce::Result<T>) -> Result<T> {
    const MAX_RETRIES: usize = 2;
    for _ in 0..MAX_RETRIES {
        match read() {
            Err(applyonce::Error::Engine(applyonce::engine::Error::ViewExpired)) => {}
            // A purge may have erased the value after its record was read.
            Err(applyonce::Error::ValueUnavailable(_)) => {}
            result => return Ok(result?),
        }
    }
    Ok(read()?)
}
