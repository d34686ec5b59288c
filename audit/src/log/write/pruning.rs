//! Lists segments with their sizes, and prunes full ones.

use std::collections::hash_map::Entry;
use std::ops::Range;

use crate::Position;
use crate::fs::UNFINISHED;
use crate::log::{Log, Result, Writer};

/// One segment of the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SegmentSize {
    /// The positions that it holds.
    pub positions: Range<Position>,
    /// The size of its file, without the 20 KiB that are reserved for sector copies.
    pub bytes: u64,
}

impl Log {
    /// The segments, oldest first. All but the last are full.
    ///
    /// # Errors
    ///
    /// Fails if the size of a segment cannot be read.
    pub fn segments(&self) -> Result<Vec<SegmentSize>> {
        // No segment is replaced while this is locked.
        let mut sizes = self.0.full_sizes.lock();
        let state = self.0.state.lock();
        let first_positions = state.segments.clone();
        let next = state.durable.next;
        let open_bytes = state.open.exclude_slots(state.durable.offset);
        drop(state);
        let mut segments = Vec::new();
        sizes.retain(|first, _| Some(first) >= first_positions.first());
        for pair in first_positions.windows(2) {
            let size = match sizes.entry(pair[0]) {
                Entry::Occupied(cached) => Ok(*cached.get()),
                Entry::Vacant(entry) => {
                    self.0.directory.measure_segment(pair[0]).map(|bytes| *entry.insert(bytes))
                }
            };
            match size {
                Ok(bytes) => segments.push(SegmentSize { positions: pair[0]..pair[1], bytes }),
                Err(_) if pair[0] < self.positions().start => {}
                Err(error) => return Err(error),
            }
        }
        let open = first_positions.last().map(|&first| first..next);
        segments.extend(open.map(|positions| SegmentSize { positions, bytes: open_bytes }));
        Ok(segments)
    }

    /// Deletes the files of the segments that [`Writer::prune`] has dropped, or that
    /// [`Writer::replace`] has merged into another. In a read-only log it does nothing.
    ///
    /// # Errors
    ///
    /// Fails if the directory cannot be listed or synced, or a file cannot be removed.
    pub fn delete_pruned(&self) -> Result<()> {
        let log_directory = &self.0.directory;
        if log_directory.fs.is_read_only {
            return Ok(());
        }
        let kept = self.0.state.lock().segments.clone();
        let mut obsolete = log_directory.list_segments()?;
        obsolete.retain(|first| Some(first) < kept.last() && kept.binary_search(first).is_err());
        // Indexes are removed first, because a repair reports an index without a segment as a loss.
        for &first in &obsolete {
            log_directory.fs.remove_if_present(&log_directory.index_path(first))?;
            // A redacted copy that could not be removed still holds what was not forgotten then.
            let unfinished = log_directory.segment_path(first).with_added_extension(UNFINISHED);
            log_directory.fs.remove_if_present(&unfinished)?;
        }
        // Oldest first and one at a time, so that a power loss leaves no hole in the log. Each sync
        // comes first, as the rename of a merged segment or an earlier removal may be unsynced.
        for &first in &obsolete {
            self.sync_directory()?;
            log_directory.fs.remove_if_present(&log_directory.segment_path(first))?;
        }
        if obsolete.is_empty() { Ok(()) } else { self.sync_directory() }
    }

    /// Makes the renames of [`Writer::replace`] durable.
    ///
    /// # Errors
    ///
    /// Fails if the sync fails or the log is read-only.
    pub fn sync_directory(&self) -> Result<()> {
        self.0.directory.sync()
    }
}

impl Writer {
    /// Drops the full segments that end at or before `position`. Readers lose access immediately,
    /// and [`Log::delete_pruned`] deletes the files.
    pub fn prune(&mut self, position: Position) {
        let mut state = self.log.0.state.lock();
        let pruned = state.segments.partition_point(|first| *first <= position).saturating_sub(1);
        state.segments.drain(..pruned);
        let first = state.segments[0];
        drop(state);
        self.full_indexes.remove(|segment| segment < first);
    }
}
