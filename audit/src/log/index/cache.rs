//! The indexes of full segments, read block by block through a bounded cache.

use std::io;
use std::sync::Arc;

use foldhash::HashMap;

use super::file::{BLOCK_SLOTS, Block, BlockLayout, Directory, IndexFile, SLOT_BYTES};
use super::fingerprint::Fingerprinter;
use super::memory::{IndexEntry, OpenIndex, Slot};
use super::{file, memory};
use crate::log::Result;
use crate::log::segment::directory::LogDirectory;
use crate::log::segment::file::Segment;
use crate::log::segment::scan::Scan;
use crate::{LogKey, Origin, Position};

const MAX_CACHED_SLOTS: usize = (60 << 20) / SLOT_BYTES;
/// A longer block list is evicted with the cache, so that memory does not grow with the log.
const MAX_RESIDENT_BLOCKS: usize = 4;

/// One origin's transactions in one segment.
struct Span {
    first: LogKey,
    last: LogKey,
    segment: Position,
    layout: BlockLayout,
    /// Empty while they are not in the cache.
    blocks: Vec<Block>,
}

struct IndexFiles {
    log_directory: LogDirectory,
    /// The last rebuilt index that could not be saved, as in a read-only log or on a full disk.
    unsaved: Option<(Position, IndexFile)>,
    /// For each segment whose directory is loaded.
    fingerprinters: HashMap<Position, Fingerprinter>,
}

/// The indexes of all full segments. They are loaded at the first lookup.
pub(crate) struct FullIndexes {
    files: IndexFiles,
    spans: HashMap<Origin, Vec<Span>>,
    unloaded: Vec<Position>,
    cached_slots: usize,
}

impl FullIndexes {
    pub fn new(log_directory: LogDirectory, segments: &[Position]) -> Self {
        let files = IndexFiles { log_directory, unsaved: None, fingerprinters: HashMap::default() };
        Self { files, spans: HashMap::default(), unloaded: segments.into(), cached_slots: 0 }
    }

    /// Writes the index of a segment that has become full. If that fails, loading will rebuild it.
    pub fn add(&mut self, segment: &Segment, index: &mut OpenIndex) {
        let bytes = file::encode(index, segment.salt);
        let _ = file::save(&self.files.log_directory, segment.first, &bytes);
        self.unloaded.push(segment.first);
    }

    /// Drops the cached state of the segments that `is_removed` selects.
    pub fn remove(&mut self, is_removed: impl Fn(Position) -> bool) {
        self.unloaded.retain(|segment| !is_removed(*segment));
        self.files.unsaved.take_if(|(segment, _)| is_removed(*segment));
        self.files.fingerprinters.retain(|segment, _| !is_removed(*segment));
        self.spans.retain(|_, spans| {
            spans.retain(|span| !is_removed(span.segment));
            !spans.is_empty()
        });
    }

    /// Makes the next lookup reload the index of `segment`.
    pub fn reload(&mut self, segment: Position) {
        self.remove(|other| other == segment);
        self.unloaded.push(segment);
    }

    pub fn get_fingerprinter(&self, segment: Position) -> Option<&Fingerprinter> {
        self.files.fingerprinters.get(&segment)
    }

    /// The origin's transaction with the lowest log key in `from..=to`.
    pub fn find_lowest(
        &mut self,
        origin: &str,
        from: LogKey,
        to: LogKey,
    ) -> Result<Option<IndexEntry>> {
        if self.cached_slots > MAX_CACHED_SLOTS {
            self.spans.values_mut().flatten().for_each(Span::evict);
            self.cached_slots = 0;
        }
        let mut rebuilt = Vec::new();
        loop {
            self.load_directories()?;
            match self.search(origin, from, to) {
                Ok(found) => return Ok(found),
                Err(segment) if rebuilt.contains(&segment) => {
                    return Err(self.files.make_unreadable_error(segment).into());
                }
                Err(segment) => {
                    self.reload(segment);
                    self.files.rebuild(&self.files.log_directory.open_segment(segment)?)?;
                    rebuilt.push(segment);
                }
            }
        }
    }

    /// Fails with the segment whose index could not be read.
    fn search(
        &mut self,
        origin: &str,
        from: LogKey,
        mut to: LogKey,
    ) -> Result<Option<IndexEntry>, Position> {
        let mut lowest = None;
        for span in self.spans.get_mut(origin).into_iter().flatten() {
            if span.last < from || span.first > to {
                continue;
            }
            if span.blocks.is_empty() {
                span.blocks = span.read_blocks(&self.files, origin).ok_or(span.segment)?;
                self.cached_slots += size_of_val(span.blocks.as_slice()) / SLOT_BYTES;
            }
            let block_index = span.find_block(from);
            let block = &mut span.blocks[block_index];
            if block.cached.is_none() {
                let file = self.files.open(span.segment).ok_or(span.segment)?;
                block.cached = file.read_block(block, span.layout);
                self.cached_slots += block.slot_count as usize;
            }
            let slots = block.cached.as_ref().ok_or(span.segment)?;
            let guess =
                memory::guess_slot(slots, block.first, from).filter(|slot| slot.log_key == from);
            let slot = guess.copied().or_else(|| memory::find_at_or_above(slots, from));
            if let Some(slot) = slot.filter(|slot| slot.log_key <= to) {
                lowest = Some(IndexEntry { segment: span.segment, slot });
                to = slot.log_key;
                if to == from {
                    break;
                }
            }
        }
        Ok(lowest)
    }

