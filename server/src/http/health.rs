//! Periodically probes whether the node can commit writes.

use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use applyonce_mesh::net::Mesh;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::error::{ApiError, Result};
use super::task::run_blocking;

const PROBE_INTERVAL: Duration = Duration::from_millis(200);
/// The node is unhealthy while a probe exceeds this, as with a hung disk or a very large commit.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// With less free space than this, the disk counts as full.
const MIN_FREE_BYTES: u64 = 1 << 20;

pub struct HealthMonitor {
    store_directory: PathBuf,
    /// Cached, so that unauthenticated requests to `/health` put no load on the store.
    latest_result: Mutex<Result<()>>,
}

impl HealthMonitor {
    pub fn new(store_directory: PathBuf) -> Self {
        let error = ApiError::unavailable("starting", "the store has not been probed yet");
        Self { store_directory, latest_result: Mutex::new(Err(error)) }
    }

    pub fn get_latest_result(&self) -> Result<()> {
        self.latest_result.lock().clone()
    }

    pub async fn run_probe_loop(&self, mesh: &Mesh) {
        loop {
            let mut probe = pin!(self.probe_node(mesh));
            let result = match timeout(PROBE_TIMEOUT, &mut probe).await {
                Ok(result) => result,
                Err(_) => {
                    let error = ApiError::unavailable("unavailable", "a commit is blocking writes");
                    *self.latest_result.lock() = Err(error);
                    probe.await
                }
            };
            *self.latest_result.lock() = result;
            sleep(PROBE_INTERVAL).await;
        }
    }

    async fn probe_node(&self, mesh: &Mesh) -> Result<()> {
        // Writes pass through the mesh's thread, so it must respond too.
        mesh.with_node(|_, _| ()).await?;
        let directory = self.store_directory.clone();
        let store = mesh.store().clone();
        run_blocking(move || {
            if let Ok(disk) = rustix::fs::statvfs(directory)
                && disk.f_blocks > 0
                && disk.f_bavail.saturating_mul(disk.f_frsize) < MIN_FREE_BYTES
            {
                return Err(ApiError::unavailable("unavailable", "the store's disk is full"));
            }
            Ok(store.check_health()?)
        })
        .await
    }
}
