//! The `applyonce` command. Each subcommand is a module of `commands`.
#![warn(clippy::unwrap_used, clippy::expect_used)]

mod closing;
mod commands;
mod error;
mod escape;
mod export;
mod ingest;
mod input;
mod lines;
mod output;
mod partial_file;
mod progress;
mod record;
mod source;
mod store;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use crate::commands::Command;
use crate::error::Error;
use crate::output::Output;

const EXAMPLES: &str = "\
Examples:
  applyonce demo stream                       apply a small sample stream
  applyonce apply data stream.jsonl           apply a file, creating the store
  applyonce dump data                         print the records
  applyonce log data | applyonce apply copy   replicate
  applyonce backup data data.backup           back up
  applyonce cluster init cluster --nodes 3    set up a cluster on this machine
  applyonce serve cluster/n1/node.toml        run one of its nodes";

/// Applies replicated transactions exactly once, in whatever order and however often they arrive.
#[derive(Parser)]
#[command(name = "applyonce", version, after_help = EXAMPLES)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print reports as JSON (records and transactions always are)
    #[arg(long, global = true, display_order = 100)]
    json: bool,
}

fn main() -> ExitCode {
    let Arguments { command, json } =
        Arguments::try_parse().unwrap_or_else(|error| exit_with_usage(&error));
    tracing_subscriber::fmt()
        .with_max_level(tracing::Level::WARN)
        .with_writer(|| progress::Stderr)
        .log_internal_errors(false)
        .with_target(false)
        .init();

    let mut output = Output::new(json);
    let result = command.run(&mut output, Arguments::command);
    let flushed = output.flush();
    match result.and(flushed) {
        Ok(()) | Err(Error::OutputClosed) => ExitCode::SUCCESS,
        Err(Error::StoresDiffer) => ExitCode::FAILURE,
        Err(error) => {
            output::print_message(&format!("error: {error}"));
            ExitCode::from(if matches!(error, Error::DiffFailed(_)) { 2 } else { 1 })
        }
    }
}

/// A usage error quotes the arguments, so it is escaped like any other output.
fn exit_with_usage(error: &clap::Error) -> ! {
    if !error.use_stderr() {
        error.exit();
    }
    // A failure to write to standard error cannot be reported.
    let _ = progress::Stderr.write_all(error.render().to_string().as_bytes());
    std::process::exit(error.exit_code())
}
