//! The sample stream, applied a line at a time.

use std::fmt;

use applyonce::{Outcome, RejectionReason, Transaction, WriteOutcome};
use serde::Serialize;

use super::stores::DemoStores;
use crate::error::Result;
use crate::ingest::Summary;

const SAMPLE: &str = include_str!("../../../samples/redelivered.jsonl");

#[derive(Default, Serialize)]
pub struct Report {
    #[serde(flatten)]
    summary: Summary,
    #[serde(skip)]
    deliveries: Vec<String>,
    #[serde(skip)]
    records: Vec<u8>,
}

pub(super) fn run(demo_stores: &DemoStores) -> Result<Report> {
    let store = demo_stores.open("local")?;
    let mut report = Report::default();
    for line in SAMPLE.lines() {
        let transaction = Transaction::from_json(line)?;
        let outcome = store.apply(&transaction)?;
        report.summary.count(&outcome);
        report.deliveries.extend(describe_writes(&transaction, &outcome));
    }
    for record in store.view().records() {
        applyonce_server::json::write_record(&record?, &mut report.records)?;
        report.records.push(b'\n');
    }
    Ok(report)
}

/// Returns a row for each write.
fn describe_writes(transaction: &Transaction, outcome: &Outcome) -> Vec<String> {
    let header = transaction.header();
    let rows = transaction.writes().enumerate().map(|(index, write)| {
        let identity = format!("{} {}", header.origin, header.log_key);
        let identity = if index == 0 { &identity } else { "" };
        let target = format!("{} {}/{}", write.op.name(), write.table, write.key.escape_ascii());
        format_row(
            identity,
            &header.version_of(&write),
            &target,
            describe_outcome(outcome.writes().get(index)),
        )
    });
    rows.collect()
}

fn format_row(identity: &str, version: &dyn fmt::Display, write: &str, outcome: &str) -> String {
    format!("{identity:<10}{version:>7}  {write:<22}{outcome}")
}

fn describe_outcome(outcome: Option<&WriteOutcome>) -> &'static str {
    match outcome {
        None => "duplicate: seen before, so nothing is written",
        Some(WriteOutcome::Applied) => "applied",
        Some(WriteOutcome::Merged) => "late: merged beneath newer writes",
        Some(WriteOutcome::Superseded) => "late: newer writes have replaced it",
        Some(WriteOutcome::NoOp) => "dropped: it repeats the write before it",
        Some(WriteOutcome::Rejected(rejection)) => match rejection.reason {
            RejectionReason::Tombstone => "rejected: older than the delete",
            _ => "rejected: the record has been forgotten",
        },
        Some(other) => other.name(),
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "Applying a sample stream to a new store.\n")?;
        writeln!(f, "{}", format_row("identity", &"version", "write", "outcome"))?;
        writeln!(f, "{}\n\n{}. The records:\n", self.deliveries.join("\n"), self.summary)?;
        f.write_str(&String::from_utf8_lossy(&self.records))
    }
}
