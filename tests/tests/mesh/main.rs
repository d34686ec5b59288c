//! The mesh's state machine on virtual time, over real stores: scenarios and a seeded simulation.

mod certificates;
mod clocks;
mod cluster;
mod compatibility;
mod fencing;
mod forgets;
mod forks;
mod host;
mod load;
mod maintenance;
mod membership;
mod minority_forgets;
mod network;
mod quorums;
mod replication;
mod residency;
mod resyncs;
mod rollbacks;
mod simulation;
mod tables;
