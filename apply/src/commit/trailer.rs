//! Encoding the outcomes of a transaction's writes for the log.

use std::borrow::Cow;

use applyonce_audit::{ALL_APPLIED_TRAILER, Residency, encode_trailer};

use crate::model::WriteOutcome;

/// The trailer for a transaction whose writes have these `outcomes`. `residencies` has the index
/// and the residency of each patch and publish that has one.
pub fn encode_outcomes(
    outcomes: &[WriteOutcome],
    residencies: &[(usize, Residency)],
) -> Cow<'static, [u8]> {
    let indexed = outcomes.iter().enumerate();
    let exceptions = indexed.filter(|(_, outcome)| !matches!(outcome, WriteOutcome::Applied));
    let exceptions: Vec<_> = exceptions.collect();
    if !residencies.is_empty() {
        let residencies = residencies.iter().map(|(index, residency)| (index, residency.as_ref()));
        encode_trailer(&(exceptions, residencies.collect::<Vec<_>>())).into()
    } else if exceptions.is_empty() {
        ALL_APPLIED_TRAILER.into()
    } else {
        encode_trailer(&exceptions).into()
    }
}
