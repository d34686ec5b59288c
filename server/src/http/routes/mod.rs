//! The route table. Each group of handlers is a module.

mod bodies;
mod changes;
mod delegates;
mod fence;
mod fields;
mod forgets;
mod indexes;
mod operator;
mod records;
mod table_changes;
mod tables;
mod writes;

use std::sync::Arc;

use axum::Router;
use axum::routing::{delete, get, post, put};
use hyper::StatusCode;

use super::app::App;
use super::auth;
use super::error::ApiError;

const RECORD: &str = "/v1/tables/{table}/records/{key}";

pub fn build_router(app: Arc<App>, token: &str) -> Router {
    Router::new()
        .route("/health", get(operator::get_health))
        .merge(build_delegate_routes())
        .merge(auth::require_token(build_cluster_routes(), token))
        .with_state(app)
}

/// The routes that require the cluster's token.
fn build_cluster_routes() -> Router<Arc<App>> {
    let no_route = "there is no such route; in a table or key, write `/` as %2F";
    let bad_method = "the route does not accept this method";
    Router::new()
        .route(
            RECORD,
            get(records::get_record)
                .put(writes::put_record)
                .patch(writes::patch_record)
                .delete(writes::delete_record),
        )
        .route(&format!("{RECORD}/fields/{{field}}"), get(fields::get_field).put(fields::put_field))
        // The field of an opaque row has an empty name.
        .route(&format!("{RECORD}/fields/"), get(fields::get_field).put(fields::put_field))
        .route(&format!("{RECORD}/residency"), put(writes::put_residency))
        .route(&format!("{RECORD}/fetch"), post(bodies::fetch_and_store))
        .route(&format!("{RECORD}/evict"), post(bodies::evict_record))
        .route(&format!("{RECORD}/forget"), post(forgets::forget_record).get(forgets::get_status))
        .route(&format!("{RECORD}/certificate"), get(forgets::get_certificate))
        .route("/v1/tables", get(tables::list_tables))
        .route("/v1/tables/{table}", get(tables::get_table).delete(writes::drop_table))
        .route("/v1/tables/{table}/records", get(records::scan_records))
        .route("/v1/tables/{table}/changes", get(table_changes::stream_changes))
        .route(
            "/v1/change-cursors/{name}",
            put(table_changes::put_cursor).delete(table_changes::delete_cursor),
        )
        .route("/v1/indexes", get(indexes::list_indexes))
        .route("/v1/indexes/{name}", put(indexes::put_index).delete(indexes::drop_index))
        .route("/v1/indexes/{name}/records", get(indexes::scan_index))
        .route("/v1/indexes/{name}/violations", get(indexes::list_violations))
        .route("/v1/transactions", post(writes::post_transaction))
        .route("/v1/changes", get(changes::get_changes))
        .route("/v1/forgets", get(forgets::list_forgets))
        .route("/v1/status", get(operator::get_status))
        .route("/v1/digest", get(operator::get_digest))
        .route("/v1/hashes", get(operator::get_hashes))
        .route("/v1/verify", post(operator::verify_store))
        .route("/v1/backup", post(operator::create_backup))
        .route("/v1/snapshot", post(operator::create_snapshot))
        .route("/v1/markers", get(operator::get_markers))
        .route("/v1/members", get(operator::get_members))
        .route("/v1/members/{name}", put(operator::put_member).delete(operator::remove_member))
        .route("/v1/resync", post(operator::resync_store))
        .route("/metrics", get(operator::get_metrics))
        .route("/v1/shards", get(fence::list_shards))
        .route("/v1/shards/{shard}/lease", post(fence::change_lease))
        .route("/v1/issuers", get(fence::list_issuers))
        .route("/v1/issuers/{issuer}/keys", post(fence::trust_key))
        .route("/v1/issuers/{issuer}/keys/{id}", delete(fence::retire_key))
        .fallback(async move || ApiError::new(StatusCode::NOT_FOUND, "no_route", no_route))
        .method_not_allowed_fallback(async move || {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "bad_method", bad_method)
        })
}

/// Each of these handlers verifies a delegate's token itself.
fn build_delegate_routes() -> Router<Arc<App>> {
    Router::new()
        .route("/v1/shards/{shard}/records", get(delegates::scan_records))
        .route("/v1/shards/{shard}/records/{key}", get(delegates::get_record))
        .route("/v1/shards/{shard}/records/{key}/history", get(delegates::get_history))
        .route("/v1/shards/{shard}/indexes/{name}/records", get(delegates::scan_index))
        .route("/v1/shards/{shard}/changes", get(delegates::get_changes))
        .method_not_allowed_fallback(async || auth::build_unauthorized_response())
}
