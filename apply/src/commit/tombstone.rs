//! Rejecting late writes: a write below a tombstone or forget marker is never staged, and a
//! payload below a marker is never logged.

use applyonce_audit::{Op, Stamp, StampRef, TransactionRef};

use super::target::Target;
use crate::error::Result;
use crate::model::{Rejection, RejectionReason, WriteOutcome, WriteOutcomes};
use crate::storage::erase_write;

/// Raises the markers of `targets`, and returns each write's preliminary outcome: `Rejected` or
/// `Applied`. A forget also covers the writes that precede it in its own transaction.
pub fn reject_late_writes(
    transaction: &TransactionRef,
    targets: &mut [Target],
) -> Result<WriteOutcomes> {
    let mut outcomes = WriteOutcomes::with_capacity(transaction.writes.len());
    transaction.writes.iter().for_each(|_| outcomes.push(WriteOutcome::Applied));
    for target in targets {
        let forgets = target.writes.iter().filter(|&&index| transaction.writes[index].op.forgets());
        if let Some(forget) = forgets.map(|&index| transaction.stamp(index)).max()
            && target.marker.as_ref().is_none_or(|marker| marker.version < forget.version)
        {
            target.marker = Some(Box::new(forget.into()));
            target.raises_marker = true;
        }
        if target.stored.is_none() && target.marker.is_none() {
            continue;
        }
        let marker = target.marker.as_deref().map(Stamp::as_ref);
        let tombstone = target.row()?.tombstone();
        for &index in &target.writes {
            let is_message = matches!(transaction.writes[index].op, Op::Publish(_));
            let tombstone = if is_message { None } else { tombstone };
            if let Some(rejection) = check_late_write(transaction.stamp(index), marker, tombstone) {
                outcomes[index] = WriteOutcome::Rejected(Box::new(rejection));
            }
        }
    }
    Ok(outcomes)
}

fn check_late_write(
    write: StampRef,
    marker: Option<StampRef>,
    tombstone: Option<StampRef>,
) -> Option<Rejection> {
    let (reason, barrier) = match (marker, tombstone) {
        _ if write.is_forget => return None,
        (Some(marker), _) if write.version == marker.version => {
            (RejectionReason::SequenceCollision, marker)
        }
        (Some(marker), _) if write < marker => (RejectionReason::Forgotten, marker),
        (_, Some(tombstone)) if write < tombstone => (RejectionReason::Tombstone, tombstone),
        _ => return None,
    };
    Some(Rejection { reason, write: write.into(), barrier: barrier.into() })
}

/// The transaction's encoding without the payloads that its targets' markers cover, if any do.
pub fn redact_transaction(transaction: &TransactionRef, targets: &[Target]) -> Option<Vec<u8>> {
    if targets.iter().all(|target| target.marker.is_none()) {
        return None;
    }
    let mut redacted = transaction.clone();
    let mut has_erased = false;
    for target in targets {
        let Some(marker) = &target.marker else { continue };
        for &index in &target.writes {
            has_erased |=
                erase_write(&transaction.header, &mut redacted.writes[index], marker.version);
        }
    }
    has_erased.then(|| redacted.encode())
}
