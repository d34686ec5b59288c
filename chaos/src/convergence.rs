//! The final check of a cycle: all nodes have the same records, and the history allows them.

use std::collections::BTreeSet;

use crate::client::{NodeClient, Reply};
use crate::cluster::Cluster;
use crate::error::{Error, Result};
use crate::history::{History, RecordValue, WriteAttempt, WriteOutcome};
use crate::workload::read_record;

/// Waits for equal digests, then checks every record on every node against `history` and
/// `attempts`, and stores the converged values in `history`.
///
/// The digests only determine when to read: equal digests do not show that the records are correct.
pub async fn check_convergence(
    cluster: &mut Cluster,
    history: &mut History,
    attempts: &[WriteAttempt],
) -> Result {
    for attempt in attempts {
        if let WriteOutcome::Unexpected(message) = &attempt.outcome {
            return Err(Error::CheckFailed(message.clone()));
        }
    }
    let mut clients = cluster.create_clients();
    let deadline = cluster.start_deadline();
    while let Err(message) = compare_digests(&mut clients).await {
        cluster.check_running()?;
        deadline.wait_or_fail(message).await?;
    }
    for (key, allowed_values) in history.compute_allowed_values(attempts) {
        let value = compare_records(&mut clients, &key, &allowed_values)
            .await
            .map_err(Error::CheckFailed)?;
        history.set_converged_value(key, value);
    }
    Ok(())
}

async fn compare_digests(clients: &mut [NodeClient]) -> Result<(), String> {
    let mut digests = Vec::new();
    for client in clients.iter_mut() {
        match client.get("/v1/digest").await {
            Reply::Response(200, ref body) if let Some(digest) = body["digest"].as_str() => {
                digests.push(digest.to_owned());
            }
            reply => return Err(client.describe_reply("GET /v1/digest", &reply)),
        }
    }
    match digests.iter().position(|digest| *digest != digests[0]) {
        Some(index) => Err(format!(
            "the digests of {} and {} differ",
            clients[0].node_name(),
            clients[index].node_name()
        )),
        None => Ok(()),
    }
}

/// Returns the value of `key` if it is equal on all nodes and one of `allowed_values`.
async fn compare_records(
    clients: &mut [NodeClient],
    key: &str,
    allowed_values: &BTreeSet<RecordValue>,
) -> Result<RecordValue, String> {
    let mut first_value = None;
    for client in clients {
        let value = read_record(client, key).await?;
        let actual = format!("{} has {} under {key}", client.node_name(), format_value(value));
        if !allowed_values.contains(&value) {
            let expected: Vec<_> = allowed_values.iter().copied().map(format_value).collect();
            let expected = expected.join(" or ");
            return Err(format!("{actual}, but the clients' history gives {expected}"));
        }
        let expected = *first_value.get_or_insert(value);
        if value != expected {
            return Err(format!("{actual}, but the first node has {}", format_value(expected)));
        }
    }
    Ok(first_value.flatten())
}

fn format_value(value: RecordValue) -> String {
    value.map_or("no record".into(), |number| number.to_string())
}
