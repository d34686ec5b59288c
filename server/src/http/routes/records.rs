//! The routes that read one record, or a page of a table.

use std::ops::Bound;

use applyonce::{Record, State as RecordState, Store};
use axum::response::IntoResponse;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use hyper::header::ETAG;
use hyper::{HeaderMap, StatusCode, Uri};
use serde_json::json;

use super::bodies;
use crate::http::app::{State, VERIFY_ERASURE};
use crate::http::conditions::{Conditions, FailedCondition, compute_etag};
use crate::http::error::{ApiError, Result};
use crate::http::page::Page;
use crate::http::response;
use crate::http::target::{self, Query};
use crate::json::{write_record, write_record_members};

pub async fn get_record(app: State, uri: Uri, headers: HeaderMap) -> Result {
    let (table, key) = target::parse_record(&uri)?;
    let conditions = Conditions::parse(&headers)?;
    let query = Query::parse(&uri, &[VERIFY_ERASURE, "fetch"])?;
    app.admit_read(&query).await?;
    if query.get_flag("fetch")? {
        return bodies::fetch_record(&app, &headers, (table, key), false).await;
    }
    let render = move |store: &Store, _| {
        let record = store.get(&table, &key)?;
        let mut text = Vec::new();
        if let Err(missing) = check_readable(&record) {
            if record.state() == RecordState::Relocated {
                write_relocated(&record, &missing, &mut text)?;
            }
            return Ok((text, Err(missing)));
        }
        let etag = compute_etag(&record)?;
        let failed = conditions.find_failed(Some(&etag));
        if failed.is_none() {
            write_record_members(&record, record.state(), record.try_fields()?, &mut text);
            if record.lacks_body() {
                text.extend_from_slice(br#","lacks_body":true"#);
            }
            text.push(b'}');
        }
        Ok((text, Ok((etag, failed))))
    };
    let (body, found) = app.render(render).await?;
    let (etag, failed) = match found {
        Err(error) if error.code == RecordState::Relocated.name() => {
            return Ok((StatusCode::NOT_FOUND, response::from_rendered(body)).into_response());
        }
        found => found?,
    };
    let headers = [(ETAG, etag)];
    match failed {
        None => Ok((headers, response::from_rendered(body)).into_response()),
        Some(FailedCondition::IfNoneMatch) => {
            Ok((StatusCode::NOT_MODIFIED, headers).into_response())
        }
        Some(FailedCondition::IfMatch) => Err(ApiError::precondition_failed()),
    }
}

/// Appends the body of a 404 that has the record's stub fields. `ApiError::details` would respell
/// their numbers.
fn write_relocated(record: &Record, error: &ApiError, out: &mut Vec<u8>) -> applyonce::Result<()> {
    write_record_members(record, record.state(), record.try_fields()?, out);
    let (code, message) = (json!(error.code), json!(error.error));
    out.extend(format!(r#","code":{code},"error":{message},"retryable":false}}"#).bytes());
    Ok(())
}

pub fn check_readable(record: &Record) -> Result<()> {
    let message = match record.state() {
        RecordState::Live | RecordState::Stub => return Ok(()),
        RecordState::Absent => "there is no such record",
        RecordState::Expired => "the record has expired",
        RecordState::Deleted => "the record has been deleted",
        RecordState::Forgotten => "the record has been forgotten",
        RecordState::Relocated => {
            "the record exists, but its residency excludes this node; ask a member of `residency`, \
             or add fetch=true to a GET of the record"
        }
    };
    let error = ApiError::new(StatusCode::NOT_FOUND, record.state().name(), message);
    if record.state() != RecordState::Relocated {
        return Err(error);
    }
    Err(error.with_details(json!({ "residency": Vec::from_iter(record.residency().iter()) })))
}

pub async fn scan_records(app: State, uri: Uri) -> Result {
    let known = ["prefix", "from", "to", "reverse", "limit", "cursor", VERIFY_ERASURE];
    let query = Query::parse(&uri, &known)?;
    let request = ScanRequest::new(target::parse_table(&uri)?, &query)?;
    app.admit_read(&query).await?;
    let render = move |store: &Store, page_bytes| Ok((request.read(store, page_bytes)?, ()));
    let (body, ()) = app.render(render).await?;
    Ok(response::from_rendered(body))
}

/// Decodes the `cursor` parameter into a key.
pub fn parse_cursor(query: &Query) -> Result<Option<Vec<u8>>> {
    let cursor =
        query.get_bytes("cursor").map(|text| BASE64_URL_SAFE_NO_PAD.decode(text)).transpose();
    cursor.map_err(|_| ApiError::invalid("cursor must be a page's `next`"))
}

/// Up to `limit` records, and the cursor of the next page if there is one.
pub fn read_page<E: From<applyonce::Error>>(
    mut scan: impl Iterator<Item = std::result::Result<Record, E>>,
    limit: usize,
    page_bytes: usize,
) -> std::result::Result<(Page<Record>, Option<String>), E> {
    let write = |record: &Record, out: &mut Vec<u8>| Ok(write_record(record, out)?);
    let page = Page::try_fill("records", page_bytes, scan.by_ref().take(limit), write)?;
    let has_more = scan.next().transpose()?.is_some();
    let next = match &page.last {
        Some(record) if has_more => Some(BASE64_URL_SAFE_NO_PAD.encode(record.key())),
        _ => None,
    };
    Ok((page, next))
}

/// The parameters of a scan.
struct ScanRequest {
    table: String,
    prefix: Vec<u8>,
    range: (Bound<Vec<u8>>, Bound<Vec<u8>>),
    /// The last key of the previous page.
    cursor: Bound<Vec<u8>>,
    is_reverse: bool,
    limit: usize,
}

impl ScanRequest {
    fn new(table: String, query: &Query) -> Result<Self> {
        let key = |name| query.get_bytes(name).map(<[u8]>::to_vec);
        Ok(Self {
            table,
            prefix: key("prefix").unwrap_or_default(),
            range: (
                key("from").map_or(Bound::Unbounded, Bound::Included),
                key("to").map_or(Bound::Unbounded, Bound::Excluded),
            ),
            cursor: parse_cursor(query)?.map_or(Bound::Unbounded, Bound::Excluded),
            is_reverse: query.get_flag("reverse")?,
            limit: query.get_limit()?,
        })
    }

    fn read(&self, store: &Store, page_bytes: usize) -> applyonce::Result<Vec<u8>> {
        let view = store.view();
        let scan = view.scan(&self.table).prefix(&self.prefix).range(self.range.clone());
        let scan = if self.is_reverse {
            scan.range((Bound::Unbounded, self.cursor.clone())).reverse()
        } else {
            scan.range((self.cursor.clone(), Bound::Unbounded))
        };
        let (page, next) = read_page(scan.take(self.limit + 1), self.limit, page_bytes)?;
        Ok(page
            .finish(&[("next", json!(next)), ("changes_from", json!(view.position()?.next().0))]))
    }
}
