//! Progress bars. They are drawn on standard error, only if that is a terminal, and are cleared
//! on drop.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::LazyLock;
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use crate::escape::escape_controls;

const TICK_INTERVAL: Duration = Duration::from_millis(100);

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Counts bytes, towards `total_size` if that is known.
pub fn start_byte_counter(total_size: Option<u64>) -> ProgressBar {
    match total_size {
        Some(total_size) => start_bar(
            ProgressBar::new(total_size),
            "{wide_bar} {bytes}/{total_bytes}, {eta} left  {msg}",
        ),
        None => start_bar(ProgressBar::no_length(), "{spinner} {bytes}  {msg}"),
    }
}

/// Shows a count followed by `label`.
pub fn start_counter(label: &'static str) -> ProgressBar {
    start_bar(ProgressBar::no_length().with_message(label), "{spinner} {human_pos} {msg}")
}

/// Counts the lines of a listing that goes to a file. It is hidden for a pipe, whose reader, such
/// as a pager or `apply`, may need the terminal.
pub fn start_line_counter() -> ProgressBar {
    let stdout = io::stdout().as_fd().try_clone_to_owned().map(File::from);
    let metadata = stdout.and_then(|file| file.metadata());
    if !metadata.is_ok_and(|metadata| metadata.is_file()) {
        return ProgressBar::hidden();
    }
    start_bar(ProgressBar::no_length(), "{spinner} {human_pos} lines")
}

/// Shows `label` and the elapsed time, for work that cannot be counted.
pub fn start_spinner(label: &'static str) -> ProgressBar {
    start_bar(ProgressBar::no_length().with_message(label), "{spinner} {msg}, {elapsed}")
}

#[expect(clippy::expect_used, reason = "the templates are constants")]
fn start_bar(bar: ProgressBar, template: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("a valid template");
    let bar = BARS.add(bar.with_style(style).with_finish(ProgressFinish::AndClear));
    if !bar.is_hidden() {
        bar.enable_steady_tick(TICK_INTERVAL);
    }
    bar
}

/// Hides the bars while `print` writes to the terminal.
pub fn suspend<T>(print: impl FnOnce() -> T) -> T {
    BARS.suspend(print)
}

/// Standard error, for text that a bar must not draw over. A write must not split a character.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, text: &[u8]) -> io::Result<usize> {
        suspend(|| io::stderr().write_all(&escape_controls(text))).map(|()| text.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
