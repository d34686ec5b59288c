//! The change feed: each change of visible state, with the old and the new record.
//!
//! A table has a feed once its [options](crate::TableOptions::capture_changes) enable change
//! capture. [`Store::changes`](crate::Store::changes) selects tables and a key prefix, and opens a
//! [`ChangeFeed`].
//!
//! ```
//! use applyonce::{Store, TableOptions, fields};
//! # let directory = tempfile::tempdir()?;
//!
//! let options = TableOptions::new().capture_changes();
//! let store = Store::builder(&directory).table("users", options).open()?;
//! store.write(|tx| tx.put("users", "ada", fields! { "logins": 1 }))?;
//!
//! let mut feed = store.changes().table("users").subscribe()?;
//! store.write(|tx| tx.add("users", "ada", "logins", 1))?;
//!
//! let batch = feed.recv()?;
//! assert_eq!(batch.changes[0].old.field("logins"), Some(1.into()));
//! assert_eq!(batch.changes[0].new.field("logins"), Some(2.into()));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod batch;
mod feed;
mod filter;
mod query;
mod reader;
mod status;

pub use batch::{ChangeBatch, RecordChange};
pub use feed::{ChangeFeed, ChangeStream};
pub use query::ChangeQuery;
pub use status::ChangeStatus;

pub use crate::model::{ChangePosition, ParsePositionError};
