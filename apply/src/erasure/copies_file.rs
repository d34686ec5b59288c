//! The file beside a store's directory that records the copies which the store itself could not.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use super::copies::StoredCopy;

const EXTENSION: &str = "copies";

/// `STORE_DIRECTORY.copies`, with one JSON line per copy.
pub struct CopiesFile {
    path: PathBuf,
    /// The owner of the store, who must be able to read and delete the file.
    owner: u32,
}

impl CopiesFile {
    pub fn locate(store_directory: &Path) -> io::Result<Self> {
        let directory = fs::canonicalize(store_directory)?;
        let owner = fs::metadata(&directory)?.uid();
        Ok(Self { path: directory.with_added_extension(EXTENSION), owner })
    }

    pub fn append_copy(&self, copy: &StoredCopy) -> io::Result<()> {
        let flags = OFlags::WRONLY | OFlags::APPEND;
        let file = match self.open_file(flags | OFlags::CREATE | OFlags::EXCL) {
            Ok(file) => {
                fchown(&file, Some(self.owner), None).inspect_err(|_| _ = self.remove())?;
                file
            }
            Err(error) if error.kind() == ErrorKind::AlreadyExists => self.open_existing(flags)?,
            Err(error) => return Err(error),
        };
        // The leading newline ends a line that a crash has torn.
        let line = [b"\n", serde_json::to_vec(copy)?.as_slice()].concat();
        (&file).write_all(&line)?;
        file.sync_all()?;
        File::open(self.path.with_file_name("."))?.sync_all()
    }

    /// Skips torn lines, whose exports never began.
    pub fn read_copies(&self) -> io::Result<Vec<StoredCopy>> {
        let mut copies = Vec::new();
        for line in BufReader::new(self.open_existing(OFlags::RDONLY)?).split(b'\n') {
            copies.extend(serde_json::from_slice::<StoredCopy>(&line?).ok());
        }
        Ok(copies)
    }

    pub fn remove(&self) -> io::Result<()> {
        fs::remove_file(&self.path)
    }

    /// Refuses a file that another user may have put there, as in `/tmp`.
    fn open_existing(&self, flags: OFlags) -> io::Result<File> {
        let file = self.open_file(flags)?;
        let metadata = file.metadata()?;
        if metadata.is_file() && metadata.nlink() == 1 && metadata.uid() == self.owner {
            return Ok(file);
        }
        let path = self.path.display();
        Err(io::Error::other(format!("{path} is not a regular file of user {}", self.owner)))
    }

    fn open_file(&self, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        match rustix::fs::open(&self.path, flags, Mode::RUSR | Mode::WUSR) {
            Ok(descriptor) => Ok(descriptor.into()),
            Err(errno) => {
                let message = format!("cannot open {}: {errno}", self.path.display());
                Err(io::Error::new(errno.kind(), message))
            }
        }
    }
}
