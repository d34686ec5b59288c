//! Public log positions.
//!
//! The log's files, and all stored rows, number entries consecutively from 1. A restored or
//! re-created store uses those numbers again for other entries, so the API adds an offset to them.
//! Raising the offset moves all valid positions above those that earlier readers can hold.

use std::ops::Range;
use std::time::SystemTime;

use applyonce_audit::Position;
use serde::{Deserialize, Serialize};

use super::metadata::Meta;
use crate::error::Result;

/// The clock readings, in microseconds, that can serve as a base: the years 2001 to 2223. No store
/// counts up to the start, and the end leaves positions below 2^53, where JSON numbers are exact.
const USABLE_CLOCK_MICROS: Range<u64> = 1_000_000_000_000_000..8_000_000_000_000_000;
/// Without a usable clock, positions skip at least this many numbers and fewer than twice as many.
const MIN_RANDOM_GAP: u64 = 1 << 40;
/// The difference between public positions and those in the log's files.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct PositionOffset(pub u64);

impl Meta for PositionOffset {
    const NAME: &str = "position offset";
}

impl PositionOffset {
    pub fn to_public(self, internal: Position) -> Position {
        Position(internal.0.saturating_add(self.0))
    }

    /// `None` for a position below the log's first number.
    pub fn to_internal(self, public: Position) -> Option<Position> {
        let internal = public.0.max(1).checked_sub(self.0)?;
        (internal > 0).then_some(Position(internal))
    }

    /// The offset under which the internal position `first_valid` is above every public position
    /// of this store, whose log ends before `end`, and of any store that it replaces. The caller
    /// must have readers rejected below `first_valid`.
    pub fn rebase(self, first_valid: Position, end: Position) -> Result<Self> {
        // Not the store's `Clock`: that may be simulated, and the base must differ on each call.
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let now_micros = u64::try_from(since_epoch.as_micros()).unwrap_or(u64::MAX);
        let random = getrandom::u64().map_err(std::io::Error::from)?;
        let base = choose_base(self.to_public(end).0, now_micros, random);
        Ok(Self(base.saturating_sub(first_valid.0)))
    }
}

fn choose_base(public_end: u64, now_micros: u64, random: u64) -> u64 {
    if now_micros > public_end && USABLE_CLOCK_MICROS.contains(&now_micros) {
        return now_micros;
    }
    // The replaced store may have logged past `public_end`, and the clock cannot tell how far.
    let gap = MIN_RANDOM_GAP + random % MIN_RANDOM_GAP;
    public_end.max(USABLE_CLOCK_MICROS.start).saturating_add(gap)
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: u64 = 1_800_000_000_000_000;

    #[test]
    fn the_base_is_the_clock_unless_that_is_behind_the_log_or_implausible() {
        assert_eq!(choose_base(500, NOW, 7), NOW);
        assert_eq!(choose_base(NOW + 1, NOW, 7), NOW + 1 + MIN_RANDOM_GAP + 7);
        for now_micros in [600, u64::MAX] {
            let expected = USABLE_CLOCK_MICROS.start + MIN_RANDOM_GAP + 7;
            assert_eq!(choose_base(500, now_micros, 7), expected);
        }
    }
}
