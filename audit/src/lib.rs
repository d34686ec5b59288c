//! The data that applyonce records: [`Transaction`]s and their encodings, the [`Receipts`] of
//! received transactions, and the checksummed [`log`] whose sync is the commit point.
//!
//! Hosts use these types through the `applyonce` crate.
#![warn(clippy::unwrap_used, clippy::expect_used)]

pub mod codec;
pub mod fs;
mod intervals;
pub mod json;
mod json_syntax;
pub mod key;
pub mod log;
mod receipts;
mod transaction;
mod typed;

pub use json::JsonError;
pub use receipts::Receipts;
pub use transaction::{
    ALL_APPLIED_TRAILER, Addend, AsFields, Edit, Fields, FieldsRef, Header, Identity, Invalid,
    Limits, LogKey, Number, Op, Origin, Patch, PatchRef, Position, Provenance, RequestToken,
    Residency, ResidencyRef, Stamp, StampRef, Transaction, TransactionRef, Value, Version, Write,
    encode_trailer, split_outcomes,
};
pub use typed::RowError;
