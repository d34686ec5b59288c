//! Standard output, and messages on standard error.

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};
use std::ops::RangeInclusive;

use applyonce::{LogKey, Record, json};
use serde::Serialize;

use crate::error::{Error, Result};
use crate::escape::{escape_controls, escape_line_feeds};
use crate::progress;

const BUFFER_BYTES: usize = 64 << 10;
/// Sparse log keys can make millions of intervals, which only `--json` lists in full.
pub const MAX_LISTED_INTERVALS: usize = 20;

/// Buffered standard output. A closed pipe ends the command with [`Error::OutputClosed`].
pub struct Output {
    buffer: Vec<u8>,
    is_json: bool,
    is_terminal: bool,
}

impl Output {
    pub fn new(is_json: bool) -> Self {
        Self { buffer: Vec::new(), is_json, is_terminal: io::stdout().is_terminal() }
    }

    /// Prints the bytes that `write` appends to the buffer, and a line feed.
    pub fn write_line(&mut self, write: impl FnOnce(&mut Vec<u8>)) -> Result {
        write(&mut self.buffer);
        self.end_line()
    }

    /// Prints `record` as a line of JSON.
    pub fn write_record(&mut self, record: &Record) -> Result {
        self.try_write_line(|out| applyonce_server::json::write_record(record, out))
    }

    /// As [`write_line`](Self::write_line), and prints nothing if `write` fails.
    pub fn try_write_line(
        &mut self,
        write: impl FnOnce(&mut Vec<u8>) -> applyonce::Result<()>,
    ) -> Result {
        let line_start = self.buffer.len();
        write(&mut self.buffer).inspect_err(|_| self.buffer.truncate(line_start))?;
        self.end_line()
    }

    /// Writes `bytes` without escaping. The caller has checked that the output is no terminal.
    pub fn write_binary(&mut self, bytes: &[u8]) -> Result {
        self.flush()?;
        let mut stdout = io::stdout().lock();
        stdout.write_all(bytes).and_then(|()| stdout.flush()).map_err(convert_write_error)
    }

    fn end_line(&mut self) -> Result {
        self.buffer.push(b'\n');
        if self.buffer.len() < BUFFER_BYTES { Ok(()) } else { self.flush() }
    }

    /// Prints a command's result: as text, or with `--json` as one object.
    pub fn write_report(&mut self, report: &(impl Serialize + Display)) -> Result {
        let text = if self.is_json {
            serde_json::to_string(report).map_err(|cause| convert_write_error(cause.into()))?
        } else {
            report.to_string()
        };
        self.write_line(|out| out.extend_from_slice(text.trim_end().as_bytes()))
    }

    pub fn flush(&mut self) -> Result {
        let escaped = escape_controls(&self.buffer);
        let mut stdout = io::stdout().lock();
        let mut write = || stdout.write_all(&escaped).and_then(|()| stdout.flush());
        let written = if self.is_terminal { progress::suspend(write) } else { write() };
        self.buffer.clear();
        written.map_err(convert_write_error)
    }
}

fn convert_write_error(cause: io::Error) -> Error {
    match cause.kind() {
        ErrorKind::BrokenPipe => Error::OutputClosed,
        _ => Error::in_file("standard output")(cause),
    }
}

/// Prints a line on standard error.
pub fn print_message(text: &str) {
    // A failure to write to standard error cannot be reported.
    let _ = progress::Stderr.write_all((escape_line_feeds(text) + "\n").as_bytes());
}

/// Formats `table` and `key` as JSON strings, so that neither can contain a line break.
pub fn format_record_key(table: &str, key: &[u8]) -> String {
    let mut text = Vec::new();
    json::write_string(table, &mut text);
    text.push(b' ');
    json::write_key(key, &mut text);
    String::from_utf8_lossy(&text).into_owned()
}

/// Formats `count` with `noun`, as in `1 record` and `2 records`.
pub fn format_count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Formats one interval of an origin's log keys.
pub fn format_log_keys(origin: &str, log_keys: &RangeInclusive<LogKey>) -> String {
    format!("log keys {} to {} of origin {origin:?}", log_keys.start(), log_keys.end())
}
