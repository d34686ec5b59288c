//! The JSON form of transactions and their parts.
//!
//! The API is mostly the methods `from_json` and `write_json` of
//! [`Transaction`](crate::Transaction), [`Fields`](crate::Fields) and [`Patch`](crate::Patch).
//! Printing and then parsing yields the same encoding.
//!
//! ```
//! # use applyonce_audit::Transaction;
//! let line = r#"{"origin":"a","log_key":7,"writes":[{"op":"delete","table":"t","key":"k"}]}"#;
//! let transaction = Transaction::from_json(line)?;
//! assert_eq!(transaction, Transaction::new("a", 7).delete("t", "k"));
//!
//! let mut printed = Vec::new();
//! transaction.write_json(&mut printed);
//! assert_eq!(printed, line.as_bytes());
//! # Ok::<(), applyonce_audit::JsonError>(())
//! ```

mod error;
pub mod key;
mod parts;
mod print;
mod reader;
#[cfg(test)]
mod tests;
mod transaction;
mod write;

pub use error::JsonError;
pub use print::{write_key, write_string};

pub use crate::json_syntax::{is_control_character, is_plain_string};

type Result<T> = std::result::Result<T, JsonError>;
