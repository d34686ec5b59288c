//! Long polling of the log, for the node's route and the delegates'.

use std::time::Duration;

use applyonce::Position;
use axum::body::Bytes;
use hyper::StatusCode;
use tokio::time::{Instant, sleep_until};

use super::app::{App, VERIFY_ERASURE};
use super::error::{ApiError, Result};
use super::response;
use super::target::Query;

/// The query parameters that [`poll_changes`] reads.
pub const POLL_PARAMETERS: [&str; 4] = ["from", "limit", "wait_ms", VERIFY_ERASURE];
const MAX_WAIT_MS: u64 = 60_000;

/// Where a page of changes ends.
pub struct PageEnd {
    pub has_changes: bool,
    /// The position at which the next page begins.
    pub next: Position,
}

/// Calls `read_page` with a start position and an item limit until a page has changes, `wait_ms`
/// has elapsed or the node shuts down, and responds with the last page.
pub async fn poll_changes<F: Future<Output = Result<(Bytes, PageEnd)>>>(
    app: &App,
    query: &Query,
    read_page: impl Fn(Position, usize) -> F,
) -> Result {
    let limit = query.get_limit()?;
    let deadline = parse_deadline(query)?;
    let mut from = query.get_number("from")?.map(|from| Position(from.max(1)));
    // Created before the first read, so that a commit after a read ends the wait below.
    let mut commits = app.mesh.store().watch_commits();
    loop {
        app.admit_read(query).await?;
        let end = app.mesh.store().subscribe().position();
        let start = from.unwrap_or(end);
        // `read_page` authorizes a delegate, so it precedes the check, which reveals `end`.
        let (body, PageEnd { has_changes, next }) = read_page(start, limit).await?;
        check_start(start, end)?;
        if has_changes || Instant::now() >= deadline || *app.is_stopping.borrow() {
            return Ok(response::from_rendered(body));
        }
        from = Some(next);
        if next >= end {
            tokio::select! {
                _ = commits.wait_for_commit() => {}
                () = sleep_until(deadline) => {}
                () = app.wait_for_shutdown() => {}
            }
        }
    }
}

fn parse_deadline(query: &Query) -> Result<Instant> {
    let wait_ms = query.get_number("wait_ms")?.unwrap_or(0);
    if wait_ms > MAX_WAIT_MS {
        return Err(ApiError::invalid(format_args!("wait_ms must be at most {MAX_WAIT_MS}")));
    }
    Ok(Instant::now() + Duration::from_millis(wait_ms))
}

fn check_start(start: Position, end: Position) -> Result<()> {
    if start > end {
        let message =
            format!("position {start} is past the end of the log, whose next position is {end}");
        return Err(ApiError::new(StatusCode::GONE, "needs_snapshot", message));
    }
    Ok(())
}
