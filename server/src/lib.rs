//! One node of an applyonce cluster: its configuration, TLS files, HTTP interface and client.
#![warn(clippy::unwrap_used, clippy::expect_used)]

pub mod api;
pub mod client;
pub mod config;
pub mod directory;
mod error;
mod fence;
mod http;
pub mod index;
pub mod json;
pub mod outcomes;
mod serve;
pub mod store;
pub mod tables;
pub mod tls;

pub use error::{Error, Result};
pub use serve::run_node;
