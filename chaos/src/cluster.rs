//! The cluster under test: its configuration, and the start and stop of its node processes.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use applyonce::{Clock, SystemClock, Time};
use applyonce_process::{ChildGuard, PortReservation};
use rustix::process::Signal;
use serde::Deserialize;

use crate::client::{NodeClient, Reply};
use crate::deadline::Deadline;
use crate::error::{Error, Result};
use crate::faketime::Faketime;
use crate::network::Network;
use crate::plan::{Plan, format_argument};
use crate::process::{ProcessGroup, get_exit_status, run_command, send_signal};

/// Low values, so that timeouts expire and tombstones are collected within a short fault.
const NODE_SETTINGS: [(&str, i64); 4] = [
    ("quorum_timeout_ms", 250),
    ("peer_timeout_ms", 700),
    ("barrier_timeout_ms", 700),
    ("horizon_delay_ms", 5000),
];
/// `cluster init` gives each node an HTTP port, followed by a mesh port.
const PORTS_PER_NODE: u16 = 2;

/// A running cluster. Dropping it kills its processes, in field order.
pub struct Cluster {
    nodes: Vec<Node>,
    pub network: Network,
    process_group: ProcessGroup,
    node_program: PathBuf,
    /// If `None`, clocks are skewed with the `clock_offset_ms` setting.
    faketime: Option<Faketime>,
    timeout: Duration,
    _ports: PortReservation,
}

struct Node {
    client: NodeClient,
    config_path: PathBuf,
    config: toml::Table,
    /// `None` while the node is stopped.
    process: Option<ChildGuard>,
}

/// The JSON output of `cluster init`.
#[derive(Deserialize)]
struct ClusterLayout {
    token: String,
    nodes: Vec<NodeLayout>,
}

#[derive(Deserialize)]
struct NodeLayout {
    name: String,
    config: PathBuf,
}

