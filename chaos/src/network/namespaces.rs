//! Packet loss through nftables, with one network namespace per node and one for their bridge.
//!
//! The namespaces are anonymous and have no link to the machine's network. The kernel destroys each
//! when its last process exits.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::net::Ipv4Addr;
use std::path::Path;
use std::process::{Command, Stdio};

use applyonce_process::ChildGuard;
use serde_json::Value;
use tokio::net::TcpSocket;

use super::link::LinkState;
use crate::error::{Error, Result};
use crate::process::{ProcessGroup, run_command};

const EMPTY_RULESET: &str = "
    flush ruleset
    add table ip chaos
    add chain ip chaos input { type filter hook input priority 0; }";
/// Matches 75% of data segments. Dropping pure TCP ACKs would also stall the opposite direction.
const RANDOM_LOSS_MATCH: &str = "tcp flags & psh == psh numgen random mod 100 < 75";

/// The network namespace in which a node runs. The default is that of this process.
#[derive(Clone, Copy, Default)]
pub struct Host(Option<Namespace>);

#[derive(Clone, Copy)]
struct Namespace {
    /// The process that keeps the namespace alive.
    holder_pid: u32,
    ip: Ipv4Addr,
}

impl Host {
    pub fn ip(self) -> Ipv4Addr {
        self.0.map_or(Ipv4Addr::LOCALHOST, |namespace| namespace.ip)
    }

    /// Returns a command that runs `program` on this host.
    pub fn build_command(self, program: impl AsRef<Path>) -> Command {
        let Some(Namespace { holder_pid, .. }) = self.0 else {
            return Command::new(program.as_ref());
        };
        let mut command = Command::new("nsenter");
        command.args(["--net", "--target", &holder_pid.to_string(), "--"]).arg(program.as_ref());
        command
    }

    /// Creates a socket that can connect to this host's loopback interface.
    pub fn create_socket(self) -> io::Result<TcpSocket> {
        #[cfg(target_os = "linux")]
        if let Some(Namespace { holder_pid, .. }) = self.0 {
            use std::os::fd::AsFd;

            use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

            let namespace = std::fs::File::open(format!("/proc/{holder_pid}/ns/net"))?;
            // A socket stays in the namespace of the thread that created it.
            let thread = std::thread::spawn(move || {
                move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
                TcpSocket::new_v4()
            });
            return thread.join().map_err(|_| io::ErrorKind::Other)?;
        }
        TcpSocket::new_v4()
    }

    fn run_program(self, program: &str, arguments: &[&str], input: &str) -> Result<Vec<u8>> {
        run_command(self.build_command(program).args(arguments), input)
    }
}

pub struct Namespaces {
    /// The holder process of each node's namespace, followed by that of the bridge's.
    holders: Vec<ChildGuard>,
    /// The nodes whose ruleset is not empty.
    filtered_nodes: BTreeSet<usize>,
}

impl Namespaces {
    pub fn new(node_count: usize, group: &ProcessGroup) -> Result<Self> {
        let holders = (0..=node_count).map(|_| create_namespace(group)).collect::<Result<_>>()?;
        let namespaces = Self { holders, filtered_nodes: BTreeSet::new() };
        let run_ip = |host: Host, script: &str| host.run_program("ip", &["-batch", "-"], script);
        let bridge = namespaces.get_host(node_count);
        run_ip(bridge, "link add hub up type bridge\n")?;
        for node in 0..node_count {
            let host = namespaces.get_host(node);
            let holder_pid = namespaces.holders[node].id();
            let peer = format!("peer name mesh netns {holder_pid}");
            run_ip(bridge, &format!("link add port{node} up master hub type veth {peer}\n"))?;
            let address = format!("address add {}/24 dev mesh", host.ip());
            run_ip(host, &format!("{address}\nlink set mesh up\nlink set lo up\n"))?;
            namespaces.run_nft_script(node, EMPTY_RULESET)?;
        }
        Ok(namespaces)
    }

    pub fn get_host(&self, node: usize) -> Host {
        // 192.0.2.0/24 is reserved for documentation (RFC 5737) and is not routed.
        let ip = Ipv4Addr::new(192, 0, 2, node as u8 + 1);
        Host(Some(Namespace { holder_pid: self.holders[node].id(), ip }))
    }

    pub fn set_links(&mut self, senders: &[usize], receiver: usize, state: LinkState) -> Result {
        debug_assert!(state != LinkState::Open, "only `heal_links` opens links");
        let addresses: Vec<_> =
            senders.iter().map(|&sender| self.get_host(sender).ip().to_string()).collect();
        let addresses = addresses.join(", ");
        let condition = if state == LinkState::Lossy { RANDOM_LOSS_MATCH } else { "" };
        let rule =
            format!("add rule ip chaos input ip saddr {{ {addresses} }} {condition} counter drop");
        self.filtered_nodes.insert(receiver);
        self.run_nft_script(receiver, &rule)
    }

    pub fn heal_links(&mut self) -> Result<usize> {
        let mut discarded_bytes = 0;
        for node in std::mem::take(&mut self.filtered_nodes) {
            discarded_bytes += self.count_dropped_bytes(node)?;
            self.run_nft_script(node, EMPTY_RULESET)?;
        }
        Ok(discarded_bytes as usize)
    }

    /// Returns the sum of the byte counters in the ruleset of `node`.
    fn count_dropped_bytes(&self, node: usize) -> Result<u64> {
        let stdout = self.get_host(node).run_program("nft", &["--json", "list", "ruleset"], "")?;
        let ruleset: Value = serde_json::from_slice(&stdout)
            .map_err(Error::with_context("cannot parse the output of `nft list ruleset`"))?;
        let items = ruleset["nftables"].as_array().into_iter().flatten();
        let expressions = items.filter_map(|item| item["rule"]["expr"].as_array()).flatten();
        Ok(expressions.filter_map(|expression| expression["counter"]["bytes"].as_u64()).sum())
    }

    fn run_nft_script(&self, node: usize, script: &str) -> Result {
        self.get_host(node).run_program("nft", &["--file", "-"], &format!("{script}\n")).map(drop)
    }
}

/// Spawns a holder process in a new namespace, and waits for its first output. Until then, the
/// holder may still be in the machine's namespace, where `nsenter` must not run `ip` or `nft`.
fn create_namespace(group: &ProcessGroup) -> Result<ChildGuard> {
    let mut command = Command::new("unshare");
    command.args(["--net", "/bin/sh", "-c", "echo; read -r line"]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut holder = group.spawn(&mut command)?;
    if let Some(mut stdout) = holder.stdout.take()
        && stdout.read_exact(&mut [0]).is_ok()
    {
        return Ok(holder);
    }
    let stderr = holder.stderr.take().and_then(|pipe| io::read_to_string(pipe).ok());
    Err(Error::Command {
        command: "unshare --net".into(),
        stderr: stderr.unwrap_or_default().trim().into(),
    })
}
