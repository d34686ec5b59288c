//! The routes that stream the bytes of one field.

use std::io;

use axum::extract::Request;
use axum::response::IntoResponse;
use hyper::header::{CONTENT_LENGTH, ETAG};
use hyper::{HeaderMap, StatusCode, Uri};

use super::records::check_readable;
use super::writes::commit_request;
use crate::http::app::{State, VERIFY_ERASURE};
use crate::http::conditions::{Conditions, FailedCondition, compute_etag};
use crate::http::error::{ApiError, Result};
use crate::http::idempotency;
use crate::http::lease::PresentedLease;
use crate::http::stream::{BINARY, stream_bytes};
use crate::http::target::{self, Query};
use crate::http::write_request::WriteRequest;

pub async fn get_field(app: State, uri: Uri, headers: HeaderMap) -> Result {
    let (table, key) = target::parse_record(&uri)?;
    let field = target::parse_field(&uri)?;
    let conditions = Conditions::parse(&headers)?;
    app.admit_read(&Query::parse(&uri, &[VERIFY_ERASURE])?).await?;
    let reservation = app.responses.reserve_stream().await?;
    let read = app.read(move |store| {
        let record = store.get(&table, &key)?;
        let reader = record.open_field(&field);
        let mut readable = check_readable(&record);
        if readable.is_ok() && reader.is_none() && record.lacks_body() {
            let message = "this node lacks the record's body; POST to the record's /fetch first";
            readable = Err(ApiError::new(StatusCode::NOT_FOUND, "lacks_body", message));
        }
        Ok((readable, compute_etag(&record)?, reader))
    });
    let (readable, etag, reader) = read.await?;
    readable?;
    let Some(mut reader) = reader else {
        return Err(ApiError::new(
            StatusCode::NOT_FOUND,
            "no_field",
            "the record has no such field",
        ));
    };
    match conditions.find_failed(Some(&etag)) {
        Some(FailedCondition::IfMatch) => return Err(ApiError::precondition_failed()),
        Some(FailedCondition::IfNoneMatch) => {
            return Ok((StatusCode::NOT_MODIFIED, [(ETAG, etag)]).into_response());
        }
        None => {}
    }
    let headers = [(ETAG, etag), (CONTENT_LENGTH, reader.size_bytes().to_string())];
    let content_type = if reader.is_json() { "application/json" } else { BINARY };
    let response = stream_bytes(reservation, content_type, move |out| {
        io::copy(&mut reader, out).map_err(applyonce::Error::from)?;
        Ok(())
    });
    Ok((headers, response).into_response())
}

pub async fn put_field(app: State, request: Request) -> Result {
    let (table, key) = target::parse_record_without_query(request.uri())?;
    let field = target::parse_field(request.uri())?;
    let idempotency_key = idempotency::parse_key(request.headers())?;
    let lease = PresentedLease::from_headers(&app, request.headers())?;
    let conditions = Conditions::parse(request.headers())?;
    app.check_writable().await?;
    let value = app.bodies.stage(request.into_body(), app.mesh.store()).await?;
    let request = WriteRequest::from_staged(&table, &key, (field, value), lease, conditions);
    commit_request(&app, idempotency_key, request).await
}
