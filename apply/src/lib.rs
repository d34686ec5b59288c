//! Exactly-once commits for replicated transactions, over LMDB or RocksDB.
//!
//! A [`Store`] accepts transactions in any order and any number of times. Each takes effect once,
//! atomically with its log entry and the host's own rows, and stores that have received the same
//! transactions hold the same records.
//!
//! ```
//! use applyonce::{Store, Transaction, fields};
//! # let directory = tempfile::tempdir()?;
//!
//! let store = Store::builder(&directory).node("a").open()?;
//!
//! let remote = Transaction::new("b", 7).put("users", "ada", fields! { "logins": 1 });
//! assert!(store.apply(&remote)?.is_applied());
//! assert!(store.apply(&remote)?.is_duplicate());
//!
//! store.write(|tx| tx.add("users", "ada", "logins", 1))?;
//! assert_eq!(store.get("users", "ada")?.field("logins"), Some(2.into()));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | to | see |
//! |---|---|
//! | choose an engine | [`Builder`] |
//! | find records by their fields | [`index`] |
//! | keep rows of your own | [`Hook`] |
//! | read and write in one transaction | [`Draft`] |
//! | scan | [`View`] |
//! | follow a WAL, or load existing data | [`Source`], [`Import`] |
//! | feed a replica | [`Feed`], [`Store::snapshot`] |
//! | keep a copy or a cache, or serve subscriptions | [`changes`] |
//! | stream a large value | [`Store::stage_value`], [`Record::open_field`] |
//! | erase a record | [`Certificate`] |
//!
//! The features `lmdb` (the default) and `rocksdb` each build in an engine.
//!
//! # Errors
//!
//! Each function lists its own errors. Besides those, any call can fail with [`Error::Closed`],
//! with a *storage error* ([`Error::Log`], [`Error::Engine`], [`Error::Io`] or
//! [`Error::DamagedRow`]), and, if it takes the commit lock inside a hook or write closure, with
//! [`Error::Reentered`]. A *write error* is one of these, [`Error::ReadOnly`] or
//! [`Error::OutcomeUnknown`].

#![warn(clippy::unwrap_used, clippy::expect_used)]
#![warn(clippy::missing_errors_doc, missing_debug_implementations)]

// Each module imports only those that are listed before it in docs/architecture.md.
mod commit;
mod erasure;
mod error;
mod hook;
mod inner;
mod integrity;
mod maintenance;
mod merge;
mod model;
mod read;
mod record;
mod snapshot;
mod storage;
mod store;
mod table;
mod write;

pub mod changes;
pub mod index;
pub mod integration;
pub mod residency;

pub use applyonce_audit::log::Loss;
pub use applyonce_audit::{
    Addend, AsFields, Edit, Fields, FieldsRef, Header, Identity, Invalid, JsonError, Limits,
    LogKey, Number, Op, Origin, Patch, PatchRef, Position, Provenance, Receipts, RequestToken,
    Residency, ResidencyRef, RowError, Stamp, Transaction, Value, Version, Write, fields, fs, json,
    key,
};
pub use applyonce_engine as engine;
#[cfg(feature = "lmdb")]
pub use applyonce_engine::Lmdb;
#[cfg(feature = "rocksdb")]
pub use applyonce_engine::RocksDb;
pub use erasure::{Certificate, CopyKind, EarlierCopy, Forget, Purge, Stage};
pub use error::{AbortError, BoxError, Conflict, Error, HostError, Result};
pub use hook::{Change, Hook, HookRows};
pub use integrity::{Problem, RecordKey, Repair, RepairPlan, Verification};
pub use maintenance::{Compaction, Hold, RetentionStatus, Status};
pub use model::{
    Clock, Commit, Committed, Counts, Durability, Outcome, Rejection, RejectionReason, State,
    SystemClock, Time, Versions, WriteOutcome,
};
pub use read::{Difference, Digest, Feed, Logged, View};
pub use record::{Record, Revision, Scan, ValueReader};
pub use snapshot::{InstallMode, Markers, PreparedSnapshot};
pub use storage::{Horizon, Retention};
pub use store::{Builder, Store};
pub use table::{MergeFunction, MergeSchema, TableOptions};
pub use write::{Draft, Import, Pending, Source, StagedValue, Unsynced, ValueStager};
