//! `applyonce apply`, which applies JSON lines.

use std::path::PathBuf;

use crate::error::Result;
use crate::input::Input;
use crate::lines::LineLimit;
use crate::output::{self, Output};
use crate::store::CreatableStore;
use crate::{closing, ingest};

const FORMAT: &str = r#"Each line is one transaction:
  {"origin":"a","log_key":1,"writes":[{"op":"put","table":"t","key":"k","fields":{"n":1}}]}

The ops are put, patch, invalidate, relocate, publish, delete, truncate, forget and erased."#;

/// Apply transactions from JSON lines, each exactly once
///
/// An invalid line stops the command: every line before it is committed, and none after. Correct it
/// and run the same command again; what was already applied is skipped.
#[derive(clap::Args)]
#[command(after_help = FORMAT)]
pub struct Args {
    #[command(flatten)]
    store: CreatableStore,
    /// The files to apply, in order; `-` is standard input
    #[arg(value_name = "FILE", default_value = "-")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    lines: LineLimit,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let inputs: Vec<_> =
            self.files.iter().map(|path| Input::new(path)).collect::<Result<_>>()?;
        let store = self.store.open()?;
        if inputs.iter().any(Input::is_terminal) {
            output::print_message(
                "Reading one transaction per line from the terminal; end with Ctrl-D.",
            );
        }
        let (summary, result) = ingest::apply_inputs(&store, inputs, self.lines.max_line_bytes);
        let finished = closing::finish_write(store, summary, output);
        result?;
        finished
    }
}
