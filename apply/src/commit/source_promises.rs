//! The limits that ordered sources and running imports put on the horizon.

use std::sync::Arc;

use applyonce_audit::{Origin, Version};
use foldhash::HashMap;

/// The ordered sources and the imports that have been opened.
#[derive(Default)]
pub struct SourcePromises {
    /// For each source, the version at or below which it will send no more writes.
    promises: HashMap<Origin, Option<Version>>,
    /// Each running import holds a clone.
    import_guard: Arc<()>,
}

impl SourcePromises {
    /// Registers the source for `origin`, which has promised nothing yet.
    pub fn add_source(&mut self, origin: &str) {
        self.promises.insert(origin.into(), None);
    }

    pub fn is_source(&self, origin: &str) -> bool {
        self.promises.contains_key(origin)
    }

    pub fn get_promise_mut(&mut self, origin: &str) -> Option<&mut Option<Version>> {
        self.promises.get_mut(origin)
    }

    /// The version that every source has promised, if there is one.
    pub fn get_lowest_promise(&self) -> Option<Version> {
        self.promises.values().copied().min().flatten()
    }

    /// Clears all promises, because recovery may have discarded the transactions that they rely on.
    pub(super) fn withdraw_promises(&mut self) {
        self.promises.values_mut().for_each(|promise| *promise = None);
    }

    /// An import runs until the returned guard is dropped.
    pub fn start_import(&self) -> Arc<()> {
        Arc::clone(&self.import_guard)
    }

    pub fn has_running_import(&self) -> bool {
        Arc::strong_count(&self.import_guard) > 1
    }
}
