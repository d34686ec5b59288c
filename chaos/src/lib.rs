//! A fault-injection campaign against a temporary cluster of `applyonce serve` processes.
//!
//! [`run_campaign`] executes a [`Plan`] as a sequence of *cycles*. A cycle starts a write workload,
//! injects one [`Fault`], removes it, and checks that every node converges on a state that the
//! clients' history allows. The result is a [`Report`].
#![warn(clippy::unwrap_used, clippy::expect_used)]

mod campaign;
mod client;
mod cluster;
mod convergence;
mod cycle;
mod deadline;
mod error;
mod faketime;
mod history;
mod injection;
mod network;
mod plan;
mod process;
mod report;
mod workload;

pub use self::campaign::run_campaign;
pub use self::error::Error;
pub use self::plan::{Fault, Plan};
pub use self::report::Report;
