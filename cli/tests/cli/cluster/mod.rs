//! Real node processes on loopback.

mod caches;
mod certificates;
mod changes;
mod clocks;
mod commands;
mod conditions;
#[cfg(feature = "etcd")]
mod failover;
mod fencing;
mod fields;
mod forget;
mod health;
mod http_client;
mod idempotency;
mod indexes;
mod load;
mod membership;
mod memory;
mod nodes;
mod positions;
mod proxy;
mod requests;
mod residency;
mod routes;
mod settings;
mod setup;
mod tables;
mod transfers;
