//! Polling for a condition, with a timeout.

use std::fmt::Debug;
use std::thread;
use std::time::{Duration, Instant};

/// Long enough for an overloaded machine: only a failing test waits for all of it.
const TIMEOUT: Duration = Duration::from_secs(120);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(32);

/// The result of one poll: a `bool`, an `Option` or a `Result`.
pub trait PollResult {
    /// What [`wait_until`] returns.
    type Output;

    /// Returns the output.
    ///
    /// # Errors
    ///
    /// A description of the result, if polling must continue.
    fn into_output(self) -> Result<Self::Output, String>;
}

impl PollResult for bool {
    type Output = ();

    fn into_output(self) -> Result<(), String> {
        if self { Ok(()) } else { Err("false".into()) }
    }
}

impl<T> PollResult for Option<T> {
    type Output = T;

    fn into_output(self) -> Result<T, String> {
        self.ok_or_else(|| "None".into())
    }
}

impl<T, E: Debug> PollResult for Result<T, E> {
    type Output = T;

    fn into_output(self) -> Result<T, String> {
        self.map_err(|error| format!("{error:?}"))
    }
}

/// Calls `poll` until it returns `true`, `Some` or `Ok`, and returns the value inside.
///
/// # Panics
///
/// After two minutes, with `description` and the last result of `poll`.
#[track_caller]
pub fn wait_until<R: PollResult>(description: &str, mut poll: impl FnMut() -> R) -> R::Output {
    let deadline = Instant::now() + TIMEOUT;
    let mut interval = Duration::from_millis(1);
    loop {
        let last_result = match poll().into_output() {
            Ok(output) => return output,
            Err(last_result) => last_result,
        };
        assert!(
            Instant::now() < deadline,
            "timed out waiting until {description}; last result: {last_result}"
        );
        thread::sleep(interval);
        interval = MAX_POLL_INTERVAL.min(interval * 2);
    }
}
