//! The aggregated results of a campaign. These types define the format of `chaos --json`.

use std::time::{Duration, Instant};

use serde::Serialize;

use crate::cycle::{Cycle, Evidence};
use crate::history::{WriteAttempt, WriteOutcome};
use crate::plan::{Fault, Plan, format_argument};

/// The minimum fraction of each fault's cycles that must converge.
pub const PASS_THRESHOLD: f64 = 0.995;
const TIMELINE_SLICE_COUNT: u32 = 240;

/// The results of a campaign. `Display` formats them as a table, and `Serialize` as one object.
#[derive(Debug, Serialize)]
pub struct Report {
    /// Whether at least 0.995 of each fault's cycles converged.
    pub passed: bool,
    #[serde(rename = "pass_mark")]
    pass_threshold: f64,
    pub(super) engine: String,
    #[serde(rename = "nodes")]
    pub(super) node_count: usize,
    pub(super) seed: u32,
    pub(super) duration_ms: f64,
    #[serde(rename = "classes")]
    pub(super) faults: Vec<FaultSummary>,
    pub(super) cycles: Vec<CycleSummary>,
    /// The writes, grouped by start time into equal slices of `duration_ms`.
    pub(super) timeline: Vec<WriteStatistics>,
}

/// The totals over all cycles of one fault.
#[derive(Debug, Serialize)]
pub struct FaultSummary {
    pub fault: Fault,
    pub injected_by: String,
    pub cycles: usize,
    pub converged: usize,
    /// `converged` divided by `cycles`.
    pub convergence: f64,
    /// The longest time from a cycle's last write to its convergence.
    pub slowest_heal_ms: Option<f64>,
    pub writes: WriteStatistics,
    pub evidence: Evidence,
}

/// One cycle, with times relative to the start of the campaign.
#[derive(Debug, Serialize)]
pub struct CycleSummary {
    pub number: usize,
    pub fault: Fault,
    pub targets: Vec<String>,
    pub injected_at_ms: f64,
    pub healed_at_ms: f64,
    pub evidence: Evidence,
    pub failure: Option<String>,
}

/// Counts by outcome, and latency percentiles of the acknowledged writes.
#[derive(Debug, Serialize)]
pub struct WriteStatistics {
    pub answered_200: usize,
    pub answered_202: usize,
    pub unanswered: usize,
    pub p50_ms: Option<f64>,
    pub p99_ms: Option<f64>,
}

impl Report {
    pub(crate) fn new(plan: &Plan, start: Instant, cycles: &[Cycle]) -> Self {
        let duration = start.elapsed();
        let faults: Vec<_> =
            plan.faults.iter().map(|&fault| FaultSummary::new(fault, plan, cycles)).collect();
        let slice_duration = duration / TIMELINE_SLICE_COUNT;
        let mut slices = vec![Vec::new(); TIMELINE_SLICE_COUNT as usize];
        let last_index = slices.len() - 1;
        for attempt in cycles.iter().flat_map(|cycle| &cycle.attempts) {
            let index = (attempt.started_at - start).div_duration_f64(slice_duration) as usize;
            slices[index.min(last_index)].push(attempt);
        }
        Self {
            passed: faults.iter().all(|summary| summary.convergence >= PASS_THRESHOLD),
            pass_threshold: PASS_THRESHOLD,
            engine: format_argument(&plan.engine),
            node_count: plan.node_count,
            seed: plan.seed,
            duration_ms: to_milliseconds(duration),
            faults,
            cycles: cycles.iter().map(|cycle| CycleSummary::new(cycle, start)).collect(),
            timeline: slices.iter().map(|attempts| WriteStatistics::new(attempts)).collect(),
        }
    }

    pub(super) fn failed_cycles(&self) -> impl Iterator<Item = &CycleSummary> {
        self.cycles.iter().filter(|cycle| cycle.failure.is_some())
    }
}

impl FaultSummary {
    fn new(fault: Fault, plan: &Plan, all_cycles: &[Cycle]) -> Self {
        let cycles: Vec<_> = all_cycles.iter().filter(|cycle| cycle.fault == fault).collect();
        debug_assert!(!cycles.is_empty(), "`Plan::validate` requires a cycle of each fault");
        let convergence_times: Vec<_> =
            cycles.iter().filter_map(|cycle| cycle.result.clone().ok()).collect();
        let attempts: Vec<_> = cycles.iter().flat_map(|cycle| &cycle.attempts).collect();
        let mut evidence = Evidence::new();
        for (name, count) in cycles.iter().flat_map(|cycle| &cycle.evidence) {
            *evidence.entry(name).or_default() += count;
        }
        Self {
            fault,
            injected_by: describe_injection(fault, plan.is_privileged),
            cycles: cycles.len(),
            converged: convergence_times.len(),
            convergence: convergence_times.len() as f64 / cycles.len() as f64,
            slowest_heal_ms: convergence_times.into_iter().max().map(to_milliseconds),
            writes: WriteStatistics::new(&attempts),
            evidence,
        }
    }
}

impl CycleSummary {
    fn new(cycle: &Cycle, campaign_start: Instant) -> Self {
        Self {
            number: cycle.number,
            fault: cycle.fault,
            targets: cycle.target_names.clone(),
            injected_at_ms: to_milliseconds(cycle.fault_interval.start - campaign_start),
            healed_at_ms: to_milliseconds(cycle.fault_interval.end - campaign_start),
            evidence: cycle.evidence.clone(),
            failure: cycle.result.clone().err(),
        }
    }
}

impl WriteStatistics {
    fn new(attempts: &[&WriteAttempt]) -> Self {
        let count = |outcome| attempts.iter().filter(|attempt| attempt.outcome == outcome).count();
        let mut latencies: Vec<_> = attempts
            .iter()
            .filter(|attempt| attempt.is_acknowledged())
            .map(|attempt| attempt.finished_at - attempt.started_at)
            .collect();
        latencies.sort();
        let get_percentile =
            |percent| latencies.get(latencies.len() * percent / 100).copied().map(to_milliseconds);
        Self {
            answered_200: count(WriteOutcome::Replicated),
            answered_202: count(WriteOutcome::UnderReplicated),
            unanswered: count(WriteOutcome::Indeterminate) + count(WriteOutcome::ConfirmedByRead),
            p50_ms: get_percentile(50),
            p99_ms: get_percentile(99),
        }
    }
}

fn describe_injection(fault: Fault, is_privileged: bool) -> String {
    let filter = if is_privileged { "nftables" } else { "a loopback proxy" };
    match fault {
        Fault::KillPrimaryMidWrite => format!(
            "SIGKILL once a write is readable on its node, while {filter} keeps its quorum away"
        ),
        Fault::PartitionMinority => {
            format!("{filter} discards all traffic between a minority and the rest")
        }
        Fault::DropRandomAcks if is_privileged => {
            format!("{filter} drops data packets to one node at random")
        }
        Fault::DropRandomAcks => {
            format!("{filter} discards traffic to one node at random, then cuts the connection")
        }
        Fault::ClockSkewPeer if is_privileged => "one node is restarted under libfaketime".into(),
        Fault::ClockSkewPeer => "one node is restarted with clock_offset_ms".into(),
    }
}

fn to_milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}
