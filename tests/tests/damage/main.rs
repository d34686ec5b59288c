//! Corrupt files and newer formats: what `open` detects, what `verify` reports, and what a repair
//! recovers.

mod crashes;
mod every_byte;
mod fixtures;
mod newer_formats;
mod repair;
mod store_fixture;
mod verify;
