//! Reading UTF-8 text line by line, with a limit on the length of a line.

use std::io::{BufRead, BufReader, Read};
use std::mem;

use crate::error::{Error, Result};
use crate::input::Input;
use crate::progress;

const READ_BYTES: usize = 256 << 10;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// The maximum length of a JSON line.
#[derive(clap::Args)]
pub struct LineLimit {
    /// The maximum length of a line
    #[arg(long, value_name = "BYTES", default_value_t = 512 << 20)]
    pub max_line_bytes: usize,
}

/// Yields each line that is not blank, with its number, and without its LF or CRLF or a leading
/// byte-order mark. Errors name the input and the line.
pub struct LineReader<'a> {
    input: &'a Input,
    reader: BufReader<Box<dyn Read>>,
    splitter: Splitter,
    has_ended: bool,
}

impl<'a> LineReader<'a> {
    pub fn open(input: &'a Input, max_line_bytes: usize) -> Result<Self> {
        let source = input.open().map_err(Error::in_file(input))?;
        Ok(Self {
            input,
            reader: BufReader::with_capacity(READ_BYTES, source),
            splitter: Splitter { partial_line: Vec::new(), line_number: 1, max_line_bytes },
            has_ended: false,
        })
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Reads once, visits the lines that this completes, and returns the number of bytes read.
    pub fn read(&mut self, visit: impl FnMut(u64, &str) -> Result) -> Result<u64> {
        let bytes = self.reader.fill_buf().map_err(Error::in_file(self.input))?;
        let byte_count = bytes.len();
        self.has_ended = byte_count == 0;
        // The end of the input terminates the last line.
        let bytes = if self.has_ended { b"\n" } else { bytes };
        self.splitter.feed(bytes, visit).map_err(|cause| Error::Line {
            input: self.input.to_string(),
            line: self.splitter.line_number,
            cause: cause.into(),
        })?;
        self.reader.consume(byte_count);
        Ok(byte_count as u64)
    }

    /// Visits every line, with a progress bar.
    pub fn read_all(mut self, mut visit: impl FnMut(u64, &str) -> Result) -> Result {
        let bar = (!self.input.is_terminal())
            .then(|| progress::start_byte_counter(self.input.size_bytes()));
        while !self.has_ended {
            let byte_count = self.read(&mut visit)?;
            if let Some(bar) = &bar {
                bar.inc(byte_count);
            }
        }
        Ok(())
    }
}

struct Splitter {
    /// The start of the current line, from earlier reads.
    partial_line: Vec<u8>,
    line_number: u64,
    max_line_bytes: usize,
}

impl Splitter {
    fn feed(&mut self, mut bytes: &[u8], mut visit: impl FnMut(u64, &str) -> Result) -> Result {
        loop {
            let end = memchr::memchr(b'\n', bytes);
            let part = &bytes[..end.unwrap_or(bytes.len())];
            if self.partial_line.len() + part.len() > self.max_line_bytes {
                return Err(Error::LineTooLong(self.max_line_bytes));
            }
            if end.is_some() && self.partial_line.is_empty() {
                visit_text(self.line_number, part, &mut visit)?;
            } else {
                self.partial_line.extend_from_slice(part);
                if end.is_none() {
                    return Ok(());
                }
                visit_text(self.line_number, &mem::take(&mut self.partial_line), &mut visit)?;
            }
            self.line_number += 1;
            bytes = &bytes[part.len() + 1..];
        }
    }
}

fn visit_text(line_number: u64, line: &[u8], visit: impl FnOnce(u64, &str) -> Result) -> Result {
    let mut text = str::from_utf8(line.strip_suffix(b"\r").unwrap_or(line))?;
    if line_number == 1 {
        text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
    }
    if text.trim_ascii_start().is_empty() { Ok(()) } else { visit(line_number, text) }
}
