//! Forgetting through a running node, on every member.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fmt, thread};

use applyonce_mesh::ClusterForget;
use applyonce_server::api::ForgetRequestBody;
use applyonce_server::client::{BlockingClient, Method, build_record_path};
use serde::Serialize;

use super::warning::warn_of_unknown_keys;
use crate::error::{Error, Result};
use crate::output::{Output, format_count};
use crate::progress;

/// High, because concurrent forgets share one purge.
const MAX_CONCURRENT_FORGETS: usize = 128;

#[derive(Default, Serialize)]
struct Report {
    forgotten: u64,
    /// Keys with neither record nor tombstone on the node, which may be misspelt.
    unknown_keys: u64,
    acknowledged: bool,
    degraded: BTreeSet<String>,
}

pub fn forget_keys(
    client: &BlockingClient,
    table: &str,
    keys: &[Vec<u8>],
    body: &ForgetRequestBody,
    output: &mut Output,
) -> Result {
    let _spinner = progress::start_spinner("forgetting on every member");
    let next_index = AtomicUsize::new(0);
    let run_worker = || {
        let mut results = Vec::new();
        while let Some(key) = keys.get(next_index.fetch_add(1, Ordering::Relaxed)) {
            let outcome = forget_record(client, &build_record_path(table, key), body);
            if outcome.is_err() {
                // Stops the other workers.
                next_index.store(keys.len(), Ordering::Relaxed);
            }
            results.push(outcome?);
        }
        Ok::<_, Error>(results)
    };
    let mut report = Report { acknowledged: true, ..Report::default() };
    thread::scope(|scope| {
        let workers: Vec<_> =
            (0..keys.len().min(MAX_CONCURRENT_FORGETS)).map(|_| scope.spawn(run_worker)).collect();
        for worker in workers {
            let results = worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            for (is_unknown, forget) in results {
                report.forgotten += 1;
                report.unknown_keys += u64::from(is_unknown);
                report.acknowledged &= forget.acknowledged;
                report.degraded.extend(forget.degraded);
            }
        }
        Ok::<_, Error>(())
    })?;
    // An unacknowledged forget sets the exit code even if standard output is closed.
    let printed = output.write_report(&report);
    if report.acknowledged { printed } else { Err(Error::NotAcknowledged) }
}

/// Returns whether the record at `path` was absent, and the state of its forget.
fn forget_record(
    client: &BlockingClient,
    path: &str,
    body: &ForgetRequestBody,
) -> Result<(bool, ClusterForget)> {
    let is_unknown = match client.open_response(Method::GET, path) {
        Err(applyonce_server::Error::Request { code, .. }) => code == "absent",
        _ => false,
    };
    Ok((is_unknown, client.send_json(Method::POST, &format!("{path}/forget"), body)?))
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let keys = format_count(self.forgotten, "key");
        if self.acknowledged {
            writeln!(f, "{keys} forgotten, and erased from every member's disk")?;
        } else {
            let degraded = Vec::from_iter(self.degraded.iter().cloned()).join(", ");
            writeln!(f, "{keys} forgotten, but NOT YET on {degraded}; do not read from there")?;
        }
        warn_of_unknown_keys(f, self.unknown_keys)
    }
}
