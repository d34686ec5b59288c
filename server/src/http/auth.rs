//! Bearer-token authentication.

use aws_lc_rs::digest::{Digest, SHA256, digest};
use axum::Router;
use axum::extract::{Request, State};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::{IntoResponse, Response};
use hyper::header::AUTHORIZATION;
use hyper::{HeaderMap, StatusCode};
use subtle::ConstantTimeEq;

use super::error::ApiError;

/// Returns the token of `Authorization: Bearer TOKEN`, without verifying it.
pub fn get_bearer_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim_start())
}

pub fn build_unauthorized_response() -> Response {
    let message = "send the cluster's token as `Authorization: Bearer TOKEN`";
    ApiError::new(StatusCode::UNAUTHORIZED, "unauthorized", message).into_response()
}

/// Requires `token` for `routes` and their fallback, before the request body is read.
pub fn require_token<S: Clone + Send + Sync + 'static>(
    routes: Router<S>,
    token: &str,
) -> Router<S> {
    routes.layer(from_fn_with_state(hash_token(token), check_token))
}

async fn check_token(State(expected): State<Digest>, request: Request, next: Next) -> Response {
    let is_valid = |token| hash_token(token).as_ref().ct_eq(expected.as_ref()).into();
    if get_bearer_token(request.headers()).is_some_and(is_valid) {
        next.run(request).await
    } else {
        build_unauthorized_response()
    }
}

/// Hashes have a fixed length, so the comparison's timing does not reveal the token's length.
fn hash_token(token: &str) -> Digest {
    digest(&SHA256, token.as_bytes())
}
