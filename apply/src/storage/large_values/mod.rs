//! Large values. Each is written once, to a file of its own, and the log and the rows hold a
//! [`ValueReference`](crate::model::ValueReference) to it. A value belongs to one record, which its
//! [`ValueOwner`] row names.

mod files;
mod logged_bytes;
mod owners;
mod reader;
mod separator;
mod transactions;
mod writer;

pub use files::{VALUE_DIRECTORY, ValueFiles, ValuePin};
pub use logged_bytes::LoggedValueBytes;
pub use owners::ValueOwner;
pub use reader::FileReader;
pub use separator::ValueSeparator;
pub use transactions::{list_entry_references, replace_transaction_values};
pub use writer::{NewValue, ValueWriter};

/// Values are streamed in chunks of this size.
pub const VALUE_CHUNK_BYTES: usize = 256 << 10;
