//! The storage layer of applyonce: an ordered key-value [`Engine`], adapters for LMDB and RocksDB,
//! and the bounded [`WriteBuffer`] that turns many small writes into few sorted ones.
//!
//! To add an engine, implement [`Driver`], [`Engine`] and [`Snapshot`], then run
//! `conformance_suite!` (feature `conformance`) on it.
#![warn(clippy::unwrap_used, clippy::expect_used)]
#![warn(clippy::missing_errors_doc, missing_debug_implementations)]

mod adapters;
mod buffer;
#[cfg(feature = "conformance")]
pub mod conformance;
mod contract;
mod error;
mod range;

#[cfg(feature = "lmdb")]
pub use adapters::lmdb::Lmdb;
pub use buffer::{
    BufferView, BufferWriter, Cursor, OutdatedViews, Rewrite, Rows, Sequence, Spill, WriteBuffer,
};
pub use contract::{Batch, Driver, Engine, MAX_KEY_BYTES, Snapshot, VisitChange, VisitRow};
pub use error::{Error, Result};
pub use range::{Direction, KeyRange};
#[cfg(feature = "rocksdb")]
pub use {adapters::rocksdb::RocksDb, rocksdb};

/// Compiles the example of the architecture page.
#[cfg(doctest)]
#[doc = include_str!("../../docs/architecture.md")]
struct Architecture;
