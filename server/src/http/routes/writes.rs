//! The write routes. Each commits one transaction, and responds with its quorum.

use std::time::Instant;

use applyonce::{Fields, Op, Patch, Residency, Transaction, Version, Write};
use axum::extract::Request;

use crate::api::ResidencyBody;
use crate::http::app::{App, State};
use crate::http::conditions::Conditions;
use crate::http::error::{ApiError, LEASE_REQUIRED, Result};
use crate::http::lease::PresentedLease;
use crate::http::target::Query;
use crate::http::task::run_blocking;
use crate::http::write_request::{WriteRequest, WriteResult};
use crate::http::{idempotency, response, target};

const EXPIRES_AT: &str = "expires_at";
const RESIDENCY: &str = "residency";

pub async fn put_record(app: State, request: Request) -> Result {
    let bad_query = "the query takes only expires_at and residency; in a key, write `?` as %3F";
    let query = Query::parse_with_repeats(request.uri(), &[EXPIRES_AT, RESIDENCY], &[RESIDENCY])
        .map_err(|_| ApiError::invalid(bad_query))?;
    let expires_at = query.get_number(EXPIRES_AT)?.map(Version);
    let residents = query.get_all(RESIDENCY).map(str::from_utf8);
    let residency: Residency = residents
        .collect::<std::result::Result<_, _>>()
        .map_err(|_| ApiError::invalid("residency must be UTF-8"))?;
    let (table, key) = if expires_at.is_some() || !residency.as_ref().is_empty() {
        target::parse_record(request.uri())?
    } else {
        target::parse_record_without_query(request.uri())?
    };
    let parse = move |text: &str| {
        let fields = Fields::from_json(text)?;
        let op = Op::Put { fields: fields.as_ref(), residency: residency.as_ref() };
        Ok(new_unnumbered().write(Write { expires_at, ..Write::new(&table, &key, op) }))
    };
    handle_write(&app, request, parse).await
}

pub async fn put_residency(app: State, request: Request) -> Result {
    let (table, key) = target::parse_record_without_query(request.uri())?;
    let parse = move |text: &str| {
        let body: ResidencyBody = serde_json::from_str(text).map_err(|_| {
            ApiError::invalid(r#"the body must be an object with "residency", an array of names"#)
        })?;
        let residency = Residency::from_iter(body.residency);
        Ok(new_unnumbered().write(Write::new(&table, &key, Op::Relocate(residency.as_ref()))))
    };
    handle_write(&app, request, parse).await
}

pub async fn patch_record(app: State, request: Request) -> Result {
    let (table, key) = target::parse_record_without_query(request.uri())?;
    let parse = move |text: &str| {
        let (patch, expires_at) = Patch::from_json_with_expiry(text)?;
        let write = Write::new(&table, &key, Op::Patch(patch.as_ref()));
        Ok(new_unnumbered().write(Write { expires_at, ..write }))
    };
    handle_write(&app, request, parse).await
}

pub async fn delete_record(app: State, request: Request) -> Result {
    let (table, key) = target::parse_record_without_query(request.uri())?;
    handle_write(&app, request, move |_| Ok(new_unnumbered().delete(&table, key))).await
}

pub async fn drop_table(app: State, request: Request) -> Result {
    if request.uri().query().is_some() {
        return Err(ApiError::invalid("the route takes no query; in a table, write `?` as %3F"));
    }
    Conditions::reject_any(request.headers())?;
    let table = target::parse_table(request.uri())?;
    handle_write(&app, request, move |_| Ok(new_unnumbered().truncate(&table))).await
}

pub async fn post_transaction(app: State, request: Request) -> Result {
    Query::parse(request.uri(), &[])?;
    Conditions::reject_any(request.headers())?;
    handle_write(&app, request, parse_transaction).await
}

/// Returns a transaction with a placeholder identity, which the commit replaces.
fn new_unnumbered() -> Transaction {
    Transaction::new("", 0)
}

fn parse_transaction(text: &str) -> Result<Transaction> {
    let transaction = Transaction::unnumbered_from_json(text)?;
    if transaction.writes().next().is_none() {
        return Err(ApiError::invalid("the transaction has no write"));
    }
    for write in transaction.writes() {
        target::check_table(write.table)?;
        if write.op.forgets() {
            return Err(ApiError::invalid(
                "a forget has its own route, which reaches every member",
            ));
        }
        if write.version.is_some() {
            return Err(ApiError::invalid("a write takes no version, as the node assigns it"));
        }
    }
    Ok(transaction)
}

async fn handle_write(
    app: &App,
    request: Request,
    parse: impl FnOnce(&str) -> Result<Transaction> + Send + 'static,
) -> Result {
    let key = idempotency::parse_key(request.headers())?;
    let lease = PresentedLease::from_headers(app, request.headers())?;
    let conditions = Conditions::parse(request.headers())?;
    let (transaction, _reservation) = app.bodies.parse(request.into_body(), parse).await?;
    commit_request(app, key, WriteRequest { transaction, staged_field: None, lease, conditions })
        .await
}

/// Commits `request`, at most once if it has an idempotency `key`.
pub async fn commit_request(app: &App, key: Option<Vec<u8>>, request: WriteRequest) -> Result {
    let started = Instant::now();
    app.check_writable().await?;
    let result = match key {
        Some(key) => idempotency::write_once(app, key, request).await,
        None => commit_write(app, request).await,
    };
    let written = match result {
        Ok(written) => written,
        Err(error) => return Err(add_current_host(app, error).await),
    };
    metrics::histogram!("applyonce_http_write_seconds").record(started.elapsed());
    Ok(response::done_or_accepted(written.quorum.quorum_met, &written))
}

async fn commit_write(app: &App, request: WriteRequest) -> Result<WriteResult> {
    let (committed, quorum) = app.mesh.write(move |draft| request.add_to(draft)).await?;
    WriteResult::new(committed.identity, committed.commit.as_ref(), committed.version, quorum)
}

/// Adds the shard's current host to a `lease_required` error. The store knows only a fixed host.
async fn add_current_host(app: &App, error: ApiError) -> ApiError {
    let (Some(details), Some(fence)) = (&error.details, app.fence.clone()) else { return error };
    if error.code != LEASE_REQUIRED || !details["host"].is_null() {
        return error;
    }
    let shards = run_blocking(move || Ok(fence.status())).await.unwrap_or_default();
    match shards.iter().find(|status| details["shard"] == status.shard) {
        Some(status) => ApiError::lease_required(&status.shard, status.host.as_deref()),
        None => error,
    }
}
