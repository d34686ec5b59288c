//! `applyonce import`, which loads data without logging it.

mod line;
mod mark;
mod plain;

use std::fmt;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use applyonce::{Import, Limits, LogKey, Origin, Transaction};
use serde::Serialize;

use self::line::RecordStamp;
use self::mark::Mark;
use self::plain::{PlainExport, PlainOptions};
use crate::error::{Error, Result};
use crate::input::Input;
use crate::lines::{LineLimit, LineReader};
use crate::output::{Output, format_count, print_message};
use crate::store::CreatableStore;
use crate::{closing, progress};

/// The name under which the store saves the progress, separately from the host's imports.
const IMPORT_NAME: &str = "command line";
const INPUT_MISMATCH: &str = "the input or its stamp differs from that of an unfinished import; \
                               repeat that, or start from the first line with --restart";

/// Load existing data without logging it
///
/// Each line is a record as `dump` prints it, or a transaction without patch, publish or truncate.
/// With --table and --key, each line is a plain JSON object, as `mongoexport` and PostgreSQL's
/// `row_to_json` write them. Records merge with the store's by their stamps. After a kill or an
/// invalid line, run the same command again: it resumes from its last save.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    store: CreatableStore,
    /// The file to import; `-` is standard input
    #[arg(default_value = "-")]
    file: PathBuf,
    #[command(flatten)]
    plain: PlainOptions,
    #[command(flatten)]
    stamp: RecordStamp,
    /// Log keys that the data already reflects, which become duplicates once the import is
    /// complete: `paris=70` is 1 to 70, and `paris=75-80` is a range. Repeat it for more
    #[arg(long, value_name = "ORIGIN=KEYS", value_parser = parse_received)]
    received: Vec<(Origin, RangeInclusive<LogKey>)>,
    /// Start from the first line even if an import is unfinished; its records are kept
    #[arg(long)]
    restart: bool,
    #[command(flatten)]
    lines: LineLimit,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let input = Input::new(&self.file)?;
        self.plain.check_table()?;
        let store = self.store.open()?;
        let import = store.import(IMPORT_NAME)?;
        let saved = match import.resume_from()? {
            Some(bytes) if !self.restart => {
                Mark::decode(&bytes).ok_or(Error::Message(INPUT_MISMATCH))?
            }
            _ => Mark::default(),
        };
        let mut run = ImportRun { import, saved, reached: Mark::default() };

        let mut plain = PlainExport::new(&store, &self.plain, &self.stamp)?;
        let reader = LineReader::open(&input, self.lines.max_line_bytes)?;
        let read = reader.read_all(|line_number, line| match &mut plain {
            Some(plain) => run.add(&plain.parse(line_number, line)?),
            None => run.add(&self.stamp.parse(line_number, line)?),
        });
        let report = Report {
            imported: run.reached.line_count.saturating_sub(saved.line_count),
            resumed_after: saved.line_count,
        };
        let spinner = progress::start_spinner("saving");
        match read {
            Ok(()) if run.reached.line_count < saved.line_count => {
                return Err(Error::Message(INPUT_MISMATCH));
            }
            Ok(()) => run
                .import
                .finish(&self.received.into_iter().collect())
                .map_err(Error::ImportBatch)?,
            Err(error) if report.imported == 0 => return Err(error),
            Err(error) => {
                run.import.flush().map_err(Error::ImportBatch)?;
                // The invalid line's error takes precedence over a failure to close or to print.
                let _ = closing::finish_write(store, report, output);
                return Err(error);
            }
        }
        let discarded_count = plain.map_or(Ok(0), |plain| plain.count_discarded_lines())?;
        drop(spinner);
        if discarded_count > 0 {
            print_message(&format!(
                "warning: the table lacks at least {} of the input: the --key member is not \
                 unique, or the store has records that only a higher --version replaces",
                format_count(discarded_count, "line")
            ));
        }
        closing::finish_write(store, report, output)
    }
}

struct ImportRun {
    import: Import,
    /// The progress that an earlier run saved.
    saved: Mark,
    reached: Mark,
}

impl ImportRun {
    fn add(&mut self, transaction: &Transaction) -> Result {
        let next = self.reached.advance(transaction);
        if next.line_count > self.saved.line_count {
            self.import.add(transaction).map_err(|error| match error {
                applyonce::Error::Invalid(_) | applyonce::Error::NotImportable(_) => error.into(),
                other => Error::ImportBatch(other),
            })?;
            self.import.mark(&next.encode());
        } else if next.line_count == self.saved.line_count && next != self.saved {
            return Err(Error::Message(INPUT_MISMATCH));
        }
        self.reached = next;
        Ok(())
    }
}

fn parse_received(text: &str) -> Result<(Origin, RangeInclusive<LogKey>)> {
    let malformed = || {
        Error::Message("expected ORIGIN=LAST or ORIGIN=FIRST-LAST, with 1 <= FIRST <= LAST < 2^63")
    };
    let (origin, keys) = text.rsplit_once('=').ok_or_else(malformed)?;
    Limits::check_name("origin", origin)?;
    let (first, last) = keys.split_once('-').unwrap_or(("1", keys));
    match (first.parse(), last.parse()) {
        (Ok(first @ 1..), Ok(last @ ..=Limits::HIGHEST_NUMBER)) if first <= last => {
            Ok((origin.into(), LogKey(first)..=LogKey(last)))
        }
        _ => Err(malformed()),
    }
}

#[derive(Serialize)]
struct Report {
    imported: u64,
    /// The lines that an earlier run had saved.
    resumed_after: u64,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} imported", format_count(self.imported, "line"))?;
        if self.resumed_after > 0 {
            write!(f, ", after {} from an earlier run", self.resumed_after)?;
        }
        Ok(())
    }
}
