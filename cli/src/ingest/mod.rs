//! Applying JSON lines in a pipeline: parsing, committing and syncing each have a thread.

mod parse;
mod summary;

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use applyonce::{Outcome, Store, Unsynced};
use indicatif::ProgressBar;

pub use self::parse::convert_json_error;
use self::parse::{Batch, Lines};
pub use self::summary::Summary;
use crate::error::Result;
use crate::input::Input;
use crate::progress;

/// The maximum number of batches that are parsed but not committed.
const MAX_PARSED_BATCHES: usize = 2;
/// The maximum number of batches that are committed but not synced.
const MAX_UNSYNCED_BATCHES: usize = 32;
/// After this long without input, the results of all pending batches are collected.
const IDLE_TIMEOUT: Duration = Duration::from_millis(50);

/// Applies the inputs in order, up to the first invalid line. The summary counts durable commits.
pub fn apply_inputs(store: &Store, inputs: Vec<Input>, max_line_bytes: usize) -> (Summary, Result) {
    let bar = progress::start_byte_counter(inputs.iter().map(Input::size_bytes).sum());
    let (sender, batches) = mpsc::sync_channel(MAX_PARSED_BATCHES);
    // Not joined after a failure, since it may be blocked on its input indefinitely.
    let parser = thread::spawn(move || parse::send_batches(&inputs, max_line_bytes, &sender));

    let mut pipeline =
        Pipeline { store, unsynced: VecDeque::new(), summary: Summary::default(), bar };
    let mut result = pipeline.commit_all(&batches);
    if result.is_ok() {
        result = parser.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    }
    (pipeline.summary, result)
}

struct Pipeline<'a> {
    store: &'a Store,
    unsynced: VecDeque<(Unsynced<Vec<applyonce::Result<Outcome>>>, Lines)>,
    summary: Summary,
    bar: ProgressBar,
}

impl Pipeline<'_> {
    fn commit_all(&mut self, batches: &Receiver<Batch>) -> Result {
        loop {
            match batches.recv_timeout(IDLE_TIMEOUT) {
                Ok(batch) => self.commit(batch)?,
                Err(RecvTimeoutError::Timeout) => self.collect_results(0)?,
                Err(RecvTimeoutError::Disconnected) => return self.collect_results(0),
            }
        }
    }

    fn commit(&mut self, batch: Batch) -> Result {
        self.collect_results(MAX_UNSYNCED_BATCHES)?;
        let (pending, has_failed) = self.store.submit_until_error(&batch.list_transactions());
        self.bar.inc(batch.input_bytes);
        self.unsynced.push_back((pending, batch.lines));
        if has_failed { self.collect_results(0) } else { Ok(()) }
    }

    /// Counts the results that are ready, and waits until at most `max_pending` batches are unsynced.
    fn collect_results(&mut self, max_pending: usize) -> Result {
        loop {
            let must_wait = self.unsynced.len() > max_pending;
            let oldest = self.unsynced.pop_front_if(|(pending, _)| must_wait || pending.is_ready());
            let Some((pending, lines)) = oldest else { return Ok(()) };
            for (result, &line) in pending.wait().into_iter().zip(&lines.numbers) {
                let outcome = result.map_err(|cause| lines.build_error(line, cause.into()))?;
                self.summary.count(&outcome);
            }
            self.bar.set_message(format!("{} applied", self.summary.applied));
        }
    }
}
