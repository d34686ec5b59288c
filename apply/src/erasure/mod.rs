//! Forgetting, in two stages. The commit of a forget is the *logical* one: no read yields the
//! payload any more. A later purge is the *physical* one: no file of the store holds it.

mod certificate;
mod change_images;
mod copies;
mod copies_file;
mod dropped_bodies;
mod forgets;
mod large_values;
mod markers;
mod purge;
mod purger;

pub use certificate::Certificate;
pub use copies::{CopyKind, CopyRecorder, EarlierCopy, RecordedCopy, StoredCopy};
pub use forgets::{Forget, Stage, read_forgets_of};
pub use markers::{Marker, find_highest_unforgotten};
pub use purge::Purge;
pub use purger::Purger;
