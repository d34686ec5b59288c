//! The appending side of the log.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::{fmt, io};

use super::appender::Appender;
use super::frame_builder::{FrameBuilder, MAX_IDLE_BUFFER_BYTES};
use crate::log::index::cache::FullIndexes;
use crate::log::index::memory::OpenIndex;
use crate::log::segment::directory::LogDirectory;
use crate::log::segment::file::{SECTOR_BYTES, Segment};
use crate::log::segment::frame::{ENTRY_PREFIX_BYTES, FrameHeader};
use crate::log::segment::scan::Scan;
use crate::log::segment::tail::Tail;
use crate::log::segment::{sector_copy, tail};
use crate::log::{Entry, Error, Log, Result, Ticket};
use crate::{Position, split_outcomes};

const MAX_FRAME_BYTES: usize = i32::MAX as usize;
/// A longer queue blocks the writer, and a longer entry bypasses the queue.
const MAX_QUEUED_BYTES: usize = MAX_IDLE_BUFFER_BYTES / 2;

/// The log's one writer. It appends entries to a frame in memory and submits the frame to be
/// synced. Dropping it syncs what was submitted and closes the log.
pub struct Writer {
    pub(crate) log: Log,
    pub(crate) open: Segment,
    /// The end of the submitted frames.
    submitted: Tail,
    pub(crate) frame: FrameBuilder,
    pub(crate) open_index: OpenIndex,
    pub(crate) full_indexes: FullIndexes,
    /// Why the next segment could not be started. It may exist, so the open one takes no frame.
    roll_error: Option<Error>,
    sync_thread: Option<JoinHandle<()>>,
}

impl Writer {
    /// Opens the log, which must reach at least to `checkpoint`, and truncates a torn last group.
    ///
    /// # Errors
    ///
    /// An I/O error, [`Error::Format`], or [`Error::Damaged`] if a segment is missing, or the last
    /// one is corrupt or ends before `checkpoint`.
    pub fn open(log_directory: LogDirectory, checkpoint: Position) -> Result<Self> {
        let (segments, open) = open_last_segment(&log_directory, checkpoint)?;
        // The last process may have died just after a sync failed.
        open.file.sync()?;
        open.file.drop_cache()?;
        let mut writer = Self::load(log_directory.clone(), segments, open, checkpoint)?;
        log_directory.remove_unfinished()?;
        sector_copy::restore_sectors(&writer.open)?;
        writer.log.0.appender.lock().recover(&writer.open)?;
        // It may also have died before it synced the directory that names the file.
        log_directory.sync()?;
        if !writer.open.has_slots() {
            // On a full disk the log must still open; `recover` tries again.
            let _ = writer.start_next_segment();
        }
        Ok(writer)
    }

    /// As [`open`](Self::open), without write access and without changing any file.
    ///
    /// [`check_capacity`](Self::check_capacity), [`roll`](Self::roll) and [`recover`](Self::recover) fail
    /// with [`Error::ReadOnly`]. An entry that is appended nonetheless exists only in memory.
    ///
    /// # Errors
    ///
    /// Fails if the last segment cannot be read, is damaged, or ends before `checkpoint`.
    pub fn open_read_only(log_directory: LogDirectory, checkpoint: Position) -> Result<Self> {
        let log_directory = log_directory.to_read_only();
        let (segments, open) = open_last_segment(&log_directory, checkpoint)?;
        // A killed writer may have left its last group unsynced. The sync fails on read-only media.
        let _ = open.file.sync();
        let open = sector_copy::restore_in_memory(open)?;
        let writer = Self::load(log_directory, segments, open, checkpoint)?;
        writer.log.0.appender.lock().skip_recovery();
        Ok(writer)
    }

    /// Finds the end of the segment `open`, and changes no file.
    fn load(
        log_directory: LogDirectory,
        segments: Vec<Position>,
        open: Segment,
        checkpoint: Position,
    ) -> Result<Self> {
        let restored = sector_copy::restore_in_memory(open.clone())?;
        let (submitted, open_index) = find_tail(&restored, checkpoint)?;
        let appender = Appender::load(&restored, submitted)?;
        let full_indexes = FullIndexes::new(log_directory.clone(), &segments[..segments.len() - 1]);
        let log = Log::new(log_directory, segments, open.clone(), appender, submitted);
        let sync_thread = thread::Builder::new().name("applyonce-sync".into()).spawn({
            let log = log.clone();
            move || log.run_syncs()
        })?;
        Ok(Self {
            log,
            open,
            submitted,
            frame: FrameBuilder::default(),
            open_index,
            full_indexes,
            roll_error: None,
            sync_thread: Some(sync_thread),
        })
    }

