//! The injection of each fault. A fault lasts until the clients observe evidence of its effect.

use std::ops::Range;
use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::Signal;

use crate::cluster::Cluster;
use crate::cycle::Evidence;
use crate::error::{Error, Result};
use crate::history::WriteOutcome;
use crate::network::LinkState;
use crate::plan::Fault;
use crate::workload::Workload;

/// Includes durations both below and above the nodes' `peer_timeout_ms`.
const FAULT_DURATIONS_MS: Range<u64> = 300..1200;
const CLOCK_OFFSETS_SECONDS: [i64; 4] = [5, 45, 600, 3600];
const CLOCK_TOLERANCE_SECONDS: f64 = 1.0;

/// Injects the fault of one cycle, and collects its evidence.
pub struct FaultInjector<'a> {
    cluster: &'a mut Cluster,
    workload: &'a Workload,
    /// A fault with two variants alternates between them from round to round.
    is_even_round: bool,
    duration: Duration,
    rng: Rng,
    /// The nodes that the fault affects: one, except in a partition.
    targets: Vec<usize>,
    /// All remaining nodes, in random order.
    peers: Vec<usize>,
    evidence: Evidence,
}

impl<'a> FaultInjector<'a> {
    pub fn new(cluster: &'a mut Cluster, workload: &'a Workload, round: u32, mut rng: Rng) -> Self {
        debug_assert!(cluster.node_count() >= 3, "`Plan::validate` requires three nodes");
        let mut peers: Vec<_> = (0..cluster.node_count()).collect();
        rng.shuffle(&mut peers);
        let targets = peers.split_off(peers.len() - 1);
        let duration = Duration::from_millis(rng.u64(FAULT_DURATIONS_MS));
        Self {
            cluster,
            workload,
            is_even_round: round.is_multiple_of(2),
            duration,
            rng,
            targets,
            peers,
            evidence: Evidence::new(),
        }
    }

    /// Returns the names of the target nodes, and the evidence.
    pub fn finish(self) -> (Vec<String>, Evidence) {
        let names = self.targets.iter().map(|&node| self.cluster.get_node_name(node).to_owned());
        (names.collect(), self.evidence)
    }

    /// Waits until a write on each node meets its quorum.
    pub async fn wait_for_quorums(&mut self) -> Result {
        let deadline = self.cluster.start_deadline();
        for node in 0..self.cluster.node_count() {
            while self.workload.start_probe(node).finish(false).await != WriteOutcome::Replicated {
                self.cluster.check_running()?;
                let name = self.cluster.get_node_name(node);
                deadline.wait_or_fail(format!("no write on {name} met its quorum")).await?;
            }
        }
        Ok(())
    }

    pub async fn inject_and_heal(&mut self, fault: Fault) -> Result {
        match fault {
            Fault::KillPrimaryMidWrite => self.kill_mid_write().await,
            Fault::PartitionMinority => self.partition_minority().await,
            Fault::DropRandomAcks => self.drop_acks().await,
            Fault::ClockSkewPeer => self.skew_clock().await,
        }
    }

    /// In even rounds, no peer receives the write. In odd rounds, only acknowledgements are lost.
    async fn kill_mid_write(&mut self) -> Result {
        let primary = self.targets[0];
        let deadline = self.cluster.start_deadline();
        loop {
            self.set_inbound_links(LinkState::Blocked)?;
            if self.is_even_round {
                self.set_outbound_links(LinkState::Blocked)?;
            }
            let probe = self.workload.start_probe(primary);
            let was_read = probe.is_readable_before_response(primary).await;
            let status = self.cluster.stop_node(primary, Signal::KILL).await?;
            let outcome = probe.finish(was_read).await;
            self.heal_network()?;
            self.cluster.restart_node(primary, 0).await?;
            let was_killed = status.signal() == Some(Signal::KILL.as_raw());
            if outcome == WriteOutcome::ConfirmedByRead && was_killed {
                self.add_evidence("kills_between_commit_and_quorum", 1);
                return Ok(());
            }
            deadline.wait_or_fail("no SIGKILL fell between a write's commit and response").await?;
        }
    }

