//! What a row lacks of its record's *body*: the fields that are not stub fields. A projected write
//! has only the stub fields, and dropping a body turns every write into a projected one.

use applyonce_audit::Version;
use serde::{Deserialize, Serialize};

/// The writes whose body a row lacks. The default is a complete row.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Gaps {
    pub lacks_base: bool,
    /// The number of projected patches, each of which has a row in [`Slot::Gap`](super::Slot::Gap).
    pub patch_count: u64,
    /// The writes above this version have not been collected, so each is held or is a known gap.
    pub exact_above: Option<Version>,
    /// Whether a collected write was projected. Only a complete copy of the row can replace it.
    pub lacks_collected: bool,
}

impl Gaps {
    pub fn is_empty(&self) -> bool {
        !self.lacks_base && self.patch_count == 0 && !self.lacks_collected
    }

    /// Records that a write of `version` has been collected.
    pub fn include_collected(&mut self, version: Version) {
        if !self.is_empty() {
            self.lacks_collected = true;
            self.exact_above = self.exact_above.max(Some(version));
        }
    }
}