    /// The shared handle for other threads.
    pub fn log(&self) -> &Log {
        &self.log
    }

    /// The position of the last entry appended.
    pub fn last_position(&self) -> Position {
        Position(self.submitted.next.0 + u64::from(self.frame.entry_count) - 1)
    }

    /// The size of the frame that is not yet submitted.
    pub fn frame_bytes(&self) -> usize {
        self.frame.get_body_bytes()
    }

    /// The size of the open segment's frames.
    pub fn segment_bytes(&self) -> u64 {
        self.submitted.offset - self.open.frames_offset + self.frame_bytes() as u64
    }

    /// Checks that the log is writable and that a commit of `bytes` fits into the frame.
    ///
    /// # Errors
    ///
    /// [`Error::ReadOnly`] or [`Error::TooLarge`].
    pub fn check_capacity(&self, bytes: usize) -> Result<()> {
        self.log.0.directory.check_writable()?;
        let needed = self.frame_bytes() + 2 * ENTRY_PREFIX_BYTES + bytes;
        if needed > MAX_FRAME_BYTES { Err(Error::TooLarge) } else { Ok(()) }
    }

    /// Adds an entry to the frame, after [`check_capacity`](Self::check_capacity).
    pub fn append(&mut self, entry: Entry) -> Position {
        if let Entry::Transaction(bytes) = entry {
            let transaction = split_outcomes(bytes).0;
            return self.append_transaction(transaction, &bytes[transaction.len()..]);
        }
        self.push(entry, &[])
    }

    /// Adds one entry of `transaction` and its `trailer`, after [`check_capacity`](Self::check_capacity).
    pub fn append_transaction(&mut self, transaction: &[u8], trailer: &[u8]) -> Position {
        self.open_index.insert(transaction, self.body_offset() + self.frame_bytes() as u64);
        self.push(Entry::Transaction(transaction), trailer)
    }

    fn push(&mut self, entry: Entry, trailer: &[u8]) -> Position {
        // If writing ahead fails, the sync writes the entry again and reports the error.
        if entry.bytes().len() <= MAX_QUEUED_BYTES || self.write_ahead(entry, trailer).is_err() {
            self.frame.push(entry, trailer);
        }
        self.last_position()
    }

    /// Writes a large entry to the file now, instead of copying it to the frame and the queue.
    #[cold]
    fn write_ahead(&mut self, entry: Entry, trailer: &[u8]) -> io::Result<()> {
        // With an empty queue, this frame begins the next group, and no sync runs before it.
        if self.log.ticket().wait().is_err() || self.has_failed() {
            return Err(io::ErrorKind::Other.into());
        }
        let body_offset = self.body_offset();
        // The sync makes its sector copy from the buffered bytes.
        self.frame.push_unbuffered(entry, trailer, SECTOR_BYTES as usize, |parts, offset| {
            self.log.0.appender.lock().write_ahead(&self.open, parts, body_offset + offset)
        })
    }

    pub(crate) fn body_offset(&self) -> u64 {
        self.submitted.offset + FrameHeader::BYTES as u64
    }

    /// Queues the frame for the next sync, after which [`Log::durable_mark`] reaches `mark`.
    ///
    /// Blocks while the queue is long, which is the log's back-pressure.
    pub fn submit(&mut self, mark: u64) -> Ticket {
        let header = self.frame.build_header(self.submitted.next);
        if self.frame.entry_count > 0 {
            if let Some(error) = &self.roll_error {
                self.log.0.state.lock().epoch.get_or_init(|| (self.submitted.next, error.clone()));
            }
            let offset = self.body_offset() + self.frame_bytes() as u64;
            self.submitted = Tail { next: self.last_position().next(), offset, mark };
        }
        let (ticket, queued_bytes) = self.log.enqueue(header, &self.frame.buffer, self.submitted);
        self.frame.clear();
        if queued_bytes > MAX_QUEUED_BYTES as u64 {
            // A failure stays with the ticket.
            let _ = ticket.wait();
        }
        ticket
    }

    /// Sets the durable mark. Every submitted frame must have been synced.
    pub fn set_mark(&mut self, mark: u64) {
        self.submitted.mark = mark;
        self.log.reset(&mut self.log.0.state.lock(), self.submitted);
    }

    /// Syncs the open segment and starts another. The frame must have been submitted.
    ///
    /// # Errors
    ///
    /// An I/O error, after which [`has_failed`](Self::has_failed) is true, or [`Error::ReadOnly`].
    pub fn roll(&mut self) -> Result<()> {
        self.log.0.directory.check_writable()?;
        debug_assert_eq!(self.frame.entry_count, 0, "the frame must have been submitted");
        self.log.ticket().wait()?;
        if self.submitted.next == self.open.first && self.roll_error.is_none() {
            return Ok(());
        }
        self.start_next_segment()
    }

