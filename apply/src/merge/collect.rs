//! Garbage collection of one record's row, once no write can arrive at or below the horizon.

use applyonce_audit::{StampRef, Version};

use super::record::Merge;
use super::row::Row;
use super::rules::Rules;
use crate::error::Result;

/// What collection removes from a row.
#[derive(PartialEq)]
pub enum Collected {
    Nothing,
    /// Field stamps. This is the new row.
    Stamps(Vec<u8>),
    /// The whole row, which was only a tombstone.
    Everything,
}

/// Finds the garbage in `row`. Its operands at or below `horizon` must have been
/// [absorbed](Merge::absorb_operand).
pub fn collect_garbage(row: Row, rules: Rules, horizon: Version) -> Result<Collected> {
    let is_below_horizon = |stamp: &StampRef| stamp.version <= horizon;
    if row.tombstone().as_ref().is_some_and(is_below_horizon)
        && row.patched.or(row.relocated).is_none()
    {
        return Ok(Collected::Everything);
    }
    let is_collectable = |stamp: &StampRef| is_below_horizon(stamp) && !stamp.origin.is_empty();
    if row.is_pinned(&rules)
        || !row
            .histories()
            .any(|(_, history)| history.replaced.as_ref().is_some_and(is_collectable))
    {
        return Ok(Collected::Nothing);
    }
    let mut merge = Merge::new(row, rules);
    merge.collect_field_stamps(horizon);
    Ok(Collected::Stamps(merge.into_row()?))
}
