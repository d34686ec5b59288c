//! The state machine under openraft's own suites, by itself, and in the example's cluster.

#[path = "../../examples/three_nodes/cluster.rs"]
mod cluster;
#[path = "../../examples/three_nodes/command.rs"]
mod command;
#[path = "../../examples/three_nodes/log.rs"]
mod log;
#[path = "../../examples/three_nodes/network.rs"]
mod network;

mod applying;
mod failover;
mod fixture;
mod snapshots;
mod suites;
