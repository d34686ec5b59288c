//! Constructors of buffered responses.

use axum::body::{Body, Bytes};
use axum::response::{IntoResponse, Response};
use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use serde::Serialize;

const JSON: &str = "application/json";

pub fn with_type(status: StatusCode, content_type: &'static str, body: Body) -> Response {
    (status, [(CONTENT_TYPE, HeaderValue::from_static(content_type))], body).into_response()
}

/// A 200 response with JSON from `ResponseBudget::render`.
pub fn from_rendered(body: Bytes) -> Response {
    with_type(StatusCode::OK, JSON, body.into())
}

pub fn json(status: StatusCode, value: &impl Serialize) -> Response {
    match serde_json::to_vec(value) {
        Ok(mut text) => {
            text.push(b'\n');
            with_type(status, JSON, text.into())
        }
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

pub fn ok(value: &impl Serialize) -> Response {
    json(StatusCode::OK, value)
}

/// Status 200 if `is_done`, and otherwise 202.
pub fn done_or_accepted(is_done: bool, value: &impl Serialize) -> Response {
    json(if is_done { StatusCode::OK } else { StatusCode::ACCEPTED }, value)
}
