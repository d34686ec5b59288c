//! The measurements of one completed cycle.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::history::WriteAttempt;
use crate::plan::Fault;

/// Named counts of the observations which show that a fault took effect.
pub type Evidence = BTreeMap<&'static str, u64>;

pub struct Cycle {
    /// The 1-based index among all cycles of the campaign.
    pub number: usize,
    pub fault: Fault,
    pub target_names: Vec<String>,
    /// From the injection of the fault to its removal.
    pub fault_interval: Range<Instant>,
    pub evidence: Evidence,
    pub attempts: Vec<WriteAttempt>,
    /// The time from the last write to convergence, or the message of the failed check.
    pub result: Result<Duration, String>,
}
