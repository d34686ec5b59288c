//! Moving a store's state as a whole: snapshots, backups and lists of forget markers.
//!
//! All three use one stream format, of stored rows. A reader builds a staging engine beside the
//! store's own, and switches to it by saving the manifest.

mod export;
mod forks;
mod install;
mod large_values;
mod loader;
mod merger;
mod relay;
mod restore;
mod staging_store;
mod stream;

pub use export::{PreparedSnapshot, write_backup, write_markers, write_snapshot};
pub use install::{InstallMode, install_snapshot};
pub use merger::LateWrites;
pub use restore::{Markers, restore_files};
pub use stream::{Kind, StreamReader};
