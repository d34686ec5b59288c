//! The trailer that follows a transaction in the log, with the outcomes of its writes.
//!
//! An encoded transaction ends in a zero byte and a trailer never does, so an entry is split from
//! its end, without decoding the transaction.

use crate::codec;

/// Ends a trailer that has no outcomes, because every write was applied.
const ALL_APPLIED: u8 = 1;
/// Ends a trailer that has outcomes, followed by their length as a little-endian `u32`.
const WITH_OUTCOMES: u8 = 2;

/// The trailer of a transaction whose writes were all applied.
pub const ALL_APPLIED_TRAILER: &[u8] = &[ALL_APPLIED];

/// Encodes the trailer that holds `outcomes`.
pub fn encode_trailer(outcomes: &impl serde::Serialize) -> Vec<u8> {
    let mut trailer = codec::encode(outcomes);
    let length = trailer.len() as u32;
    trailer.extend(length.to_le_bytes());
    trailer.push(WITH_OUTCOMES);
    trailer
}

/// Splits a log entry into the encoded transaction and the encoded outcomes.
///
/// The outcomes are empty if every write was applied, and `None` in an entry of format 1, which
/// has no trailer. A malformed trailer stays with the transaction, which then fails to decode.
#[inline]
pub fn split_outcomes(entry: &[u8]) -> (&[u8], Option<&[u8]>) {
    let parts = match entry.split_last() {
        Some((&ALL_APPLIED, transaction)) => Some((transaction, &[][..])),
        Some((&WITH_OUTCOMES, rest)) => rest.split_last_chunk().and_then(|(rest, length)| {
            rest.split_at_checked(rest.len().checked_sub(u32::from_le_bytes(*length) as usize)?)
        }),
        _ => None,
    };
    match parts {
        Some((transaction, outcomes)) => (transaction, Some(outcomes)),
        None => (entry, None),
    }
}
