//! Transactions and their parts: the types, their wire encoding, and their validation.

mod builder;
mod fields;
mod ids;
mod invalid;
mod limits;
mod named;
mod number;
mod patch;
mod residency;
mod shorthand;
mod stamp;
mod trailer;
mod validation;
mod value;
mod wire;
mod write;

pub use builder::Transaction;
pub use fields::{AsFields, Fields, FieldsRef};
pub use ids::{Identity, LogKey, Origin, Position, Version};
pub use invalid::Invalid;
pub use limits::Limits;
pub use number::Number;
pub use patch::{Addend, Edit, Patch, PatchRef, RequestToken};
pub use residency::{Residency, ResidencyRef};
pub use stamp::{Stamp, StampRef};
pub use trailer::{ALL_APPLIED_TRAILER, encode_trailer, split_outcomes};
pub use value::Value;
pub use wire::{Header, Provenance, TransactionRef};
pub use write::{Op, Write};
