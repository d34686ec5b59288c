//! Keeps a store equal to a PostgreSQL publication. docs/postgres.md is the manual.
//!
//! A session [checks](rollback) that the server still has the store's history, [copies](copy) the
//! tables that are missing or outdated, and then [follows](follow) the slot. A
//! [transient](retry) error or a changed table starts the next session.
#![warn(clippy::unwrap_used, clippy::expect_used)]

mod changes;
mod commit;
mod connection;
mod copy;
mod error;
mod follow;
mod libpq;
mod retry;
mod rollback;
mod server;
mod snapshot;
mod state;
mod table;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use applyonce::{Limits, Store, Versions};
use clap::Parser;

use crate::connection::Upstream;
use crate::error::Result;
use crate::follow::SessionEnd;
use crate::server::Server;
use crate::state::State;

const MIN_RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(10);

/// Copies a PostgreSQL publication into a store, and follows its changes.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The store's directory, which is created if it is missing
    store: PathBuf,
    #[command(flatten)]
    upstream: Upstream,
    /// The engine of a new store; an existing store keeps its own [default: lmdb]
    #[arg(long)]
    engine: Option<Engine>,
    /// Exit once the store has all that the server had flushed at the start
    #[arg(long)]
    once: bool,
    /// Replace the slot, and copy every table again
    #[arg(long)]
    recopy: bool,
    /// The maximum size of a transaction, in MiB
    #[arg(long, value_name = "MIB", default_value_t = 256, value_parser = 1..=1024)]
    transaction_mib: i64,
    /// The maximum size of a value, in MiB
    #[arg(long, value_name = "MIB", default_value_t = 64, value_parser = 1..=1024)]
    value_mib: i64,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Engine {
    Lmdb,
    #[cfg(feature = "rocksdb")]
    Rocksdb,
}

impl Arguments {
    fn open_store(&self) -> Result<Store> {
        let limits = Limits {
            value_bytes: (self.value_mib as usize) << 20,
            transaction_bytes: (self.transaction_mib as usize) << 20,
        };
        let builder =
            Store::builder(&self.store).follower().versions(Versions::Sequence).limits(limits);
        let builder = match self.engine {
            None => builder,
            Some(Engine::Lmdb) => builder.engine(applyonce::Lmdb::default()),
            #[cfg(feature = "rocksdb")]
            Some(Engine::Rocksdb) => builder.engine(applyonce::RocksDb::default()),
        };
        Ok(builder.open()?)
    }
}

fn main() -> ExitCode {
    match run_follower(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            log_line(&format!("error: {error}"));
            ExitCode::FAILURE
        }
    }
}

fn run_follower(arguments: Arguments) -> Result {
    // The first connection is never retried, so that a wrong host or port is reported.
    let mut server = Server::connect(&arguments.upstream)?;
    let store = arguments.open_store()?;
    if arguments.recopy {
        // Validate the publication and slot names before invalidating the copies.
        server.read_catalog()?;
        server.read_slot_lsn()?;
        State::reset(&store, &server)?;
    }
    let stop_lsn = arguments.once.then_some(server.flush_lsn);
    drop(server);

    let mut retry_delay = MIN_RETRY_DELAY;
    loop {
        let started_at = Instant::now();
        match run_session(&store, &arguments.upstream, stop_lsn) {
            Ok(SessionEnd::StopLsnReached) => return Ok(store.close()?),
            Ok(SessionEnd::TablesChanged) => {}
            Err(error) if retry::is_transient(&error) => {
                log_line(&format!("warning: {error}; retrying"));
                if started_at.elapsed() > MAX_RETRY_DELAY {
                    retry_delay = MIN_RETRY_DELAY;
                } else {
                    retry_delay = MAX_RETRY_DELAY.min(retry_delay * 2);
                }
                std::thread::sleep(retry_delay);
            }
            Err(error) => return Err(error),
        }
    }
}

fn run_session(store: &Store, upstream: &Upstream, stop_lsn: Option<u64>) -> Result<SessionEnd> {
    let mut server = Server::connect(upstream)?;
    let catalog = server.read_catalog()?;
    let mut state = State::attach_slot(store, &mut server)?;
    rollback::check_history(store, &mut server, &mut state)?;
    copy::refresh_tables(store, &mut server, &mut state, catalog)?;
    follow::follow_slot(store, server, state, stop_lsn)
}

/// Prints one line to stderr. Identifiers can contain control characters, so those are escaped.
fn log_line(text: &str) {
    let mut line = String::new();
    for character in text.chars() {
        match character {
            '\n' | '\t' => line.push(' '),
            _ if character.is_control() => line.extend(character.escape_default()),
            _ => line.push(character),
        }
    }
    // A closed stderr must not stop replication.
    let _ = writeln!(io::stderr(), "{line}");
}
