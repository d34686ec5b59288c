//! Segment files: their directory, their encoding and how they are scanned. The other modules of
//! the log build on this one.

pub(super) mod annotated_fs;
pub(super) mod directory;
pub(super) mod file;
pub(super) mod frame;
pub(super) mod overlay;
pub(super) mod revocable;
pub(super) mod scan;
pub(super) mod sector_copy;
pub(super) mod tail;
