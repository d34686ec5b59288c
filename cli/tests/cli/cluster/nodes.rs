//! Starting and stopping a cluster's processes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::time::Duration;

use applyonce_tests::{ChildGuard, reserve_ports, spawn_child, wait_until};
use rustix::process::{Pid, Signal, kill_process};

use super::http_client::HttpClient;
use crate::shell::Shell;

const PORTS_PER_CLUSTER: u16 = 8;

pub const FORGET_BODY: &str = r#"{"requestor":"request-7","basis":"gdpr_art17"}"#;

/// Nodes are numbered from 1, and have their directories under `c`.
pub struct Cluster<'a> {
    shell: &'a Shell,
    base_port: u16,
    pub token: String,
    running: BTreeMap<u16, ChildGuard>,
}

impl<'a> Cluster<'a> {
    /// Writes the nodes' directories, with `settings` in each config.
    pub fn init(shell: &'a Shell, node_count: u16, settings: &str) -> Self {
        let base_port = reserve_ports(PORTS_PER_CLUSTER);
        let init =
            format!("cluster init c --nodes {node_count} ENGINE --base-port {base_port} --json");
        let token = shell.run(&init).parse_json()["token"].as_str().unwrap().into();
        let cluster = Self { shell, base_port, token, running: BTreeMap::new() };
        (1..=node_count)
            .for_each(|node| cluster.edit_config(node, |text| format!("{settings}\n{text}")));
        cluster
    }

    /// As [`init`](Self::init), and waits until all are healthy and reach each other.
    pub fn start_new(shell: &'a Shell, node_count: u16, settings: &str) -> Self {
        let mut cluster = Self::init(shell, node_count, settings);
        cluster.start_all(node_count);
        cluster
    }

    /// Starts nodes 1 to `node_count`, and waits until all are healthy and reach each other.
    pub fn start_all(&mut self, node_count: u16) {
        (1..=node_count).for_each(|node| self.spawn(node));
        (1..=node_count).for_each(|node| self.wait_for_health(node));
        (1..=node_count).for_each(|node| self.wait_for_peers(node, node_count - 1));
    }

    /// Writes the directory of a new member, through n1.
    pub fn add_member(&self, node: u16) {
        let addresses = self.format_addresses(node);
        self.shell.run(&format!("member add c/n1/node.toml n{node} {addresses}")).expect_ok();
    }

    /// The `--http` and `--mesh` options of `member add` for `node`.
    pub fn format_addresses(&self, node: u16) -> String {
        let port = self.client(node).port;
        format!("--http 127.0.0.1:{port} --mesh 127.0.0.1:{}", port + 1)
    }

    /// Stops the node and deletes its store, as the runbook's re-seed does.
    pub fn delete_store(&mut self, node: u16) {
        self.stop(node);
        fs::remove_dir_all(self.shell.path(&format!("c/n{node}/store"))).unwrap();
    }

    /// Stops the node with SIGKILL.
    pub fn kill(&mut self, node: u16) {
        drop(self.running.remove(&node).unwrap());
    }

    /// The CPU time that the node has used, in user and kernel mode.
    pub fn get_cpu_time(&self, node: u16) -> Duration {
        let stat = fs::read_to_string(format!("/proc/{}/stat", self.running[&node].id())).unwrap();
        let times = stat.split(' ').skip(13).take(2);
        let ticks: u64 = times.map(|ticks| ticks.parse::<u64>().unwrap()).sum();
        // Linux reports 100 ticks a second on every architecture that we test on.
        Duration::from_millis(10 * ticks)
    }

    pub fn edit_config(&self, node: u16, edit: impl FnOnce(&str) -> String) {
        let name = format!("c/n{node}/node.toml");
        self.shell.write_file(&name, edit(&self.shell.read_file(&name)));
    }

    pub fn start(&mut self, node: u16) {
        self.spawn(node);
        self.wait_for_health(node);
    }

    /// Returns once the process has bound its ports, so that no request can reach another process.
    pub fn spawn(&mut self, node: u16) {
        self.spawn_with(node, |_| {});
    }

    /// As [`spawn`](Self::spawn), after `configure` has set the process's environment.
    pub fn spawn_with(&mut self, node: u16, configure: impl FnOnce(&mut Command)) {
        let log = self.shell.path(&format!("n{node}.log"));
        let mut command = Command::new(env!("CARGO_BIN_EXE_applyonce"));
        command.arg("serve").arg(self.shell.path(&format!("c/n{node}/node.toml")));
        command.stdin(Stdio::null()).stderr(File::create(&log).unwrap());
        configure(&mut command);
        self.running.insert(node, spawn_child(&mut command));
        wait_until("the node listens", || {
            let log = fs::read_to_string(&log).unwrap();
            assert!(!log.lines().any(|line| line.starts_with("error:")), "{log}");
            log.contains(" serves ")
        });
    }

    pub fn wait_for_health(&self, node: u16) {
        wait_until("the node is healthy", || self.client(node).get("/health").status == 200);
    }

    pub fn wait_for_peers(&self, node: u16, reachable_count: u16) {
        wait_until("the node reaches the expected number of peers", || {
            let status = self.client(node).get("/v1/status").expect_ok();
            let peers = status["peers"].as_array().unwrap().iter();
            peers.filter(|peer| peer["is_reachable"] == true).count()
                == usize::from(reachable_count)
        });
    }

    pub fn wait_for_equal_digests(&self) {
        let get_digest = |node: &u16| self.client(*node).get("/v1/digest").expect_ok();
        wait_until("the digests are equal", || {
            Vec::from_iter(self.running.keys().map(get_digest))
                .array_windows()
                .all(|[left, right]| left == right)
        });
    }

    pub fn terminate(&self, node: u16) {
        kill_process(Pid::from_child(&self.running[&node]), Signal::TERM).unwrap();
    }

    /// Stops the node with SIGTERM, and asserts that its exit code is 0.
    pub fn stop(&mut self, node: u16) {
        self.terminate(node);
        assert_eq!(self.running.remove(&node).unwrap().wait().unwrap().code(), Some(0));
    }

    /// The node's peak resident set size.
    pub fn get_peak_memory_bytes(&self, node: u16) -> u64 {
        let path = format!("/proc/{}/status", self.running[&node].id());
        let status = fs::read_to_string(path).unwrap();
        let line = status.lines().find(|line| line.starts_with("VmHWM:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10
    }

    pub fn client(&self, node: u16) -> HttpClient {
        HttpClient { port: self.base_port + 2 * (node - 1), headers: String::new() }
            .with_header(&format!("Authorization: Bearer {}", self.token))
    }
}
