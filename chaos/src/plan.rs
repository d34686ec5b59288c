//! The parameters of a campaign.

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use applyonce_server::config::Engine;
use clap::ValueEnum;

use crate::error::{Error, Result};

/// A partition needs at least three nodes to have a minority.
const NODE_COUNTS: RangeInclusive<usize> = 3..=7;

/// The parameters of a campaign.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The faults to inject, at least one. Each round runs one cycle of each, in this order.
    pub faults: Vec<Fault>,
    /// The number of rounds, at least 1.
    pub cycles_per_fault: u32,
    /// The size of the cluster, from 3 to 7.
    pub node_count: usize,
    /// The storage engine of every node.
    pub engine: Engine,
    /// Whether to use nftables and libfaketime instead of a proxy and `clock_offset_ms`.
    pub is_privileged: bool,
    /// A directory to create for the nodes' stores and logs. `None` uses a temporary directory.
    pub output_directory: Option<PathBuf>,
    /// The limit on each wait for a node's start or stop, a fault's evidence, or convergence.
    pub timeout: Duration,
    /// The `applyonce` executable, which runs `cluster init` and, by default, the nodes.
    pub program: PathBuf,
    /// An executable that replaces `program` for the nodes, run as `PROGRAM serve CONFIG`.
    pub node_program: Option<PathBuf>,
    /// Determines the target nodes, fault durations and writes, but not their timing.
    pub seed: u32,
}

impl Plan {
    pub(crate) fn validate(&self) -> Result {
        let reason = if self.faults.is_empty() {
            "faults is empty".to_owned()
        } else if self.cycles_per_fault == 0 {
            "cycles_per_fault is 0, but must be at least 1".to_owned()
        } else if !NODE_COUNTS.contains(&self.node_count) {
            format!("node_count is {}, but must be in {NODE_COUNTS:?}", self.node_count)
        } else {
            return Ok(());
        };
        Err(Error::InvalidPlan(reason))
    }
}

/// A kind of fault that a cycle injects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, serde::Serialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    /// SIGKILL a node between a write's local commit and its quorum.
    KillPrimaryMidWrite,
    /// Drop all traffic between the largest minority and the other nodes.
    PartitionMinority,
    /// Drop inbound traffic of one node at random.
    DropRandomAcks,
    /// Restart one node with a clock offset.
    ClockSkewPeer,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format_argument(self))
    }
}

/// Returns the command-line spelling of `value`.
pub fn format_argument(value: &impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().into()).unwrap_or_default()
}
