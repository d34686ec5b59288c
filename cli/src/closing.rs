//! Maintaining and closing a store after a command has written to it.

use std::fmt;

use applyonce::Store;
use serde::Serialize;

use crate::error::Result;
use crate::output::{self, Output, format_count};
use crate::progress;

/// The report of a command that wrote, with the number of forgets that are not yet purged.
#[derive(Serialize)]
struct ClosingReport<R> {
    #[serde(flatten)]
    report: R,
    pending_forgets: u64,
}

impl<R: fmt::Display> fmt::Display for ClosingReport<R> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "{}", self.report.to_string().trim_end())?;
        if self.pending_forgets > 0 {
            let forgets = format_count(self.pending_forgets, "forget");
            write!(f, "{forgets} not yet erased from disk; run `applyonce purge` to erase now")?;
        }
        Ok(())
    }
}

/// Runs the maintenance that is due, since a short command exits before background maintenance
/// starts. A failure is only a warning, because the command's own writes are durable.
pub fn run_maintenance(store: &Store) {
    let _spinner = progress::start_spinner("maintaining the store");
    if let Err(error) = store.maintain() {
        output::print_message(&format!(
            "warning: maintenance failed, and the next write retries: {error}"
        ));
    }
}

/// Calls [`run_maintenance`] and then [`close_and_report`].
pub fn finish_write(
    store: Store,
    report: impl Serialize + fmt::Display,
    output: &mut Output,
) -> Result {
    run_maintenance(&store);
    close_and_report(store, report, output)
}

/// Closes the store and prints `report`, which is valid even if closing fails.
pub fn close_and_report(
    store: Store,
    report: impl Serialize + fmt::Display,
    output: &mut Output,
) -> Result {
    let pending_forgets = count_pending_forgets(&store)?;
    let _spinner = progress::start_spinner("closing the store");
    let closed = store.close();
    let printed = output.write_report(&ClosingReport { report, pending_forgets });
    closed?;
    printed
}

fn count_pending_forgets(store: &Store) -> Result<u64> {
    loop {
        let forgets = store.view().pending_forgets();
        match forgets.and_then(|forgets| forgets.map(|forget| forget.map(|_| 1)).sum()) {
            // A background purge has invalidated the view, so retry.
            Err(applyonce::Error::Engine(applyonce::engine::Error::ViewExpired)) => {}
            count => return Ok(count?),
        }
    }
}
