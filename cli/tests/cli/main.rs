//! The `applyonce` binary as a user runs it, on each engine.

mod backups;
mod changes;
mod chaos;
mod cluster;
mod completions;
mod demo;
mod diff;
mod escaping;
mod fields;
mod forget;
mod import;
mod indexes;
mod inputs;
mod invalid_lines;
mod limits;
mod maintenance;
mod permissions;
mod pipes;
mod plain_import;
mod records;
mod repair;
mod residency;
mod shell;
mod stores;
mod tables;
mod versions;
