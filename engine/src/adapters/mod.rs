//! The built-in implementations of [`Driver`](crate::Driver).

#[cfg(feature = "lmdb")]
pub mod lmdb;
#[cfg(any(feature = "lmdb", feature = "rocksdb"))]
mod reopening;
#[cfg(feature = "rocksdb")]
pub mod rocksdb;
