//! Turning lines into batches of encoded transactions.

use std::ops::Range;
use std::sync::mpsc::SyncSender;

use applyonce::{JsonError, Limits, Transaction};

use crate::error::{Error, Result};
use crate::input::Input;
use crate::lines::LineReader;

/// The transactions of the lines that one read completed. They share one buffer, because freeing
/// each on another thread would cost about as much as parsing it.
pub struct Batch {
    encoded: Vec<u8>,
    spans: Vec<Range<usize>>,
    pub lines: Lines,
    pub input_bytes: u64,
}

/// The input and the line number of each transaction in a batch.
pub struct Lines {
    input: String,
    pub numbers: Vec<u64>,
}

impl Batch {
    fn new(input: &Input) -> Self {
        Self {
            encoded: Vec::new(),
            spans: Vec::new(),
            lines: Lines { input: input.to_string(), numbers: Vec::new() },
            input_bytes: 0,
        }
    }

    pub fn list_transactions(&self) -> Vec<&[u8]> {
        self.spans.iter().map(|span| &self.encoded[span.clone()]).collect()
    }

    fn push(&mut self, line_number: u64, line: &str) -> Result {
        let transaction = Transaction::from_json(line).map_err(convert_json_error)?;
        // The store would refuse it too, but only once it had been copied and queued.
        Limits::default().check_size(transaction.as_bytes().len())?;
        let start = self.encoded.len();
        self.encoded.extend_from_slice(transaction.as_bytes());
        self.spans.push(start..self.encoded.len());
        self.lines.numbers.push(line_number);
        Ok(())
    }
}

impl Lines {
    pub fn build_error(&self, line: u64, cause: Error) -> Error {
        Error::Line { input: self.input.clone(), line, cause: cause.into() }
    }
}

/// Sends every transaction before the first invalid line, or until the receiver is dropped. A batch
/// is sent before each read, so a line never waits for the next one.
pub fn send_batches(
    inputs: &[Input],
    max_line_bytes: usize,
    batches: &SyncSender<Batch>,
) -> Result {
    for input in inputs {
        let mut reader = LineReader::open(input, max_line_bytes)?;
        while !reader.has_ended() {
            let mut batch = Batch::new(input);
            let read = reader.read(|line_number, line| batch.push(line_number, line));
            batch.input_bytes = read.as_ref().copied().unwrap_or(0);
            let sent = batches.send(batch);
            read?;
            if sent.is_err() {
                return Ok(());
            }
        }
    }
    Ok(())
}

/// Adds a hint to a syntax error, which is most often caused by JSON that spans lines.
pub fn convert_json_error(error: JsonError) -> Error {
    match error {
        JsonError::Syntax { .. } => Error::NotJsonLines(error),
        other => other.into(),
    }
}
