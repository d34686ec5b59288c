//! Counting outcomes, for the status and for `metrics`.

use applyonce_audit::Origin;
use serde::{Deserialize, Serialize};

use super::origin::get_origin_node;
use super::outcome::WriteOutcome;

/// How many transactions and writes had each outcome.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Counts {
    /// New transactions.
    pub applied: u64,
    /// Transactions seen before.
    pub duplicates: u64,
    /// Writes that took full effect.
    pub writes_applied: u64,
    /// Late writes that were merged under newer ones.
    pub writes_merged: u64,
    /// Late writes that newer ones had already overwritten completely.
    pub writes_superseded: u64,
    /// Deletes, invalidates and relocates that only repeated the write before them.
    pub writes_no_op: u64,
    /// Writes below a tombstone or forget marker.
    pub writes_rejected: u64,
    /// Patches with an add, max or min on a field that is not a number.
    pub writes_not_a_number: u64,
    /// Patches with an operand that a merge function refused.
    #[serde(default)]
    pub writes_merge_refused: u64,
    /// Patches on an update-only table that found no record.
    #[serde(default)]
    pub writes_no_record: u64,
    /// Writes whose version was more than 30 seconds ahead of the clock.
    pub ahead_of_clock: u64,
}

/// Accumulates counts in plain integers and reports them once per frame, because a `metrics` call
/// costs about as much as rejecting a duplicate.
#[derive(Default)]
pub struct OutcomeCounters {
    pub total: Counts,
    pub unreported: Counts,
    duplicates: foldhash::HashMap<Origin, u64>,
}

impl OutcomeCounters {
    pub fn count_applied(&mut self, writes: &[WriteOutcome]) {
        let counts = &mut self.unreported;
        counts.applied += 1;
        for write in writes {
            *match write {
                WriteOutcome::Applied | WriteOutcome::Unrecorded => &mut counts.writes_applied,
                WriteOutcome::Merged => &mut counts.writes_merged,
                WriteOutcome::Superseded => &mut counts.writes_superseded,
                WriteOutcome::NotANumber => &mut counts.writes_not_a_number,
                WriteOutcome::MergeRefused => &mut counts.writes_merge_refused,
                WriteOutcome::NoRecord => &mut counts.writes_no_record,
                WriteOutcome::NoOp => &mut counts.writes_no_op,
                WriteOutcome::Rejected(_) => &mut counts.writes_rejected,
            } += 1;
        }
    }

    pub fn count_duplicate(&mut self, origin: &str) {
        match self.duplicates.get_mut(origin) {
            Some(count) => *count += 1,
            None => _ = self.duplicates.insert(origin.into(), 1),
        }
    }

    /// Adds the unreported counts to `total` and to the `metrics` counters.
    pub fn report(&mut self) {
        let Self { total, unreported, duplicates } = self;
        for (origin, count) in duplicates.drain() {
            total.duplicates += count;
            // A label per origin would create a new time series at every restart.
            let origin = get_origin_node(&origin).to_owned();
            metrics::counter!("applyonce_duplicates_total", "origin" => origin).increment(count);
        }
        let increments = std::mem::take(unreported);
        macro_rules! report {
            ($($count:ident: $($metric:expr $(=> $value:expr)?),+;)+) => {$(
                if increments.$count > 0 {
                    total.$count += increments.$count;
                    metrics::counter!($($metric $(=> $value)?),+).increment(increments.$count);
                }
            )+};
        }
        report! {
            applied: "applyonce_applied_total";
            writes_applied: "applyonce_writes_total", "outcome" => "applied";
            writes_merged: "applyonce_writes_total", "outcome" => "merged";
            writes_superseded: "applyonce_writes_total", "outcome" => "superseded";
            writes_no_op: "applyonce_writes_total", "outcome" => "no_op";
            writes_rejected: "applyonce_writes_total", "outcome" => "rejected";
            writes_not_a_number: "applyonce_writes_total", "outcome" => "not_a_number";
            writes_merge_refused: "applyonce_writes_total", "outcome" => "merge_refused";
            writes_no_record: "applyonce_writes_total", "outcome" => "no_record";
            ahead_of_clock: "applyonce_ahead_of_clock_total";
        }
    }
}