impl Cluster {
    /// Creates a cluster in `directory`, and waits until every node is healthy.
    pub async fn start(plan: &Plan, directory: &Path) -> Result<Self> {
        let process_group = ProcessGroup::new()?;
        let mut network = Network::new(plan.node_count, plan.is_privileged, &process_group)?;
        let faketime = plan.is_privileged.then(Faketime::new).transpose()?;
        let ports = PortReservation::new(PORTS_PER_NODE * plan.node_count as u16)
            .map_err(Error::with_context("cannot allocate ports"))?;
        let base_port = ports.first_port;
        let get_http_port = |node: usize| base_port + PORTS_PER_NODE * node as u16;
        let layout = init_cluster(plan, directory, base_port)?;

        let mut nodes = Vec::new();
        for (index, NodeLayout { name, config: path }) in layout.nodes.iter().enumerate() {
            let text = fs::read_to_string(path).map_err(Error::with_context(path.display()))?;
            let mut config: toml::Table =
                text.parse().map_err(Error::with_context(path.display()))?;
            let mut members = toml::Table::new();
            for (peer_index, peer) in layout.nodes.iter().enumerate() {
                let mesh_port = get_http_port(peer_index) + 1;
                let address = network.add_route(index, peer_index, mesh_port).await?;
                members.insert(peer.name.clone(), address.to_string().into());
            }
            config.extend(NODE_SETTINGS.map(|(setting, value)| (setting.into(), value.into())));
            config.insert("mesh".into(), members[name].clone());
            config.insert("members".into(), members.into());
            let address = SocketAddr::from((Ipv4Addr::LOCALHOST, get_http_port(index)));
            let client = NodeClient::new(name, network.get_host(index), address, &layout.token);
            nodes.push(Node { client, config_path: path.clone(), config, process: None });
        }

        let mut cluster = Self {
            nodes,
            network,
            process_group,
            node_program: plan.node_program.as_ref().unwrap_or(&plan.program).clone(),
            faketime,
            timeout: plan.timeout,
            _ports: ports,
        };
        for node in 0..plan.node_count {
            cluster.spawn_node(node, 0)?;
        }
        for node in 0..plan.node_count {
            cluster.wait_until_healthy(node).await?;
        }
        Ok(cluster)
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn get_node_name(&self, node: usize) -> &str {
        self.nodes[node].client.node_name()
    }

    /// Returns a new client for each node, in node order.
    pub fn create_clients(&self) -> Vec<NodeClient> {
        self.nodes.iter().map(|node| node.client.clone()).collect()
    }

    pub fn start_deadline(&self) -> Deadline {
        Deadline::after(self.timeout)
    }

    /// Stops `node` with SIGTERM if it is running, and starts it with the given clock offset.
    pub async fn restart_node(&mut self, node: usize, clock_offset_seconds: i64) -> Result {
        if self.nodes[node].process.is_some() {
            let status = self.stop_node(node, Signal::TERM).await?;
            if !status.success() {
                return Err(self.nodes[node].build_exit_error(status));
            }
        }
        self.spawn_node(node, clock_offset_seconds)?;
        self.wait_until_healthy(node).await
    }

    /// Sends `signal` to `node`, and waits until it exits.
    pub async fn stop_node(&mut self, node: usize, signal: Signal) -> Result<ExitStatus> {
        self.check_running()?;
        let deadline = self.start_deadline();
        let name = self.get_node_name(node).to_owned();
        let Some(mut process) = self.nodes[node].process.take() else {
            return Err(Error::CheckFailed(format!("{name} is not running")));
        };
        send_signal(&mut process, signal)?;
        loop {
            if let Some(status) = get_exit_status(&mut process)? {
                return Ok(status);
            }
            let message = format!("{name} did not exit after signal {}", signal.as_raw());
            deadline.wait_or_fail(message).await?;
        }
    }

    /// Fails if a node has exited other than through [`Self::stop_node`].
    pub fn check_running(&mut self) -> Result {
        for node in &mut self.nodes {
            if let Some(process) = &mut node.process
                && let Some(status) = get_exit_status(process)?
            {
                return Err(node.build_exit_error(status));
            }
        }
        Ok(())
    }

    /// Returns the time in the status of `node`, minus the time of this process.
    pub async fn measure_clock_offset_seconds(&mut self, node: usize) -> Result<f64> {
        let client = &mut self.nodes[node].client;
        match client.get("/v1/status").await {
            Reply::Response(200, body)
                if let Ok(time) = Time::deserialize(&body["store"]["time"]) =>
            {
                Ok((time.0 as f64 - SystemClock.now_micros() as f64) / 1e6)
            }
            reply => Err(Error::CheckFailed(client.describe_reply("GET /v1/status", &reply))),
        }
    }

    fn spawn_node(&mut self, index: usize, clock_offset_seconds: i64) -> Result {
        let node = &mut self.nodes[index];
        debug_assert!(node.process.is_none(), "node {index} is already running");
        if self.faketime.is_none() {
            node.config.insert("clock_offset_ms".into(), (clock_offset_seconds * 1000).into());
        }
        fs::write(&node.config_path, node.config.to_string())
            .map_err(Error::with_context(node.config_path.display()))?;
        let log_path = node.log_path();
        let log_file = File::options()
            .create(true)
            .append(true)
            .open(&log_path)
            .map_err(Error::with_context(log_path.display()))?;

        let mut command = self.network.get_host(index).build_command(&self.node_program);
        command.arg("serve").arg(&node.config_path);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log_file);
        let process = match &mut self.faketime {
            Some(faketime) if clock_offset_seconds != 0 => {
                faketime.spawn(&self.process_group, &mut command, clock_offset_seconds)?
            }
            _ => self.process_group.spawn(&mut command)?,
        };
        node.process = Some(process);
        Ok(())
    }

    async fn wait_until_healthy(&mut self, node: usize) -> Result {
        let mut client = self.nodes[node].client.clone();
        let deadline = self.start_deadline();
        loop {
            self.check_running()?;
            let reply = client.get("/health").await;
            if matches!(reply, Reply::Response(200, _)) {
                return Ok(());
            }
            deadline.wait_or_fail(client.describe_reply("GET /health", &reply)).await?;
        }
    }
}

impl Node {
    fn log_path(&self) -> PathBuf {
        self.config_path.with_file_name("node.log")
    }

    fn build_exit_error(&self, status: ExitStatus) -> Error {
        let log = fs::read_to_string(self.log_path()).unwrap_or_default();
        let last_line = log.lines().next_back().unwrap_or("(none)");
        let name = self.client.node_name();
        Error::CheckFailed(format!("{name} exited ({status}); last log line: {last_line}"))
    }
}

/// Runs `cluster init`, which writes the nodes' configuration files into `directory`.
fn init_cluster(plan: &Plan, directory: &Path, base_port: u16) -> Result<ClusterLayout> {
    let mut command = Command::new(&plan.program);
    command.args(["cluster", "init", "--json"]);
    command.args(["--engine", &format_argument(&plan.engine)]);
    command.args(["--nodes", &plan.node_count.to_string()]);
    command.args(["--base-port", &base_port.to_string()]);
    command.arg("--").arg(directory);
    let stdout = run_command(&mut command, "")?;
    serde_json::from_slice(&stdout)
        .map_err(Error::with_context("cannot parse the output of `cluster init`"))
}
