//! Tracking of the transactions that this node and its peers hold. Only changes are read and
//! exchanged, so an inactive origin costs no CPU time and no traffic.

mod exchange;
mod tracker;

pub use exchange::{ReceiptExchange, ReceiptPage};
pub use tracker::ReceiptTracker;
