//! An applyonce store as the state machine of an [openraft] cluster.
//!
//! The host implements [`Command`], and gives openraft its own log storage and network.
//! The [`StateMachine`] commits each entry together with the applied position and the membership,
//! and creates and installs [`Snapshot`]s.
//!
//! ```
//! use applyonce::{Draft, Store};
//! use applyonce_raft::{Answer, Command, StateMachine};
//! use openraft::storage::RaftStateMachine;
//! # use openraft::{entry::RaftEntry, testing::log_id};
//!
//! #[derive(Debug, serde::Serialize, serde::Deserialize)]
//! struct Visit(String);
//! # impl std::fmt::Display for Visit {
//! #     fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result { f.write_str("visit") }
//! # }
//!
//! impl Command for Visit {
//!     type Output = ();
//!
//!     fn apply(self, draft: &mut Draft) -> applyonce::Result<()> {
//!         draft.add("pages", self.0, "visits", 1)
//!     }
//! }
//!
//! openraft::declare_raft_types!(Types: D = Visit, R = Answer<()>);
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let temporary = tempfile::tempdir()?;
//! # let directory = temporary.path();
//! let builder = Store::builder(directory.join("store"));
//! let mut machine = StateMachine::<Types>::open(builder, directory)?;
//! let store = machine.store().clone();
//!
//! // `Raft::new` takes the machine, and makes this call for each committed entry.
//! let entry = RaftEntry::new_normal(log_id::<Types>(1, 1, 0), Visit("home".into()));
//! machine.apply(futures_util::stream::iter([Ok((entry, None))])).await?;
//!
//! assert_eq!(store.get("pages", "home")?.field("visits"), Some(1.into()));
//! # Ok(())
//! # }
//! ```
#![warn(clippy::unwrap_used, clippy::expect_used)]
#![warn(clippy::missing_errors_doc, missing_debug_implementations)]

mod command;
mod error;
mod machine;
mod position;
mod snapshot;

pub use command::{Answer, Command, ORIGIN, Refused};
pub use error::{Error, Result};
pub use machine::StateMachine;
pub use snapshot::{Snapshot, SnapshotBuilder};

/// The manual's snippets are compiled with the tests.
#[cfg(doctest)]
#[doc = include_str!("../../docs/raft.md")]
struct Manual;
