//! The oracle: computes the values that a record may have from the clients' writes alone, without
//! any version or digest that a node reports.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

/// The value of a record's only field, or `None` if the record does not exist.
pub type RecordValue = Option<i64>;

#[derive(Clone, Copy)]
pub enum Operation {
    Put(i64),
    Delete,
    /// Adds to a counter. A counter's key receives no other operation.
    Add(i64),
}

#[derive(Clone, PartialEq)]
pub enum WriteOutcome {
    /// Status 200: committed on a quorum.
    Replicated,
    /// Status 202 with the reason `quorum_not_met`: committed on at least the node.
    UnderReplicated,
    /// Sent without a response, so it may or may not have committed.
    Indeterminate,
    /// Sent without a response, but a read returned its value, so it committed.
    ConfirmedByRead,
    /// Status 503, or never sent: not committed.
    Rejected,
    /// A response that no write may receive, with its description.
    Unexpected(String),
}

/// One write as its client observed it.
pub struct WriteAttempt {
    pub node: usize,
    pub key: String,
    pub operation: Operation,
    pub started_at: Instant,
    pub finished_at: Instant,
    pub outcome: WriteOutcome,
}

impl WriteAttempt {
    pub fn is_acknowledged(&self) -> bool {
        matches!(self.outcome, WriteOutcome::Replicated | WriteOutcome::UnderReplicated)
    }

    fn is_known_committed(&self) -> bool {
        self.is_acknowledged() || self.outcome == WriteOutcome::ConfirmedByRead
    }

    /// A node must order its own writes in real-time order, whatever its clock offset. Writes on
    /// different nodes within one cycle may take any order.
    fn supersedes(&self, earlier: &Self) -> bool {
        self.is_known_committed()
            && earlier.is_known_committed()
            && self.node == earlier.node
            && self.started_at > earlier.finished_at
    }
}

/// The state on which all nodes converged in the previous cycle.
#[derive(Default)]
pub struct History {
    converged_values: BTreeMap<String, RecordValue>,
}

impl History {
    pub fn set_converged_value(&mut self, key: String, value: RecordValue) {
        self.converged_values.insert(key, value);
    }

    /// Returns, for every key of this or an earlier cycle, the values that it may have once
    /// `attempts` have replicated to every node.
    pub fn compute_allowed_values(
        &self,
        attempts: &[WriteAttempt],
    ) -> BTreeMap<String, BTreeSet<RecordValue>> {
        let mut writes_by_key: BTreeMap<_, _> =
            self.converged_values.keys().map(|key| (key, Vec::new())).collect();
        for attempt in attempts {
            // The key of a rejected write gets an entry too, so that it is checked to be unchanged.
            let writes = writes_by_key.entry(&attempt.key).or_default();
            if attempt.outcome != WriteOutcome::Rejected {
                writes.push(attempt);
            }
        }
        let mut allowed_values = BTreeMap::new();
        for (key, writes) in writes_by_key {
            let initial_value = self.converged_values.get(key).copied().flatten();
            allowed_values.insert(key.clone(), apply_writes(initial_value, &writes));
        }
        allowed_values
    }
}

/// Returns the possible results of `writes` to one key. Every node had `initial_value` before the
/// first of them started, so any committed put or delete must replace it.
fn apply_writes(initial_value: RecordValue, writes: &[&WriteAttempt]) -> BTreeSet<RecordValue> {
    let is_add = |write: &&WriteAttempt| matches!(write.operation, Operation::Add(_));
    debug_assert!(
        writes.iter().all(is_add) || !writes.iter().any(is_add),
        "a counter's key received a put or a delete"
    );
    let mut values = BTreeSet::from([initial_value]);
    let mut replacements = Vec::new();
    for write in writes {
        let replacement = match write.operation {
            Operation::Put(value) => Some(value),
            Operation::Delete => None,
            Operation::Add(amount) => {
                let sums = values.iter().map(|sum| Some(sum.unwrap_or(0) + amount)).collect();
                values = if write.is_known_committed() { sums } else { &values | &sums };
                continue;
            }
        };
        if write.is_known_committed() {
            values.clear();
        }
        if !writes.iter().any(|later| later.supersedes(write)) {
            replacements.push(replacement);
        }
    }
    values.extend(replacements);
    values
}
