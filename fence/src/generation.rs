//! The counter that identifies a shard's epochs.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A number that increases whenever a shard's lease or host changes. The *epoch* of a lease or
/// token is the generation that it was issued under.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Generation(pub u64);

impl fmt::Display for Generation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}