    fn start_next_segment(&mut self) -> Result<()> {
        let result = self.switch_segment();
        self.roll_error = result.clone().err();
        result
    }

    /// An empty open segment is replaced, as the next one has the same name.
    fn switch_segment(&mut self) -> Result<()> {
        let log_directory = &self.log.0.directory;
        let first = self.submitted.next;
        self.log.0.appender.lock().finish(&self.open)?;
        log_directory.start_segment(first)?;
        let open = log_directory.open_segment(first)?;
        let submitted = Tail { offset: open.frames_offset, ..self.submitted };
        let appender = Appender::load(&open, submitted)?;
        let mut index = std::mem::replace(&mut self.open_index, OpenIndex::new()?);

        let previous = std::mem::replace(&mut self.open, open);
        self.submitted = submitted;
        *self.log.0.appender.lock() = appender;
        let is_full = previous.first < first;
        if is_full {
            self.full_indexes.add(&previous, &mut index);
        }
        let mut state = self.log.0.state.lock();
        if is_full {
            state.segments.push(first);
        }
        state.open = self.open.clone();
        self.log.reset(&mut state, submitted);
        drop(state);
        if !is_full {
            self.log.revoke_files(first.next());
        }
        Ok(())
    }

    /// Whether a sync or a roll failed. If so, call [`recover`](Self::recover) before appending.
    pub fn has_failed(&self) -> bool {
        self.roll_error.is_some() || self.log.0.state.lock().epoch.get().is_some()
    }

    /// Drops everything that is not durable, and makes the log writable again.
    ///
    /// # Errors
    ///
    /// An I/O error, after which the call can be repeated, or [`Error::ReadOnly`].
    pub fn recover(&mut self) -> Result<()> {
        self.log.0.directory.check_writable()?;
        self.frame.clear();
        self.submitted = self.log.0.state.lock().durable;
        self.open_index.truncate(self.submitted.offset);
        if self.roll_error.is_some() {
            self.start_next_segment()?;
        } else {
            self.log.0.appender.lock().discard_unsynced(&self.open)?;
        }

        let mut state = self.log.0.state.lock();
        state.epoch = Arc::default();
        self.log.reset(&mut state, self.submitted);
        Ok(())
    }
}

/// The first position of every segment, and the last segment.
fn open_last_segment(
    log_directory: &LogDirectory,
    checkpoint: Position,
) -> Result<(Vec<Position>, Segment)> {
    let segments = log_directory.list_segments()?;
    let last = match (segments.first(), segments.last()) {
        (Some(&first), Some(&last)) if first <= checkpoint.next() => last,
        _ => return Err(Error::damaged(&log_directory.path, 0, "a segment is missing")),
    };
    // A segment gets its index only once the next one exists.
    if log_directory.list_positions(".index")?.contains(&last) {
        return Err(Error::damaged(&log_directory.path, 0, "the last segment is missing"));
    }
    Ok((segments, log_directory.open_segment(last)?))
}

impl Drop for Writer {
    fn drop(&mut self) {
        // Tickets report a failure to their holders.
        let _ = self.log.ticket().wait();
        self.log.close();
        // A waker may drop the writer on the sync thread, which cannot join itself.
        let current_id = thread::current().id();
        if let Some(sync_thread) =
            self.sync_thread.take_if(|sync_thread| sync_thread.thread().id() != current_id)
        {
            let _ = sync_thread.join();
        }
    }
}

/// Finds the end of the last segment and indexes it. The segment must hold position `synced`.
fn find_tail(segment: &Segment, synced: Position) -> Result<(Tail, OpenIndex)> {
    let size = segment.file.size()?;
    let mut scan = Scan::new(segment.clone());
    let index = OpenIndex::from_scan(&mut scan, size)?;
    let tail = Tail { next: scan.next, offset: scan.frame_offset, mark: 0 };
    if size < tail.offset {
        return Err(segment.damaged(size, "the segment ends before its first frame"));
    }
    if tail.next <= synced {
        return Err(segment.damaged(tail.offset, "the log ends before the engine's checkpoint"));
    }
    if tail::was_synced_past(segment, tail, size)? {
        return Err(segment.damaged(tail.offset, "a synced frame is corrupt"));
    }
    Ok((tail, index))
}

impl fmt::Debug for Writer {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Writer")
            .field("log", &self.log)
            .field("last_position", &self.last_position())
            .finish_non_exhaustive()
    }
}
