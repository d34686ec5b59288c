//! The file system interface of the log and the manifest. Tests implement it to inject faults.

use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

/// Files and directories. A created, renamed or removed name is durable once its directory is
/// synced. Every method returns the I/O error of the underlying call.
pub trait FileSystem: Send + Sync + 'static {
    /// Creates an empty file for reading and writing, replacing any file at `path`.
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>>;
    /// Opens an existing file for reading and writing.
    fn open(&self, path: &Path) -> io::Result<Box<dyn File>>;
    /// Opens an existing file for reading. The default is [`open`](Self::open); override it to read
    /// write-protected files.
    fn open_read_only(&self, path: &Path) -> io::Result<Box<dyn File>> {
        self.open(path)
    }
    /// Renames `from` to `to` atomically, replacing any file at `to`.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Removes a file.
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Lists the paths of the files in `directory`.
    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>>;
    /// Makes the entries of `directory` durable.
    fn sync_directory(&self, directory: &Path) -> io::Result<()>;
    /// Returns the free bytes of the file system that holds `directory`.
    fn free_bytes(&self, directory: &Path) -> io::Result<u64>;
}

/// An open file. Every method returns the I/O error of the underlying call.
pub trait File: Send + Sync + 'static {
    /// Fills `buffer` from `offset`, or fails.
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;
    /// Writes all of `bytes` at `offset`. After an error, any part of them may have been written.
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    /// The length in bytes.
    fn size(&self) -> io::Result<u64>;
    /// Truncates the file to a length of `bytes`.
    fn truncate(&self, bytes: u64) -> io::Result<()>;
    /// Makes contents and length durable.
    fn sync(&self) -> io::Result<()>;
    /// Starts writing the contents to the disk without waiting, so that several files sync faster.
    /// The next [`sync`](Self::sync) reports any error.
    fn start_writeback(&self) {}
    /// Evicts a synced file from the page cache. After a failed sync, the cache can hold bytes that
    /// no later sync writes to the disk.
    fn drop_cache(&self) -> io::Result<()> {
        Ok(())
    }
}

/// The extension of a file that is still being written. A leftover one can be removed.
pub const UNFINISHED: &str = "unfinished";

impl dyn FileSystem {
    /// Atomically and durably replaces `path` with the contents that `fill` writes.
    ///
    /// # Errors
    ///
    /// The error of `fill` or of any I/O call. If only the final directory sync fails, `path` has
    /// the new contents, which may not be durable.
    pub fn replace<E: From<io::Error>>(
        &self,
        path: &Path,
        fill: impl FnOnce(&dyn File) -> Result<(), E>,
    ) -> Result<(), E> {
        let temporary_path = path.with_added_extension(UNFINISHED);
        let write = || {
            let file = self.create(&temporary_path)?;
            fill(&*file)?;
            file.sync()?;
            Ok(self.rename(&temporary_path, path)?)
        };
        // The removal only frees space, so its error must not replace the first one.
        write().inspect_err(|_: &E| drop(self.remove(&temporary_path)))?;
        Ok(self.sync_directory(path.parent().unwrap_or(path))?)
    }

    /// Reads a whole file.
    ///
    /// # Errors
    ///
    /// Fails if `path` cannot be opened or read.
    pub fn read(&self, path: &Path) -> io::Result<Vec<u8>> {
        let file = self.open_read_only(path)?;
        let mut bytes = vec![0; file.size()? as usize];
        file.read_at(&mut bytes, 0)?;
        Ok(bytes)
    }

    /// Removes the file at `path`, if it exists.
    ///
    /// # Errors
    ///
    /// Any error of [`remove`](FileSystem::remove) except `NotFound`.
    pub fn remove_if_present(&self, path: &Path) -> io::Result<()> {
        match self.remove(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed,
        }
    }
}

/// The operating system's file system. It creates files with mode 0600.
#[derive(Clone, Copy, Debug, Default)]
pub struct Disk;

impl FileSystem for Disk {
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        let mut options = fs::File::options();
        Ok(Box::new(
            options.read(true).write(true).create(true).truncate(true).mode(0o600).open(path)?,
        ))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(fs::File::options().read(true).write(true).open(path)?))
    }

    fn open_read_only(&self, path: &Path) -> io::Result<Box<dyn File>> {
        Ok(Box::new(fs::File::open(path)?))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect()
    }

    fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        fs::File::open(directory)?.sync_all()
    }

    fn free_bytes(&self, directory: &Path) -> io::Result<u64> {
        let stats = rustix::fs::statvfs(directory)?;
        Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
    }
}

impl File for fs::File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buffer, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    fn truncate(&self, bytes: u64) -> io::Result<()> {
        self.set_len(bytes)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
    }

    /// Linux starts the writeback of dirty pages that it is advised to drop, and keeps them cached.
    fn start_writeback(&self) {
        let _ = self.drop_cache();
    }

    #[cfg(target_os = "linux")]
    fn drop_cache(&self) -> io::Result<()> {
        Ok(rustix::fs::fadvise(self, 0, None, rustix::fs::Advice::DontNeed)?)
    }
}
