//! `applyonce serve` processes on loopback, with default settings.

mod http;

use std::fs::File;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use applyonce_tests::{ChildGuard, reserve_ports, spawn_child};

use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

pub use self::http::{HttpClient, connect_tcp};
use crate::{Engine, Result, capture_stdout, create_cli_command, create_temp_directory, require};

const TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// Each node listens for clients, and on the next port for peers.
const PORTS_PER_NODE: u16 = 2;

/// A cluster, which is killed and deleted when dropped.
pub struct Cluster {
    processes: Vec<ChildGuard>,
    directory: TempDir,
    first_port: u16,
    token: String,
    /// The nodes, started or not.
    pub layouts: Vec<NodeLayout>,
}

/// One node, as `cluster init` describes it.
#[derive(Debug, Deserialize)]
pub struct NodeLayout {
    /// The node's name.
    pub name: String,
    /// The directory of the node's store.
    pub store: PathBuf,
    config: PathBuf,
}

impl Cluster {
    /// Writes the configs of `count` nodes, without starting them.
    pub fn init(engine: Engine, count: usize) -> Result<Self> {
        let directory = create_temp_directory()?;
        let first_port = reserve_ports(PORTS_PER_NODE * count as u16);
        let output = capture_stdout(
            create_cli_command()?
                .args(["cluster", "init", "--json", "--engine", engine.name()])
                .args([format!("--nodes={count}"), format!("--base-port={first_port}")])
                .arg(directory.path()),
        )?;
        let output: Value = serde_json::from_slice(&output)?;
        let token = String::deserialize(&output["token"])?;
        let layouts = Vec::deserialize(&output["nodes"])?;
        Ok(Self { processes: Vec::new(), directory, first_port, token, layouts })
    }

    /// Starts these nodes, and waits until they are healthy.
    pub async fn start(&mut self, nodes: &[usize]) -> Result<()> {
        for NodeLayout { name, config, .. } in nodes.iter().map(|&node| &self.layouts[node]) {
            let log = File::create(self.directory.path().join(format!("{name}.log")))?;
            let mut command = create_cli_command()?;
            command.arg("serve").arg(config).stdout(log.try_clone()?).stderr(log);
            self.processes.push(spawn_child(&mut command));
        }
        for &node in nodes {
            retry_until_ok(async || self.get(node, "/health").await).await?;
        }
        Ok(())
    }

    /// Waits until node 0 reports that both peers have synced all of its transactions.
    pub async fn wait_for_replication(&self) -> Result<()> {
        retry_until_ok(async || {
            let peers = self.get(0, "/v1/status").await?["peers"].take();
            let is_replicated = (0..2).all(|peer| peers[peer]["lacks"] == 0);
            require(is_replicated, &format!("a node still lags: {peers}"))
        })
        .await
    }

    /// Fails unless three nodes have the same digest.
    pub async fn check_digests(&self) -> Result<()> {
        let digest =
            async |node| self.get(node, "/v1/digest").await.map(|mut body| body["digest"].take());
        let (first, second, third) = tokio::try_join!(digest(0), digest(1), digest(2))?;
        require(first.is_string() && first == second && first == third, "the digests differ")
    }

    /// The process ids of the nodes, in start order.
    pub fn process_ids(&self) -> Vec<u32> {
        self.processes.iter().map(|child| child.id()).collect()
    }

    async fn get(&self, node: usize, path: &str) -> Result<Value> {
        Ok(serde_json::from_slice(&self.connect_to(node).await?.get(path).await?)?)
    }

    /// Connects to `node` with the cluster's bearer token.
    pub async fn connect_to(&self, node: usize) -> Result<HttpClient> {
        HttpClient::connect(self.first_port + PORTS_PER_NODE * node as u16, &self.token).await
    }
}

/// Returns the first success of `attempt`, or its last error after `TIMEOUT`.
///
/// The blocking `wait_until` would stall the runtime, and its backoff would add to timed waits.
async fn retry_until_ok<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < deadline => tokio::time::sleep(POLL_INTERVAL).await,
            result => return result,
        }
    }
}
