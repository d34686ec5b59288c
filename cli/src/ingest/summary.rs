//! The summary that `apply` prints.

use std::fmt;

use applyonce::{Outcome, WriteOutcome};
use serde::Serialize;

use crate::output::format_count;

/// The counts of outcomes in a stream.
#[derive(Default, Serialize)]
pub struct Summary {
    pub applied: u64,
    duplicates: u64,
    /// Writes of applied transactions that were older than a tombstone or forget marker.
    rejected_writes: u64,
    /// Writes of applied transactions that newer writes had already replaced.
    superseded_writes: u64,
    /// Patches that left a field as it was, because it is not a number.
    not_a_number_writes: u64,
    /// Patches that left a field as it was, because the merge function refused the operand.
    merge_refused_writes: u64,
    /// Patches on update-only tables that found no record.
    no_record_writes: u64,
}

impl Summary {
    pub fn count(&mut self, outcome: &Outcome) {
        if outcome.is_applied() {
            self.applied += 1;
        } else {
            self.duplicates += 1;
        }
        for write in outcome.writes() {
            match write {
                WriteOutcome::Rejected(_) => self.rejected_writes += 1,
                WriteOutcome::Superseded => self.superseded_writes += 1,
                WriteOutcome::NotANumber => self.not_a_number_writes += 1,
                WriteOutcome::MergeRefused => self.merge_refused_writes += 1,
                WriteOutcome::NoRecord => self.no_record_writes += 1,
                _ => {}
            }
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let applied = format_count(self.applied, "transaction");
        write!(f, "{applied} applied, {} skipped", format_count(self.duplicates, "duplicate"))?;
        if self.rejected_writes > 0 {
            write!(f, ", {} rejected", format_count(self.rejected_writes, "late write"))?;
        }
        if self.superseded_writes > 0 {
            write!(
                f,
                ", {} superseded by newer ones",
                format_count(self.superseded_writes, "write")
            )?;
        }
        if self.not_a_number_writes > 0 {
            let writes = format_count(self.not_a_number_writes, "write");
            write!(f, ", {writes} could not add to or compare a field that is not a number")?;
        }
        if self.merge_refused_writes > 0 {
            let writes = format_count(self.merge_refused_writes, "write");
            write!(f, ", {writes} had an operand that the merge function refused")?;
        }
        if self.no_record_writes > 0 {
            let writes = format_count(self.no_record_writes, "write");
            write!(f, ", {writes} found no record to update")?;
        }
        Ok(())
    }
}
