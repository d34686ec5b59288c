//! The log's directory: naming, listing, creating and opening segment files.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::annotated_fs::AnnotatedFileSystem;
use super::file::{HEADER_BYTES, Layout, Segment};
use super::frame;
use super::frame::FrameHeader;
use crate::Position;
use crate::fs::{FileSystem, UNFINISHED};
use crate::log::{Error, Result};

const MAGIC: [u8; 8] = *b"AONCELOG";

#[derive(Serialize, Deserialize)]
struct SegmentHeader {
    magic: [u8; 8],
    #[serde(with = "postcard::fixint::le")]
    format: u32,
    #[serde(with = "postcard::fixint::le")]
    first_position: u64,
    #[serde(with = "postcard::fixint::le")]
    salt: u32,
}

/// The directory of a log. Each segment file is named after its first position.
#[derive(Clone)]
pub struct LogDirectory {
    pub(crate) fs: AnnotatedFileSystem,
    pub(crate) path: PathBuf,
}

impl LogDirectory {
    pub(crate) fn sync(&self) -> Result<()> {
        Ok(self.fs.sync_directory(&self.path)?)
    }

    /// The log in the existing directory `path`.
    pub fn new(fs: Arc<dyn FileSystem>, path: PathBuf) -> Self {
        Self { fs: AnnotatedFileSystem { inner: fs, is_read_only: false }, path }
    }

    pub(crate) fn to_read_only(&self) -> Self {
        let mut read_only = self.clone();
        read_only.fs.is_read_only = true;
        read_only
    }

    #[inline]
    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.fs.is_read_only { Err(Error::ReadOnly(self.path.as_path().into())) } else { Ok(()) }
    }

    /// Whether the directory holds more than the empty first segment of a new log.
    ///
    /// # Errors
    ///
    /// Fails if the directory or the first segment cannot be read.
    pub fn has_been_used(&self) -> Result<bool> {
        Ok(match self.list_segments()?[..] {
            [] => false,
            [first @ Position(1)] => {
                let size_with_seal = HEADER_BYTES + FrameHeader::BYTES as u64;
                self.to_read_only().measure_segment(first)? > size_with_seal
            }
            _ => true,
        })
    }

    /// The size of a segment's file without its slots. A damaged header counts as having none.
    pub(crate) fn measure_segment(&self, first: Position) -> Result<u64> {
        match self.open_segment(first) {
            Ok(segment) => Ok(segment.exclude_slots(segment.file.size()?)),
            Err(Error::Io(cause)) => Err(Error::Io(cause)),
            Err(_) => Ok(self.fs.open(&self.segment_path(first))?.size()?),
        }
    }

    /// Creates a file with a segment's header, a fresh salt and empty slots.
    pub(crate) fn create_segment(
        &self,
        path: &Path,
        first: Position,
        layout: Layout,
    ) -> Result<Segment> {
        let salt = getrandom::u32().map_err(std::io::Error::from)?;
        let header =
            SegmentHeader { magic: MAGIC, format: layout as u32, first_position: first.0, salt };
        let frames_offset = layout.get_frames_offset();
        let mut bytes = Vec::new();
        frame::append_checked(&mut bytes, &header, 0);
        bytes.resize(frames_offset as usize, 0);
        let file = self.fs.create(path)?;
        file.write_at(&bytes, 0)?;
        Ok(Segment { first, salt, frames_offset, file, path: path.into() })
    }

    pub(crate) fn segment_path(&self, first: Position) -> PathBuf {
        self.path.join(format!("{:020}.log", first.0))
    }

    pub(crate) fn index_path(&self, first: Position) -> PathBuf {
        self.segment_path(first).with_extension("index")
    }

    /// The first positions of the segments, ascending.
    pub(crate) fn list_segments(&self) -> Result<Vec<Position>> {
        self.list_positions(".log")
    }

    /// The positions in the names of the files that end in `suffix`, ascending.
    pub(crate) fn list_positions(&self, suffix: &str) -> Result<Vec<Position>> {
        let first = |path: &PathBuf| {
            path.file_name()?.to_str()?.strip_suffix(suffix)?.parse().ok().map(Position)
        };
        let mut segments: Vec<_> = self.fs.list(&self.path)?.iter().filter_map(first).collect();
        segments.sort();
        Ok(segments)
    }

    pub(crate) fn remove_unfinished(&self) -> Result<()> {
        for path in self.fs.list(&self.path)? {
            if path.extension().is_some_and(|extension| extension == UNFINISHED) {
                self.fs.remove_if_present(&path)?;
            }
        }
        Ok(())
    }

    pub(crate) fn open_segment(&self, first: Position) -> Result<Segment> {
        let path: Arc<Path> = self.segment_path(first).into();
        let file = self.fs.open(&path)?;
        let mut bytes = vec![0; file.size()?.min(HEADER_BYTES) as usize];
        file.read_at(&mut bytes, 0)?;
        let corrupt_header = || Error::damaged(&path, 0, "the segment header is corrupt");
        let Some(SegmentHeader { magic: MAGIC, format, first_position, salt }) =
            frame::decode_checked(&bytes, 0)
        else {
            return Err(corrupt_header());
        };
        let Some(layout) = Layout::ALL.into_iter().find(|layout| *layout as u32 == format) else {
            return Err(Error::Format { file: (*path).into(), format });
        };
        if first_position != first.0 {
            return Err(corrupt_header());
        }
        Ok(Segment { first, salt, frames_offset: layout.get_frames_offset(), file, path })
    }
}

impl fmt::Debug for LogDirectory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("LogDirectory").field("path", &self.path).finish_non_exhaustive()
    }
}
