//! The native addon of the npm package. `../src/native.ts` declares its exports for TypeScript.
//!
//! Writes arrive as one buffer per event-loop turn ([`input`]), and results leave as JSON text
//! ([`output`]), so no call makes a Node-API call per field.

#![warn(clippy::unwrap_used, clippy::expect_used)]
// `#[napi]` registers no export in a test build, so nothing would use them.
#![cfg_attr(test, allow(dead_code))]

mod bodies;
mod command;
mod commit;
mod environment;
mod failure;
mod feed;
mod handle;
mod input;
mod numbers;
mod options;
mod output;
mod pipe;
mod promise;
mod reader;
mod registry;
mod scan;
mod transfer;
