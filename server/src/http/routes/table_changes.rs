//! A table's change feed as server-sent events, and its cursors.

use std::convert::Infallible;
use std::sync::Arc;

use applyonce::Store;
use applyonce::changes::{ChangeFeed, ChangePosition, ChangeQuery};
use applyonce::integration::CommitWatcher;
use axum::body::{Body, Bytes};
use axum::response::IntoResponse;
use futures_util::stream;
use hyper::header::CACHE_CONTROL;
use hyper::{HeaderMap, StatusCode, Uri};
use serde_json::json;
use tokio::time::{Instant, sleep_until};

use crate::http::app::{App, State, VERIFY_ERASURE};
use crate::http::error::{ApiError, Result};
use crate::http::response;
use crate::http::target::{self, Query};
use crate::json::write_change_batch;

pub async fn stream_changes(app: State, uri: Uri, headers: HeaderMap) -> Result {
    let query = Query::parse(&uri, &["prefix", "from", "cursor", "follow", VERIFY_ERASURE])?;
    let table = target::parse_table(&uri)?;
    let start = Start::parse(&query, &headers)?;
    let follows = query.get_bytes("follow").is_none() || query.get_flag("follow")?;
    app.admit_read(&query).await?;

    let store = app.mesh.store();
    let commits = store.watch_commits();
    let changes =
        store.changes().table(&table).prefix(query.get_bytes("prefix").unwrap_or_default());
    let selection = changes.clone();
    let (position, end) = app
        .with_store(move |_| {
            Ok((start.open(&selection)?.position(), selection.subscribe()?.position()))
        })
        .await?;
    let end = (!follows).then_some(end);
    let events =
        EventStream { app: app.0, query, changes, commits, position, end, step: Step::Begin };
    let chunks = stream::unfold(events, async |mut events| {
        let chunk = events.read_chunk().await?;
        Some((Ok::<_, Infallible>(chunk), events))
    });
    let response =
        response::with_type(StatusCode::OK, "text/event-stream", Body::from_stream(chunks));
    Ok(([(CACHE_CONTROL, "no-store")], response).into_response())
}

enum Start {
    Now,
    Oldest,
    Position(ChangePosition),
    Cursor(String),
}

impl Start {
    /// A reconnecting client repeats its URL, so `Last-Event-ID` overrides the parameters.
    fn parse(query: &Query, headers: &HeaderMap) -> Result<Self> {
        if let Some(id) = headers.get("last-event-id").filter(|id| !id.is_empty()) {
            return parse_position("Last-Event-ID", id.as_bytes()).map(Self::Position);
        }
        match (query.get_bytes("from"), query.get_text("cursor")?) {
            (None, None) => Ok(Self::Now),
            (None, Some(name)) => Ok(Self::Cursor(name)),
            (Some(b"oldest"), None) => Ok(Self::Oldest),
            (Some(text), None) => parse_position("from", text).map(Self::Position),
            (Some(_), Some(_)) => Err(ApiError::invalid("from and cursor exclude each other")),
        }
    }

    fn open(self, changes: &ChangeQuery) -> Result<ChangeFeed> {
        match self {
            Self::Now => Ok(changes.subscribe()?),
            Self::Oldest => Ok(changes.read_retained()?),
            Self::Position(position) => Ok(changes.read_from(position)?),
            Self::Cursor(name) => changes.resume_cursor(&name)?.ok_or_else(build_no_cursor_error),
        }
    }
}

fn parse_position(name: &str, text: &[u8]) -> Result<ChangePosition> {
    let parsed = String::from_utf8_lossy(text).parse();
    parsed.map_err(|cause| ApiError::invalid(format_args!("{name} is {cause}")))
}

fn build_no_cursor_error() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "no_cursor", "there is no such change cursor")
}

/// One subscriber. It reads only when the connection can take more, and while it waits it holds no
/// thread and no part of the response budget.
struct EventStream {
    app: Arc<App>,
    query: Query,
    changes: ChangeQuery,
    commits: CommitWatcher,
    position: ChangePosition,
    /// Where a stream that does not follow ends.
    end: Option<ChangePosition>,
    step: Step,
}

enum Step {
    Begin,
    Read,
    Done,
}

impl EventStream {
    async fn read_chunk(&mut self) -> Option<Bytes> {
        match std::mem::replace(&mut self.step, Step::Read) {
            Step::Begin => Some(self.format_position_event("position")),
            Step::Read => self.read_events().await.unwrap_or_else(|error| {
                self.step = Step::Done;
                Some(format!("event: error\ndata: {}\n\n", json!(error)).into())
            }),
            Step::Done => None,
        }
    }

    /// Returns `None` when the node shuts down.
    async fn read_events(&mut self) -> Result<Option<Bytes>> {
        let keep_alive_at = Instant::now() + self.app.request_timeout;
        while !*self.app.is_stopping.borrow() {
            if self.end.is_some_and(|end| self.position >= end) {
                self.step = Step::Done;
                return Ok(Some(self.format_position_event("end")));
            }
            self.app.admit_read(&self.query).await?;
            let changes = self.changes.clone();
            let from = self.position;
            let render = move |_: &Store, page_bytes| render_events(&changes, from, page_bytes);
            let (text, (position, has_events)) = self.app.render(render).await?;
            self.position = position;
            if has_events {
                return Ok(Some(text));
            }
            if self.end.is_some_and(|end| self.position >= end) {
                continue;
            }
            tokio::select! {
                biased;
                () = self.app.wait_for_shutdown() => {}
                () = sleep_until(keep_alive_at) => return Ok(Some(self.format_position_event("position"))),
                result = self.commits.wait_for_commit() => result?,
            }
        }
        Ok(None)
    }

    fn format_position_event(&self, name: &str) -> Bytes {
        let position = self.position;
        format!("event: {name}\nid: {position}\ndata: {}\n\n", json!({ "position": position }))
            .into()
    }
}

/// Returns the text, the position after it, and whether it has any event.
fn render_events(
    changes: &ChangeQuery,
    from: ChangePosition,
    page_bytes: usize,
) -> applyonce::Result<(Vec<u8>, (ChangePosition, bool))> {
    let mut feed = changes.read_from(from)?;
    let mut text = Vec::new();
    while text.len() < page_bytes
        && let Some(batch) = feed.next().transpose()?
    {
        text.extend(format!("event: changes\nid: {}\ndata: ", batch.position).bytes());
        write_change_batch(&batch, &mut text)?;
        text.extend(b"\n\n");
    }
    // The budget appends a line feed.
    let has_events = text.pop().is_some();
    Ok((text, (feed.position(), has_events)))
}

pub async fn put_cursor(app: State, uri: Uri) -> Result {
    let name = target::parse_name(&uri)?;
    let query = Query::parse(&uri, &["position"])?;
    let position = parse_position("position", query.get_bytes("position").unwrap_or_default())?;
    app.check_not_removed()?;
    let body = json!({ "cursor": name, "position": position });
    app.with_store(move |store| Ok(store.save_change_cursor(&name, position)?)).await?;
    Ok(response::ok(&body))
}

pub async fn delete_cursor(app: State, uri: Uri) -> Result {
    let name = target::parse_name(&uri)?;
    Query::parse(&uri, &[])?;
    app.check_not_removed()?;
    let body = json!({ "cursor": name, "position": null });
    let existed = app.with_store(move |store| Ok(store.remove_change_cursor(&name)?)).await?;
    if existed { Ok(response::ok(&body)) } else { Err(build_no_cursor_error()) }
}
