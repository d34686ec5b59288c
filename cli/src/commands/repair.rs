//! `applyonce repair`, which plans and executes a repair of the log.

use std::fmt;

use applyonce::{Loss, RepairPlan, Store};
use applyonce_server::store::add_path_context;
use serde::Serialize;

use crate::error::{Error, Result};
use crate::output::{self, Output, format_count};
use crate::progress;
use crate::store::ExistingStore;

/// Show what must be dropped from a damaged log; with --yes, drop it
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: ExistingStore,
    /// Execute the plan. It cannot be undone, so copy the store's directory first
    #[arg(long)]
    yes: bool,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let bar = progress::start_counter("log entries read");
        let path = self.store.path();
        let planned = Store::builder(path).plan_repair(|entry_count| bar.set_position(entry_count));
        let repair = add_path_context(path, planned)?;
        drop(bar);
        match output.write_report(&Report(repair.plan())).and_then(|()| output.flush()) {
            Ok(()) | Err(Error::OutputClosed) => {}
            Err(error) => return Err(error),
        }
        if repair.plan().losses.is_empty() {
            return Ok(());
        }
        if !self.yes {
            return Err(Error::Message("nothing has been changed; --yes executes this plan"));
        }
        let bar = progress::start_counter("log segments rewritten");
        repair.apply_with_progress(|segments| bar.set_position(segments))?;
        drop(bar);
        output::print_message("repaired");
        Ok(())
    }
}

#[derive(Serialize)]
struct Report<'a>(&'a RepairPlan);

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let plan = self.0;
        if plan.losses.is_empty() {
            return f.write_str("the log is intact; there is nothing to repair");
        }
        plan.losses.iter().try_for_each(|loss| write_loss(f, loss))?;
        writeln!(f, "\nThe engine holds everything up to position {}.", plan.checkpoint)?;
        let Some(first) = plan.effects_lost_from else {
            return writeln!(f, "No record changes. Readers of a lost position need a snapshot.");
        };
        writeln!(
            f,
            "What is lost from position {first} on has no effect until it is delivered again.\n\
             That includes any forget, whose record can be read again until then.\n\
             Readers of a lost position need a snapshot. Fenced shards close, as after a restore.\n\
             Kept after it: {}.",
            format_count(plan.later_transactions, "transaction")
        )?;
        if plan.later_entries_revised > 0 {
            writeln!(
                f,
                "Dropped after it, from {} of the store's own entries: hook rows, cached bodies,\n\
                 advances of the horizon, collection, and the times of forgets and purges.",
                plan.later_entries_revised
            )?;
        }
        plan.rebuilt_hooks.iter().try_for_each(|hook| {
            writeln!(f, "The rows of hook {hook:?} are dropped; its program rebuilds them at open.")
        })
    }
}

fn write_loss(f: &mut fmt::Formatter, loss: &Loss) -> fmt::Result {
    writeln!(f, "{loss}")?;
    let mut intervals = loss.transactions.iter();
    for (origin, keys) in intervals.by_ref().take(output::MAX_LISTED_INTERVALS) {
        writeln!(f, "  it held {}", output::format_log_keys(origin, &keys))?;
    }
    match intervals.count() {
        0 => Ok(()),
        remaining => writeln!(f, "  and {remaining} more, which --json lists"),
    }
}
