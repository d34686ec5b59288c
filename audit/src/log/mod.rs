//! The log: checksummed segment files, appended to by one [`Writer`] and synced in groups.
//!
//! A segment is a header followed by frames, and a frame is a header followed by entries. Each
//! entry has a [`Position`](crate::Position). A frame is atomic, and one sync covers a group of
//! frames. Each full segment has an index from identity to entry, which can be rebuilt. Any segment
//! may end in zeros. The last one also holds copies of its last sector.

mod error;
mod index;
mod read;
mod repair;
mod segment;
mod watch;
mod write;

pub use error::{Damage, Error, Result};
pub use index::memory::IndexEntry;
pub use read::Reader;
pub use repair::integrity_scan::{Loss, ScanItem};
pub use repair::repairer::LogRepairer;
pub use segment::directory::LogDirectory;
pub use segment::frame::{Entry, FRAME_BYTES};
pub use watch::Watcher;
pub use write::group::{Log, Ticket};
pub use write::pruning::SegmentSize;
pub use write::replacement::{LogBuilder, Replacement};
pub use write::writer::Writer;