    async fn partition_minority(&mut self) -> Result {
        let minority_size = (self.cluster.node_count() - 1) / 2;
        self.targets.extend(self.peers.drain(..minority_size - 1));
        self.set_inbound_links(LinkState::Blocked)?;
        self.set_outbound_links(LinkState::Blocked)?;
        let start = Instant::now();
        let deadline = self.cluster.start_deadline();
        tokio::time::sleep(self.duration).await;
        loop {
            let outcomes = self.workload.list_outcomes_since(start);
            let (minority, majority): (Vec<_>, Vec<_>) =
                outcomes.into_iter().partition(|(node, _)| self.targets.contains(node));
            if minority.iter().any(|(_, outcome)| *outcome != WriteOutcome::UnderReplicated) {
                let message = "a write in the minority did not return 202 with quorum_not_met";
                return Err(Error::CheckFailed(message.into()));
            }
            let replicated_count =
                majority.iter().filter(|(_, outcome)| *outcome == WriteOutcome::Replicated).count();
            let has_responded = |target: &usize| minority.iter().any(|(node, _)| node == target);
            if replicated_count > 0 && self.targets.iter().all(has_responded) {
                self.add_evidence("minority_writes_answered_202", minority.len());
                self.add_evidence("majority_writes_answered_200", replicated_count);
                return self.heal_network();
            }
            deadline.wait_or_fail("one side of the partition stopped accepting writes").await?;
        }
    }

    /// The evidence is a write that returns 202 although a quorum of nodes already serves it.
    async fn drop_acks(&mut self) -> Result {
        self.set_inbound_links(LinkState::Lossy)?;
        let start = Instant::now();
        let deadline = self.cluster.start_deadline();
        // These peers and the target form a majority.
        let required_peer_count = self.peers.len().div_ceil(2);
        let mut evidence_count = 0;
        while evidence_count == 0 || start.elapsed() < self.duration {
            let probe = self.workload.start_probe(self.targets[0]);
            let mut replica_count = 0;
            for &peer in &self.peers[..required_peer_count] {
                if probe.is_readable_before_response(peer).await {
                    replica_count += 1;
                }
            }
            let outcome = probe.finish(false).await;
            if outcome == WriteOutcome::UnderReplicated && replica_count == required_peer_count {
                evidence_count += 1;
            }
            if evidence_count == 0 {
                deadline.wait_or_fail("no write lost its acknowledgements").await?;
            }
        }
        self.add_evidence("writes_on_a_quorum_yet_answered_202", evidence_count);
        self.heal_network()
    }

    /// The offset is negative in even rounds and positive in odd rounds. In both, one of the two
    /// restarts moves the clock backwards.
    async fn skew_clock(&mut self) -> Result {
        let target = self.targets[0];
        let deadline = self.cluster.start_deadline();
        let magnitude = CLOCK_OFFSETS_SECONDS[self.rng.usize(..CLOCK_OFFSETS_SECONDS.len())];
        let offset_seconds = if self.is_even_round { -magnitude } else { magnitude };
        self.cluster.restart_node(target, offset_seconds).await?;
        let start = Instant::now();
        loop {
            let measured = self.cluster.measure_clock_offset_seconds(target).await?;
            if (measured - offset_seconds as f64).abs() <= CLOCK_TOLERANCE_SECONDS {
                break;
            }
            let message = format!("clock offset is {measured:.1} s, expected {offset_seconds} s");
            deadline.wait_or_fail(message).await?;
        }
        let name = if offset_seconds < 0 { "clocks_read_behind" } else { "clocks_read_ahead" };
        self.add_evidence(name, 1);

        tokio::time::sleep(self.duration / 2).await;
        let expected = (target, WriteOutcome::Replicated);
        loop {
            let outcomes = self.workload.list_outcomes_since(start);
            let replicated_count = outcomes.iter().filter(|&outcome| *outcome == expected).count();
            if replicated_count > 0 {
                self.add_evidence("skewed_writes_answered_200", replicated_count);
                return self.cluster.restart_node(target, 0).await;
            }
            deadline.wait_or_fail("no write on the skewed node met its quorum").await?;
        }
    }

    fn set_inbound_links(&mut self, state: LinkState) -> Result {
        self.cluster.network.set_links(&self.peers, &self.targets, state)
    }

    fn set_outbound_links(&mut self, state: LinkState) -> Result {
        self.cluster.network.set_links(&self.targets, &self.peers, state)
    }

    fn heal_network(&mut self) -> Result {
        let discarded_bytes = self.cluster.network.heal_links()?;
        self.add_evidence("bytes_discarded", discarded_bytes);
        Ok(())
    }

    fn add_evidence(&mut self, name: &'static str, count: usize) {
        *self.evidence.entry(name).or_default() += count as u64;
    }
}
