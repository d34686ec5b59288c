//! `applyonce log`, which prints the log.

use applyonce::{Position, Store};
use applyonce_server::json::write_logged;
use applyonce_server::outcomes::OutcomeFilter;
use clap::value_parser;

use crate::error::{Error, Result};
use crate::output::{self, Output};
use crate::progress;
use crate::store::ExistingStore;

/// Print every logged transaction as a JSON line, in this store's order
///
/// The lines are what `apply` reads, so `applyonce log A | applyonce apply B` replicates. After
/// pruning, an import or an install the log is incomplete, and the command warns of that.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: ExistingStore,
    /// Start at this position, and fail unless the log holds every change from there on
    #[arg(long, value_name = "POSITION", value_parser = value_parser!(u64).range(1..))]
    from: Option<u64>,
    /// Print only the writes with these outcomes, such as `rejected,superseded`, in the form of
    /// `history`, which `apply` does not read
    #[arg(long, value_name = "NAMES")]
    outcome: Option<OutcomeFilter>,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let store = self.store.open()?;
        let feed = if let Some(from) = self.from {
            store.read_log_from(check_position(&store, from)?)
        } else {
            warn_if_incomplete(&store);
            store.read_log()
        };
        for logged in progress::start_line_counter().wrap_iter(feed) {
            let logged = logged?;
            let Some(filter) = &self.outcome else {
                output.write_line(|out| logged.write_json(out))?;
                continue;
            };
            if let Some(selected) = filter.select_writes(&logged) {
                output.write_line(|out| write_logged(&selected, out))?;
            }
        }
        Ok(())
    }
}

/// Rejects a position past the log's end, from which a reader would skip transactions.
pub fn check_position(store: &Store, position: u64) -> Result<Position> {
    let position = Position(position);
    let next = store.subscribe().position();
    if position > next { Err(Error::PositionPastEnd { position, next }) } else { Ok(position) }
}

pub fn warn_if_incomplete(store: &Store) {
    if let Some(Err(applyonce::Error::NeedsSnapshot { first })) = store.read_log_from_start().next()
    {
        output::print_message(&format!(
            "warning: the log lacks changes from before position {first}, which were pruned, lost, \
             imported or installed; `applyonce snapshot` copies the whole store"
        ));
    }
}
