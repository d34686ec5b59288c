//! Views that outlive their memtable. They pin its memory and an old state of the engine, so they
//! can be listed and expired.

use std::panic::Location;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::{BufferState, Generation, WriteBuffer};

/// A generation that a freeze has replaced.
pub(super) struct OutdatedGeneration {
    generation: Weak<Generation>,
    since: Instant,
    bytes: usize,
}

/// The views that pin one outdated memtable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutdatedViews {
    /// The source locations that took the views.
    pub taken_at: Vec<&'static Location<'static>>,
    /// The time since their memtable was frozen.
    pub age: Duration,
    /// The memory that they pin.
    pub bytes: usize,
}

impl OutdatedGeneration {
    fn describe_views(&self) -> Option<OutdatedViews> {
        let taken_at = self.generation.upgrade()?.list_view_locations();
        Some(OutdatedViews { taken_at, age: self.since.elapsed(), bytes: self.bytes })
    }

    fn expire(&self) {
        if let Some(generation) = self.generation.upgrade() {
            generation.expire();
        }
    }
}

impl BufferState {
    /// Makes `next` the current generation. `bytes` is the size of the previous one's memtable.
    pub(super) fn advance_generation(&mut self, next: Arc<Generation>, bytes: usize) {
        let generation = Arc::downgrade(&self.current);
        self.current = next;
        self.outdated.retain(|outdated| outdated.generation.strong_count() > 0);
        self.outdated.push(OutdatedGeneration { generation, since: Instant::now(), bytes });
    }

    pub(super) fn expire_outdated(&mut self) {
        for outdated in self.outdated.drain(..) {
            outdated.expire();
        }
    }
}

impl WriteBuffer {
    /// The outdated views that still exist, oldest first.
    pub fn list_outdated_views(&self) -> Vec<OutdatedViews> {
        let state = self.inner.state.lock();
        state.outdated.iter().filter_map(OutdatedGeneration::describe_views).collect()
    }

    /// Expires the oldest views until none has been outdated for `max_age` and the rest pin at
    /// most `max_bytes`. Returns those that it expired.
    pub fn expire_views(&self, max_age: Duration, max_bytes: usize) -> Vec<OutdatedViews> {
        let mut state = self.inner.state.lock();
        state.outdated.retain(|outdated| outdated.generation.strong_count() > 0);
        let mut pinned_bytes: usize = state.outdated.iter().map(|outdated| outdated.bytes).sum();
        let mut expired_count = 0;
        for outdated in &state.outdated {
            if pinned_bytes <= max_bytes && outdated.since.elapsed() < max_age {
                break;
            }
            pinned_bytes -= outdated.bytes;
            expired_count += 1;
        }
        let expired = Vec::from_iter(state.outdated.drain(..expired_count));
        drop(state);
        let mut expired_views = Vec::new();
        for outdated in expired {
            expired_views.extend(outdated.describe_views());
            outdated.expire();
        }
        expired_views
    }
}
