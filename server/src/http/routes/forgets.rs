//! The routes that forget a record on every member, and report the progress.

use applyonce_mesh::ClusterForget;
use axum::body::Body;
use hyper::{HeaderMap, StatusCode, Uri};

use crate::api::{ClusterCertificate, ForgetRequestBody};
use crate::http::app::{App, State};
use crate::http::conditions::Conditions;
use crate::http::error::{ApiError, Result};
use crate::http::target::{self, Query};
use crate::http::task::run_blocking;
use crate::http::{response, stream};

/// The limit for `requestor` and `basis`, which every member stores permanently.
const MAX_TEXT_BYTES: usize = 1024;

pub async fn forget_record(app: State, uri: Uri, headers: HeaderMap, body: Body) -> Result {
    const EXPECTED: &str =
        r#"an object with "requestor" and "basis", each a string of 1 to 1024 bytes"#;
    let (table, key) = target::parse_record_without_query(&uri)?;
    Conditions::reject_any(&headers)?;
    let ForgetRequestBody { requestor, basis } = app.bodies.parse_json(body, EXPECTED).await?;
    if ![&requestor, &basis].iter().all(|text| (1..=MAX_TEXT_BYTES).contains(&text.len())) {
        return Err(ApiError::invalid(format_args!("the body must be {EXPECTED}")));
    }
    app.check_readable().await?;
    let forget = app.mesh.forget(&table, &key, &requestor, &basis).await?;
    Ok(response::done_or_accepted(forget.acknowledged, &forget))
}

/// Responds with the key's newest unacknowledged forget, or else its newest.
pub async fn get_status(app: State, uri: Uri) -> Result {
    let forgets = read_forgets(&app, target::parse_record_without_query(&uri)?).await?;
    let forget = forgets.iter().max_by_key(|forget| !forget.acknowledged);
    let forget = forget.ok_or_else(build_not_found_error)?;
    Ok(response::done_or_accepted(forget.acknowledged, forget))
}

pub async fn get_certificate(app: State, uri: Uri) -> Result {
    let (table, key) = target::parse_record_without_query(&uri)?;
    let forgets = read_forgets(&app, (table.clone(), key.clone())).await?;
    let local = app.read(move |store| store.view().certificate(&table, &key)).await?;
    if forgets.is_empty() && local.is_none() {
        return Err(build_not_found_error());
    }
    let acknowledged = !forgets.is_empty() && forgets.iter().all(|forget| forget.acknowledged);
    Ok(response::done_or_accepted(
        acknowledged,
        &ClusterCertificate { acknowledged, forgets, local },
    ))
}

pub async fn list_forgets(app: State, uri: Uri) -> Result {
    let only_pending = Query::parse(&uri, &["pending"])?.get_flag("pending")?;
    app.check_readable().await?;
    let forgets = app.with_node(|node, _| Ok(node.forgets(None))).await?;
    let is_selected = move |forget: &applyonce_mesh::Result<ClusterForget>| {
        !(only_pending && forget.as_ref().is_ok_and(|forget| forget.acknowledged))
    };
    Ok(stream::stream_json_lines(
        app.responses.reserve_stream().await?,
        forgets.filter(is_selected),
    ))
}

async fn read_forgets(app: &App, (table, key): (String, Vec<u8>)) -> Result<Vec<ClusterForget>> {
    app.check_readable().await?;
    let forgets = app.with_node(move |node, _| Ok(node.forgets(Some((&table, &key))))).await?;
    let mut forgets: Vec<_> =
        run_blocking(|| Ok(forgets.collect::<applyonce_mesh::Result<_>>()?)).await?;
    forgets.sort_by_key(|forget: &ClusterForget| forget.version);
    Ok(forgets)
}

fn build_not_found_error() -> ApiError {
    let message = "this node knows of no request to forget that record";
    ApiError::new(StatusCode::NOT_FOUND, "never_forgotten", message)
}
