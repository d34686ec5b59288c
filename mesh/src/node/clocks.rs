//! Comparing this node's clock with its peers'.

use std::time::Duration;

use applyonce::Time;

use super::Node;
use crate::peer::ClockSample;

impl ClockSample {
    /// The peer's clock minus `own_time`, which was read at `now`.
    pub fn get_offset_ms(&self, now: Duration, own_time: Time) -> i64 {
        let elapsed_ms = now.saturating_sub(self.received_at).as_millis() as i64;
        let peer_ms = (self.time.0 / 1000).cast_signed().saturating_add(elapsed_ms);
        peer_ms - (own_time.0 / 1000).cast_signed()
    }
}

impl Node {
    /// Returns this node's clock minus the median of the distant clocks, unless most known clocks
    /// are within `max_clock_skew` of it.
    pub(super) fn measure_clock_skew(&self) -> Option<i64> {
        // Sequence versions do not depend on the clock.
        self.store.clock_version()?;
        let own_time = self.store.now();
        let mut agreeing_count = 1;
        let mut far_offsets_ms = Vec::new();
        for peer in self.peers.values() {
            let Some(sample) = peer.clock else { continue };
            let offset_ms = sample.get_offset_ms(self.now, own_time);
            let limit = self.config.max_clock_skew.saturating_add(sample.max_age);
            if Duration::from_millis(offset_ms.unsigned_abs()) <= limit {
                agreeing_count += 1;
            } else if peer.is_reachable {
                // An unreachable peer's clock may have been corrected since.
                far_offsets_ms.push(offset_ms);
            }
        }
        if far_offsets_ms.len() < agreeing_count {
            return None;
        }
        far_offsets_ms.sort_unstable();
        far_offsets_ms.get(far_offsets_ms.len() / 2).map(|median| -median)
    }
}
