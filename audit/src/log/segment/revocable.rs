//! Revocable file handles. An idle reader can keep an unlinked segment open indefinitely, so
//! readers use handles that a purge closes.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Weak};

use parking_lot::RwLock;

use super::file::Segment;
use crate::Position;
use crate::fs::File;

/// A segment's file. After revocation, every call fails.
pub(crate) struct RevocableFile {
    segment: Position,
    file: RwLock<Option<Arc<dyn File>>>,
}

/// The handles that readers hold. Lock it before the log's state, and hold it from opening a file
/// until `register`, so that no handle to a replaced segment is registered after its revocation.
#[derive(Default)]
pub(crate) struct RevocableFiles(Vec<Weak<RevocableFile>>);

impl RevocableFiles {
    /// Wraps the file of `segment` in a new revocable handle.
    pub fn register(&mut self, segment: Segment) -> (Segment, Arc<RevocableFile>) {
        let handle =
            Arc::new(RevocableFile { segment: segment.first, file: Some(segment.file).into() });
        if self.0.len() == self.0.capacity() {
            self.0.retain(|handle| handle.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        self.0.push(Arc::downgrade(&handle));
        (Segment { file: handle.clone(), ..segment }, handle)
    }

    /// Closes the files of the segments that begin within `positions`.
    pub fn revoke(&self, positions: Range<Position>) {
        for handle in self.0.iter().filter_map(Weak::upgrade) {
            if positions.contains(&handle.segment) {
                *handle.file.write() = None;
            }
        }
    }
}

impl RevocableFile {
    pub fn new_revoked(segment: Position) -> Arc<Self> {
        Arc::new(Self { segment, file: None.into() })
    }

    pub fn is_revoked(&self) -> bool {
        self.file.read().is_none()
    }

    fn with_file<T>(&self, call: impl FnOnce(&dyn File) -> io::Result<T>) -> io::Result<T> {
        call(self.file.read().as_deref().ok_or(io::ErrorKind::StaleNetworkFileHandle)?)
    }
}

impl File for RevocableFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.with_file(|file| file.read_at(buffer, offset))
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.with_file(|file| file.write_at(bytes, offset))
    }

    fn size(&self) -> io::Result<u64> {
        self.with_file(|file| file.size())
    }

    fn truncate(&self, bytes: u64) -> io::Result<()> {
        self.with_file(|file| file.truncate(bytes))
    }

    fn sync(&self) -> io::Result<()> {
        self.with_file(|file| file.sync())
    }
}
