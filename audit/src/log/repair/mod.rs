//! Integrity scans of a log, and the repair of a damaged one.

pub(super) mod integrity_scan;
pub(super) mod repairer;
pub(super) mod salvage;
