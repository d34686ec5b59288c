//! The time limit and interval of polling loops.

use std::time::{Duration, Instant};

use crate::error::{Error, Result};

pub const POLL_INTERVAL: Duration = Duration::from_millis(15);

/// The time limit of one polling loop.
pub struct Deadline {
    start: Instant,
    timeout: Duration,
}

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout }
    }

    /// Sleeps for [`POLL_INTERVAL`], or fails the check with `message` if the deadline has passed.
    pub async fn wait_or_fail(&self, message: impl ToString) -> Result {
        if self.start.elapsed() >= self.timeout {
            return Err(Error::CheckFailed(message.to_string()));
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        Ok(())
    }
}
