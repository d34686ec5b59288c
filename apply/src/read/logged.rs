//! A transaction as the log's readers get it, with the outcome of each write.

use applyonce_audit::{
    Position, Residency, ResidencyRef, Transaction, Write, codec, split_outcomes,
};

use crate::error::{Error, Result};
use crate::model::WriteOutcome;

/// A transaction as the log holds it: without no-ops, and with `erased` for what is forgotten.
///
/// The log also holds the writes that changed nothing in this store, because another store may
/// need them. To act on changes, use [`effective_writes`](Self::effective_writes).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Logged {
    /// Its position in this store's log.
    pub position: Position,
    /// The transaction, ready to be applied elsewhere.
    pub transaction: Transaction,
    /// The indexes and outcomes of the writes that were not simply applied, in order. `None` if
    /// format 1 logged the transaction.
    exceptions: Option<Vec<(usize, WriteOutcome)>>,
    /// The residency that each patch and publish was committed under, if it had one, by index.
    residencies: Vec<(usize, Residency)>,
}

impl Logged {
    pub(crate) fn decode(position: Position, entry: &[u8]) -> Result<Self> {
        let (encoded, outcomes) = split_outcomes(entry);
        let mut exceptions = outcomes.map(|_| Vec::new());
        let mut residencies = Vec::new();
        if let Some(mut trailer @ [_, ..]) = outcomes {
            exceptions = Some(codec::take(&mut trailer).ok_or(Error::DamagedRow("log entry"))?);
            if !trailer.is_empty() {
                let decoded: Vec<(usize, ResidencyRef)> =
                    codec::decode(trailer).ok_or(Error::DamagedRow("log entry"))?;
                residencies.extend(decoded.into_iter().map(|(index, nodes)| (index, nodes.into())));
            }
        }
        let transaction = Transaction::decode(encoded.to_vec())?;
        Ok(Self { position, transaction, exceptions, residencies })
    }

    pub(crate) fn get_residency(&self, index: usize) -> ResidencyRef<'_> {
        let found = self.residencies.binary_search_by_key(&index, |(index, _)| *index);
        found.map(|found| self.residencies[found].1.as_ref()).unwrap_or_default()
    }

    /// Each write, with its outcome in this store.
    pub fn writes(&self) -> impl Iterator<Item = (Write<'_>, &WriteOutcome)> {
        let writes = self.transaction.writes().enumerate();
        writes.map(|(index, write)| (write, self.get_outcome(index)))
    }

    /// The writes that were neither rejected nor superseded. A late one was merged under newer
    /// writes, so read the record for its current state.
    pub fn effective_writes(&self) -> impl Iterator<Item = Write<'_>> {
        self.writes().filter(|(_, outcome)| outcome.has_effect()).map(|(write, _)| write)
    }

    /// The same entry, with only the writes for which `keep` is true.
    pub fn only(&self, mut keep: impl FnMut(&Write) -> bool) -> Self {
        self.filter_writes(|write, _| keep(write))
    }

    /// The same entry, with only the writes for whose outcome `keep` is true.
    pub fn only_outcomes(&self, mut keep: impl FnMut(&WriteOutcome) -> bool) -> Self {
        self.filter_writes(|_, outcome| keep(outcome))
    }

    fn filter_writes(&self, mut keep: impl FnMut(&Write, &WriteOutcome) -> bool) -> Self {
        let mut transaction = Transaction::with_header(&self.transaction.header());
        let mut exceptions = Vec::new();
        let mut residencies = Vec::new();
        let kept = self.writes().enumerate().filter(|(_, (write, outcome))| keep(write, outcome));
        for (index, (old_index, (write, outcome))) in kept.enumerate() {
            let residency = self.get_residency(old_index);
            if !residency.is_empty() {
                residencies.push((index, residency.into()));
            }
            transaction.push(write);
            if *outcome != WriteOutcome::Applied {
                exceptions.push((index, outcome.clone()));
            }
        }
        let exceptions = self.exceptions.is_some().then_some(exceptions);
        Self { position: self.position, transaction, exceptions, residencies }
    }

    /// Appends the transaction as JSON, with an `outcome` in each write that was not simply
    /// applied. [`Transaction::from_json`] reads it back, and ignores the outcomes.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        let get_name = |index| match self.get_outcome(index) {
            WriteOutcome::Applied => None,
            outcome => Some(outcome.name()),
        };
        self.transaction.write_json_with_outcomes(get_name, out);
    }

    fn get_outcome(&self, index: usize) -> &WriteOutcome {
        let Some(exceptions) = &self.exceptions else { return &WriteOutcome::Unrecorded };
        match exceptions.binary_search_by_key(&index, |(index, _)| *index) {
            Ok(found) => &exceptions[found].1,
            Err(_) => &WriteOutcome::Applied,
        }
    }
}
