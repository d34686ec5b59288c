//! Declared indexes: finding a table's records by the values of their fields.
//!
//! ```
//! use applyonce::index::Index;
//! use applyonce::{Error, fields};
//! # let directory = tempfile::tempdir()?;
//! # let store = applyonce::Store::builder(&directory).open()?;
//!
//! store.create_index(Index::new("by_email", "users", ["email"]).unique())?;
//! store.write(|tx| tx.put("users", "ada", fields! { "email": "ada@example.org" }))?;
//!
//! let found = store.view().index("by_email")?.equal("ada@example.org").next().transpose()?;
//! assert_eq!(found.ok_or("no such user")?.key(), b"ada");
//!
//! let second = store.write(|tx| tx.put("users", "eve", fields! { "email": "ada@example.org" }));
//! assert!(matches!(second, Err(Error::UniqueViolation { .. })));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Values sort by type, and then within it: null, booleans, numbers by exact value (`1` equals
//! `1.0`), strings by their UTF-8 bytes, bytes, and last arrays and objects by their JSON text.
//! A missing field counts as null, but a record that has none of an index's fields is not in it.

mod catalog;
mod definition;
mod encoding;
mod entry;
mod long_values;
mod reader;
mod scan;
mod updater;
mod violations;

pub(crate) use catalog::{IndexCatalog, StoredIndex};
pub use definition::{Index, IndexStatus};
pub(crate) use entry::{Entry, build_entries};
pub(crate) use reader::IndexReader;
pub use scan::{IndexScan, PositionedRecord};
pub(crate) use updater::IndexUpdater;
pub use violations::{Violation, Violations};