    /// The cached slot that probably holds `log_key`, for prefetching.
    pub fn guess_slot(&self, origin: &str, log_key: LogKey) -> Option<&Slot> {
        let spans = self.spans.get(origin)?;
        let span = spans.iter().find(|span| (span.first..=span.last).contains(&log_key))?;
        let block = span.blocks.get(span.find_block(log_key))?;
        memory::guess_slot(block.cached.as_ref()?, block.first, log_key)
    }

    /// The segments in which `is_selected` accepts some origin's range of log keys.
    pub fn find_segments(
        &mut self,
        is_selected: impl Fn(&str, LogKey, LogKey) -> bool,
    ) -> Result<Vec<Position>> {
        self.load_directories()?;
        let mut segments = Vec::new();
        for (origin, spans) in &self.spans {
            let selected = spans.iter().filter(|span| is_selected(origin, span.first, span.last));
            segments.extend(selected.map(|span| span.segment));
        }
        Ok(segments)
    }

    fn load_directories(&mut self) -> Result<()> {
        // Loads the oldest first, so that each span is appended to its origin's list.
        while let Some(&first) = self.unloaded.first() {
            let segment = self.files.log_directory.open_segment(first)?;
            let directory = match self.files.load_directory(&segment) {
                Some(directory) => Some(directory),
                None => self.files.rebuild(&segment)?,
            };
            let Some(Directory { key: Some(key), origins, layout }) = directory else {
                return Err(self.files.make_unreadable_error(first).into());
            };
            self.files.fingerprinters.insert(first, Fingerprinter::new(key));
            for (origin, blocks) in origins {
                let Some((low, high)) = blocks.first().zip(blocks.last()) else { continue };
                let mut span =
                    Span { first: low.first, last: high.last, segment: first, layout, blocks };
                span.evict();
                // A fixed order lets a search pass each rebuilt index before it rebuilds the next,
                // which matters because only one unsaved index is kept.
                let spans = self.spans.entry(origin).or_default();
                spans.insert(spans.partition_point(|other| other.segment < first), span);
            }
            self.unloaded.remove(0);
        }
        Ok(())
    }
}

impl IndexFiles {
    fn open(&self, segment: Position) -> Option<IndexFile> {
        match &self.unsaved {
            Some((unsaved_segment, file)) if *unsaved_segment == segment => Some(file.clone()),
            _ => IndexFile::open(&self.log_directory, segment),
        }
    }

    /// `None` if the index is missing, damaged or of another format.
    fn load_directory(&self, segment: &Segment) -> Option<Directory> {
        let bytes = self.open(segment.first)?.read_directory()?;
        let directory = file::decode_directory(&bytes, segment.salt)?;
        directory.key.is_some().then_some(directory)
    }

    fn rebuild(&mut self, segment: &Segment) -> Result<Option<Directory>> {
        let mut index =
            OpenIndex::from_scan(&mut Scan::new(segment.clone()), segment.file.size()?)?;
        let bytes = file::encode(&mut index, segment.salt);
        let is_saved = file::save(&self.log_directory, segment.first, &bytes).is_ok();
        let file = IndexFile::InMemory(Arc::new(bytes));
        let directory = file.read_directory();
        self.unsaved = (!is_saved).then_some((segment.first, file));
        Ok(directory.and_then(|bytes| file::decode_directory(&bytes, segment.salt)))
    }

    fn make_unreadable_error(&self, segment: Position) -> io::Error {
        let path = self.log_directory.index_path(segment);
        io::Error::other(format!("cannot read {} after rebuilding it", path.display()))
    }
}

impl Span {
    fn evict(&mut self) {
        if self.blocks.len() > MAX_RESIDENT_BLOCKS {
            self.blocks = Vec::new();
        }
        self.blocks.iter_mut().for_each(|block| block.cached = None);
    }

    fn read_blocks(&self, files: &IndexFiles, origin: &str) -> Option<Vec<Block>> {
        let segment = files.log_directory.open_segment(self.segment).ok()?;
        let directory = files.load_directory(&segment)?;
        // After a failed save, the file may be an earlier index with another key.
        if directory.key != Some(files.fingerprinters.get(&self.segment)?.key) {
            return None;
        }
        let (_, blocks) = directory.origins.into_iter().find(|(found, _)| &**found == origin)?;
        (blocks.last()?.last == self.last).then_some(blocks)
    }

    /// `log_key` must not be above the span.
    fn find_block(&self, log_key: LogKey) -> usize {
        let guess = log_key.0.saturating_sub(self.first.0) as usize / BLOCK_SLOTS;
        match self.blocks.get(guess) {
            Some(block) if (block.first..=block.last).contains(&log_key) => guess,
            _ => self.blocks.partition_point(|block| block.last < log_key),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Transaction;
    use crate::fs::Disk;
    use crate::log::{Entry, Writer};

    #[test]
    fn a_long_list_of_blocks_leaves_memory_with_the_cache_and_is_read_again() {
        let path = tempfile::tempdir().unwrap();
        let log_directory = LogDirectory::new(Arc::new(Disk), path.path().into());
        log_directory.start_segment(Position(1)).unwrap();
        let mut log = Writer::open(log_directory, Position(0)).unwrap();
        for key in 1..=2000 {
            log.append(Entry::Transaction(Transaction::new("a", key).as_bytes()));
        }
        log.submit(0);
        log.roll().unwrap();

        for key in [2000, 1, 777].map(LogKey) {
            assert!(log.contains("a", key, Transaction::new("a", key).as_bytes()).unwrap());
            let indexes = &mut log.full_indexes;
            indexes.cached_slots += MAX_CACHED_SLOTS;
            assert!(indexes.find_lowest("b", key, key).unwrap().is_none());
            assert_eq!(indexes.spans["a"][0].blocks.capacity(), 0);
        }
    }
}
