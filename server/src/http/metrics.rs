//! The Prometheus recorder, and the help line of every metric that a node can export.

use std::time::Duration;

use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};

const DRAIN_INTERVAL: Duration = Duration::from_millis(200);
const SECONDS_BUCKETS: &[f64] =
    &[0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0];

/// A name and its help text on each line. The suffix gives the kind.
const HELP: &str = "\
applyonce_ahead_of_clock_total Transactions whose version was over 30 seconds ahead of the clock.
applyonce_applied_total New transactions committed, local or replicated.
applyonce_buffered_bytes Changes that no checkpoint has begun to write.
applyonce_certificate_days_left Days until the member, authority or https certificate expires.
applyonce_change_bytes Size of the changes that the change feed retains.
applyonce_change_cursor_lag Changes that the change cursor has yet to pass.
applyonce_checkpoint_seconds Duration of each checkpoint.
applyonce_collected_rows_total Rows that collection has removed or shrunk.
applyonce_collected_values_total Files of large values that collection has deleted.
applyonce_cursor_lag Log positions that the cursor has yet to read.
applyonce_duplicates_total Transactions that had been received before, by the node of their origin.
applyonce_evictions_total Bodies and fills that a budget has evicted.
applyonce_fence_refusals_total Reads and writes that a fence refused, by reason.
applyonce_fence_stale_reads_total Delegated reads served under an older epoch.
applyonce_http_answers_total HTTP responses, by status code.
applyonce_http_write_seconds Time for an HTTP write to commit and wait for its quorum.
applyonce_log_bytes Size of the log's segments.
applyonce_mesh_connections_refused_total Inbound mesh connections that failed their handshake.
applyonce_mesh_discarded_total Transactions whose writes at or below the horizon were discarded after a machine rollback.
applyonce_mesh_forget_divergence Forgotten keys for which a member may still hold an earlier write.
applyonce_mesh_forgets_superseded_total Forgets that ended unacknowledged to keep a write that may have met its quorum later.
applyonce_mesh_peer_diverged 1 if the peer has other records for the same transactions.
applyonce_mesh_peer_lacks Transactions that this node holds and the peer lacks.
applyonce_mesh_peer_reachable 1 if the peer has responded within peer_timeout_ms.
applyonce_mesh_peer_stuck Transactions that this node or the peer refuses from the other.
applyonce_mesh_quorums_missed_total Writes that did not reach their quorum in time.
applyonce_mesh_refused_total Replicated transactions that this node refused.
applyonce_outdated_views Call sites that hold views from before the latest checkpoint.
applyonce_pending_forgets Forgets that await their purge on this node.
applyonce_purge_seconds Duration of each purge.
applyonce_retention_held 1 while a cursor, backup or checkpoint holds the log above its retention.
applyonce_sync_seconds Duration of each sync of the log.
applyonce_views_expired_total Call sites whose views were held too long and expired.
applyonce_writes_total Writes in new transactions, by outcome.";

pub fn install_recorder() -> Result<PrometheusHandle, BuildError> {
    let handle = PrometheusBuilder::new()
        .set_buckets_for_metric(Matcher::Suffix("_seconds".into()), SECONDS_BUCKETS)?
        .install_recorder()?;
    for (name, help) in HELP.lines().filter_map(|line| line.split_once(' ')) {
        if name.ends_with("_total") {
            metrics::describe_counter!(name, help);
        } else if name.ends_with("_seconds") {
            metrics::describe_histogram!(name, help);
        } else {
            metrics::describe_gauge!(name, help);
        }
    }
    Ok(handle)
}

/// Drains the histograms' samples, which otherwise accumulate until `/metrics` is requested.
pub async fn run_drain_loop(handle: &PrometheusHandle) {
    loop {
        handle.run_upkeep();
        tokio::time::sleep(DRAIN_INTERVAL).await;
    }
}
