//! The commit path, hooks, views and feeds, through the public API and on each engine.

mod async_writes;
mod built_in_merges;
mod conflicts;
mod convergence;
mod convergence_lifecycle;
mod durability;
mod expiry;
mod feeds;
mod fill;
mod hooks;
mod host_identities;
mod indexing_loop;
mod limits;
mod local_writes;
mod logged_outcomes;
mod numbers;
mod opening;
mod operands;
mod outcomes;
mod panics;
mod receipts;
mod scenarios;
mod table_options;
mod threads;
mod truncate;
mod typed_keys;
mod typed_rows;
mod versions;
mod views;

use applyonce_tests::transactions::{add, delete, forget, put, puts};
