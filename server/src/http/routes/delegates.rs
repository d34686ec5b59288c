//! The delegates' read routes. Each page is buffered, so a fence change during the read gives an
//! error response instead of a partial page.

use std::sync::Arc;
use std::time::Duration;

use applyonce::{Position, Receipts};
use applyonce_fence::{Access, Fence, Grant, Served, Stale};
use axum::body::Bytes;
use hyper::{HeaderMap, Uri};
use serde_json::{Value, json};

use super::indexes::IndexRequest;
use super::records;
use crate::http::app::{App, State, VERIFY_ERASURE};
use crate::http::error::{ApiError, Result};
use crate::http::long_poll::{POLL_PARAMETERS, PageEnd, poll_changes};
use crate::http::page::Page;
use crate::http::target::{self, Query};
use crate::http::{auth, response};
use crate::json::{write_logged, write_record};

/// A request whose token is verified.
#[derive(Clone)]
struct Delegate {
    fence: Fence,
    grant: Arc<Grant>,
    shard: String,
    vector: Option<Receipts>,
}

impl Delegate {
    async fn authenticate(app: &App, uri: &Uri, headers: &HeaderMap) -> Result<Self> {
        let fence = app.get_fence()?;
        let token = auth::get_bearer_token(headers).unwrap_or_default();
        let grant = app.grants.verify(&fence, token).await?;
        Ok(Self { fence, grant, shard: target::parse_name(uri)?, vector: parse_vector(headers)? })
    }

    /// Calls `render` with the maximum page size: see `ResponseBudget::render`.
    async fn render<T: Send + 'static>(
        self,
        app: &App,
        render: impl Fn(&Fence, &Access, usize) -> applyonce_fence::Result<(Vec<u8>, T)>
        + Send
        + Sync
        + 'static,
    ) -> Result<(Bytes, T)> {
        let render = move |page_bytes| {
            let access = Access::new(&self.grant, &self.shard);
            let access = self.vector.as_ref().map_or(access, |vector| access.reconciling(vector));
            Ok(render(&self.fence, &access, page_bytes)?)
        };
        app.responses.render(render).await
    }

    async fn respond(
        self,
        app: &App,
        query: &Query,
        render: impl Fn(&Fence, &Access, usize) -> applyonce_fence::Result<(Vec<u8>, ())>
        + Send
        + Sync
        + 'static,
    ) -> Result {
        app.admit_read(query).await?;
        let (body, ()) = self.render(app, render).await?;
        Ok(response::from_rendered(body))
    }
}

/// Rejects a repeated header, since checking only one value would prove less than was requested.
fn parse_vector(headers: &HeaderMap) -> Result<Option<Receipts>> {
    let mut values = headers.get_all("version-vector").iter();
    let Some(first) = values.next() else { return Ok(None) };
    match (serde_json::from_slice(first.as_bytes()), values.next()) {
        (Ok(vector), None) => Ok(Some(vector)),
        _ => Err(ApiError::invalid(
            "send one Version-Vector, a JSON list of [origin, first log key, last log key]",
        )),
    }
}

pub async fn get_record(app: State, uri: Uri, headers: HeaderMap) -> Result {
    let delegate = Delegate::authenticate(&app, &uri, &headers).await?;
    let key = target::parse_key(&uri)?;
    let query = Query::parse(&uri, &[VERIFY_ERASURE])?;
    let read = move |fence: &Fence, access: &Access, _| {
        let served = fence.get(access, &key)?;
        let mut text = br#"{"record":"#.to_vec();
        write_record(&served.value, &mut text)?;
        text.extend(format!(r#","stale":{}}}"#, json!(served.stale)).bytes());
        Ok((text, ()))
    };
    delegate.respond(&app, &query, read).await
}

pub async fn scan_records(app: State, uri: Uri, headers: HeaderMap) -> Result {
    let delegate = Delegate::authenticate(&app, &uri, &headers).await?;
    let query = Query::parse(&uri, &["prefix", "limit", "cursor", VERIFY_ERASURE])?;
    let prefix = query.get_bytes("prefix").unwrap_or_default().to_vec();
    let after = records::parse_cursor(&query)?;
    let limit = query.get_limit()?;
    let read = move |fence: &Fence, access: &Access, page_bytes| {
        let Served { value: scan, stale } = fence.scan(access, &prefix, after.as_deref())?;
        let (page, next) = records::read_page(scan, limit, page_bytes)?;
        Ok((finish_page(page, json!(next), stale), ()))
    };
    delegate.respond(&app, &query, read).await
}

pub async fn scan_index(app: State, uri: Uri, headers: HeaderMap) -> Result {
    let delegate = Delegate::authenticate(&app, &uri, &headers).await?;
    let name = target::parse_shard_index(&uri)?;
    let (request, query) = IndexRequest::parse(&uri)?;
    let read = move |fence: &Fence, access: &Access, page_bytes| {
        let Served { value, stale } =
            fence.scan_index(access, &name, |scan| request.narrow(scan))?;
        let (page, next) = request.read_page(value, page_bytes)?;
        Ok((finish_page(page, next, stale), ()))
    };
    delegate.respond(&app, &query, read).await
}

pub async fn get_history(app: State, uri: Uri, headers: HeaderMap) -> Result {
    let delegate = Delegate::authenticate(&app, &uri, &headers).await?;
    let query = Query::parse(&uri, &["from", "limit", VERIFY_ERASURE])?;
    let key = target::parse_key(&uri)?;
    let limit = query.get_limit()?;
    let from = Position(query.get_number("from")?.unwrap_or(0));
    let read = move |fence: &Fence, access: &Access, page_bytes| {
        let Served { value, stale } = fence.history(access, &key)?;
        let mut history =
            value.skip_while(|item| item.as_ref().is_ok_and(|logged| logged.position < from));
        let page = Page::fill("changes", page_bytes, history.by_ref().take(limit), write_logged)?;
        let next = history.next().transpose()?.map(|logged| logged.position.0);
        Ok((finish_page(page, json!(next), stale), ()))
    };
    delegate.respond(&app, &query, read).await
}

pub async fn get_changes(app: State, uri: Uri, headers: HeaderMap) -> Result {
    let delegate = Delegate::authenticate(&app, &uri, &headers).await?;
    let read_page = |start, limit| {
        delegate.clone().render(&app, move |fence, access, page_bytes| {
            let mut feed = fence.feed(access, Some(start))?;
            let items = std::iter::from_fn(|| feed.recv_timeout(Duration::ZERO).transpose());
            let page = Page::fill("changes", page_bytes, items.take(limit), write_logged)?;
            let end = PageEnd { has_changes: page.last.is_some(), next: feed.position() };
            Ok((finish_page(page, json!(end.next.0), None), end))
        })
    };
    poll_changes(&app, &Query::parse(&uri, &POLL_PARAMETERS)?, read_page).await
}

fn finish_page<T>(page: Page<T>, next: Value, stale: Option<Stale>) -> Vec<u8> {
    page.finish(&[("next", next), ("stale", json!(stale))])
}
