//! Pages of this node's log.

use applyonce::{Logged, Position, Store};
use hyper::Uri;
use serde_json::json;

use crate::api::is_reserved;
use crate::http::app::State;
use crate::http::error::{ApiError, Result};
use crate::http::long_poll::{POLL_PARAMETERS, PageEnd, poll_changes};
use crate::http::page::Page;
use crate::http::target::Query;
use crate::json::write_logged;
use crate::outcomes::OutcomeFilter;

pub async fn get_changes(app: State, uri: Uri) -> Result {
    let query = Query::parse(&uri, &[&POLL_PARAMETERS[..], &["outcome"]].concat())?;
    let outcomes = query.get_text("outcome")?.map(|names| names.parse::<OutcomeFilter>());
    let outcomes = outcomes.transpose().map_err(ApiError::invalid)?;
    let read_page = |start, limit| {
        let outcomes = outcomes.clone();
        app.render(move |store, page_bytes| {
            render_page(store, start, outcomes.as_ref(), limit, page_bytes)
        })
    };
    poll_changes(&app, &query, read_page).await
}

fn render_page(
    store: &Store,
    from: Position,
    outcomes: Option<&OutcomeFilter>,
    limit: usize,
    page_bytes: usize,
) -> applyonce::Result<(Vec<u8>, PageEnd)> {
    let mut feed = store.read_log_from(from);
    let select_writes = |logged: Logged| {
        let logged = logged.only(|write| !is_reserved(write.table));
        if let Some(outcomes) = outcomes {
            return outcomes.select_writes(&logged);
        }
        let has_writes = logged.writes().next().is_some();
        has_writes.then_some(logged)
    };
    let changes =
        feed.by_ref().take(limit).filter_map(|logged| logged.map(select_writes).transpose());
    let page = Page::fill("changes", page_bytes, changes, write_logged)?;
    let end = PageEnd { has_changes: page.last.is_some(), next: feed.position() };
    Ok((page.finish(&[("next", json!(end.next.0))]), end))
}
