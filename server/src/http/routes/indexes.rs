//! The routes that manage and read this node's indexes.

use applyonce::Store;
use applyonce::index::{IndexScan, IndexStatus, PositionedRecord};
use axum::body::Body;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use hyper::Uri;
use serde_json::{Value, json};

use super::records::parse_cursor;
use crate::api::is_reserved;
use crate::http::app::{State, VERIFY_ERASURE};
use crate::http::error::{ApiError, Result};
use crate::http::page::Page;
use crate::http::response;
use crate::http::target::{self, Query};
use crate::index::{IndexConfig, IndexQuery, parse_value};
use crate::json::{write_record, write_violation};

pub async fn list_indexes(app: State, uri: Uri) -> Result {
    Query::parse(&uri, &[])?;
    app.check_not_removed()?;
    let indexes = app.read(|store| store.view().indexes()).await?;
    Ok(response::ok(&json!({ "indexes": indexes })))
}

pub async fn put_index(app: State, uri: Uri, body: Body) -> Result {
    const EXPECTED: &str =
        r#"an object with "table", "fields" and optionally "unique" or "multi_entry""#;
    Query::parse(&uri, &[])?;
    let name = target::parse_name(&uri)?;
    let config: IndexConfig = app.bodies.parse_json(body, EXPECTED).await?;
    target::check_table(&config.table)?;
    app.check_not_removed()?;
    let create = move |store: &Store| {
        store.create_index_in_background(config.build_index(&name))?;
        find_index(store, &name)
    };
    let status = app.read(create).await?;
    Ok(response::done_or_accepted(status.is_ready, &status))
}

fn find_index(store: &Store, name: &str) -> applyonce::Result<IndexStatus> {
    let found = store.view().indexes()?.into_iter().find(|status| status.index.name == name);
    found.ok_or_else(|| applyonce::Error::UnknownIndex(name.into()))
}

pub async fn drop_index(app: State, uri: Uri) -> Result {
    Query::parse(&uri, &[])?;
    let name = target::parse_name(&uri)?;
    app.check_not_removed()?;
    let is_dropped = app.with_store(move |store| Ok(store.drop_index(&name)?)).await?;
    Ok(response::ok(&json!({ "dropped": is_dropped })))
}

pub async fn scan_index(app: State, uri: Uri) -> Result {
    let name = target::parse_name(&uri)?;
    let (request, query) = IndexRequest::parse(&uri)?;
    app.admit_read(&query).await?;
    let render = move |store: &Store, page_bytes| {
        let view = store.view();
        let scan = view.index(&name)?;
        check_not_reserved(&scan)?;
        let records = request.narrow(scan).take(request.limit + 1).with_positions();
        let (page, next) = request.read_page(records, page_bytes)?;
        let changes_from = json!(view.position()?.next().0);
        Ok((page.finish(&[("next", next), ("changes_from", changes_from)]), ()))
    };
    let (body, ()) = app.render(render).await?;
    Ok(response::from_rendered(body))
}

pub async fn list_violations(app: State, uri: Uri) -> Result {
    let name = target::parse_name(&uri)?;
    let query = Query::parse(&uri, &["limit", "cursor", VERIFY_ERASURE])?;
    let cursor = parse_cursor(&query)?;
    let limit = query.get_limit()?;
    app.admit_read(&query).await?;
    let render = move |store: &Store, page_bytes| {
        let view = store.view();
        check_not_reserved(&view.index(&name)?)?;
        let mut violations = view.violations(&name)?;
        if let Some(cursor) = &cursor {
            violations = violations.after(cursor)?;
        }
        let items = violations.by_ref().take(limit);
        let page = Page::fill("violations", page_bytes, items, write_violation)?;
        let position = violations.get_position();
        let has_more = violations.next().transpose()?.is_some();
        Ok((page.finish(&[("next", encode_next(position.as_deref(), has_more))]), ()))
    };
    let (body, ()) = app.render(render).await?;
    Ok(response::from_rendered(body))
}

/// A command can create an index on a reserved table, whose records no route may return.
fn check_not_reserved(scan: &IndexScan) -> applyonce::Result<()> {
    let index = scan.definition();
    if is_reserved(&index.table) {
        return Err(applyonce::Error::UnknownIndex(index.name.as_str().into()));
    }
    Ok(())
}

fn encode_next(position: Option<&[u8]>, has_more: bool) -> Value {
    match position {
        Some(position) if has_more => BASE64_URL_SAFE_NO_PAD.encode(position).into(),
        _ => Value::Null,
    }
}

/// The parameters of an index scan.
pub struct IndexRequest {
    conditions: IndexQuery,
    cursor: Option<Vec<u8>>,
    limit: usize,
}

impl IndexRequest {
    pub fn parse(uri: &Uri) -> Result<(Self, Query)> {
        let known = [
            "equal",
            "from",
            "to",
            "through",
            "prefix",
            "reverse",
            "limit",
            "cursor",
            VERIFY_ERASURE,
        ];
        let query = Query::parse_with_repeats(uri, &known, &["equal"])?;
        let parse = |name, bytes| {
            let text = str::from_utf8(bytes)
                .map_err(|_| ApiError::invalid(format_args!("{name} must be UTF-8")))?;
            parse_value(name, text).map_err(ApiError::invalid)
        };
        let get_value = |name| query.get_bytes(name).map(|bytes| parse(name, bytes)).transpose();
        let equal = query.get_all("equal").map(|bytes| parse("equal", bytes));
        let conditions = IndexQuery {
            equal: equal.collect::<Result<_>>()?,
            from: get_value("from")?,
            to: get_value("to")?,
            through: get_value("through")?,
            prefix: get_value("prefix")?,
            is_reverse: query.get_flag("reverse")?,
        };
        if conditions.to.is_some() && conditions.through.is_some() {
            return Err(ApiError::invalid("send either `to` or `through`"));
        }
        Ok((Self { conditions, cursor: parse_cursor(&query)?, limit: query.get_limit()? }, query))
    }

    pub fn narrow<'a>(&self, scan: IndexScan<'a>) -> IndexScan<'a> {
        let scan = self.conditions.narrow(scan);
        match &self.cursor {
            Some(cursor) => scan.after(cursor),
            None => scan,
        }
    }

    /// A page of `records`, and the cursor of the next page or null.
    pub fn read_page<E: From<applyonce::Error>>(
        &self,
        mut records: impl Iterator<Item = std::result::Result<PositionedRecord, E>>,
        page_bytes: usize,
    ) -> std::result::Result<(Page<PositionedRecord>, Value), E> {
        let write =
            |(record, _): &PositionedRecord, out: &mut Vec<u8>| Ok(write_record(record, out)?);
        let page = Page::try_fill("records", page_bytes, records.by_ref().take(self.limit), write)?;
        let has_more = records.next().transpose()?.is_some();
        let next = encode_next(page.last.as_ref().map(|(_, position)| &position[..]), has_more);
        Ok((page, next))
    }
}
