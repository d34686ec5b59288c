//! `applyonce completions`, which prints a completion script.

use clap_complete::Shell;

use crate::error::Result;
use crate::output::Output;

/// Print a shell completion script
///
/// For bash: source <(applyonce completions bash)
#[derive(clap::Args)]
pub struct Args {
    /// The shell
    shell: Shell,
}

impl Args {
    pub fn run(self, output: &mut Output, mut parser: clap::Command) -> Result {
        output.write_line(|out| {
            clap_complete::generate(self.shell, &mut parser, "applyonce", out);
        })
    }
}
