//! Selecting the logged writes that had certain outcomes.

use std::str::FromStr;

use applyonce::Logged;

const NAMES: [&str; 7] =
    ["applied", "merged", "superseded", "rejected", "not_a_number", "merge_refused", "no_record"];

/// A set of outcomes, written as their names with commas between them.
#[derive(Clone, Debug)]
pub struct OutcomeFilter(Vec<&'static str>);

/// A name that is no outcome.
#[derive(Debug, thiserror::Error)]
#[error("an outcome must be one of {}", NAMES.join(", "))]
pub struct UnknownOutcome;

impl FromStr for OutcomeFilter {
    type Err = UnknownOutcome;

    fn from_str(text: &str) -> Result<Self, UnknownOutcome> {
        let find = |name| NAMES.into_iter().find(|known| *known == name).ok_or(UnknownOutcome);
        text.split(',').map(find).collect::<Result<_, _>>().map(Self)
    }
}

impl OutcomeFilter {
    /// The transaction with only the selected writes, or `None` if it has none.
    pub fn select_writes(&self, logged: &Logged) -> Option<Logged> {
        let selected = logged.only_outcomes(|outcome| self.0.contains(&outcome.name()));
        let has_writes = selected.writes().next().is_some();
        has_writes.then_some(selected)
    }
}
