//! Table options: what a program declares, what the store remembers, and what the commit path uses.

mod built_in;
mod catalog;
mod options;
mod schema;

pub use catalog::{MergeFunctions, Tables};
pub use options::{MergeFunction, TableOptions};
pub use schema::MergeSchema;
