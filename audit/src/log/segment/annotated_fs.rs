//! The host's file system, with the operation and the path added to each error.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::fs::{File, FileSystem};

#[derive(Debug, thiserror::Error)]
#[error("cannot {operation} {}: {source}", path.display())]
struct PathError {
    operation: &'static str,
    path: PathBuf,
    source: io::Error,
}

/// Keeps the error's kind, and the error itself as the source.
fn annotate<T>(operation: &'static str, path: &Path, result: io::Result<T>) -> io::Result<T> {
    result.map_err(|source| {
        io::Error::new(source.kind(), PathError { operation, path: path.into(), source })
    })
}

#[derive(Clone)]
pub(crate) struct AnnotatedFileSystem {
    pub inner: Arc<dyn FileSystem>,
    /// Opens files without write access, and rejects every change to a directory.
    pub is_read_only: bool,
}

impl AnnotatedFileSystem {
    fn get_writable(&self) -> io::Result<&dyn FileSystem> {
        if self.is_read_only {
            return Err(io::ErrorKind::ReadOnlyFilesystem.into());
        }
        Ok(&*self.inner)
    }

    pub fn create(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        let created = self.get_writable().and_then(|fs| fs.create(path));
        let inner = annotate("create", path, created)?;
        Ok(Arc::new(AnnotatedFile { inner, path: path.into() }))
    }

    pub fn open(&self, path: &Path) -> io::Result<Arc<dyn File>> {
        let opened =
            if self.is_read_only { self.inner.open_read_only(path) } else { self.inner.open(path) };
        let inner = annotate("open", path, opened)?;
        Ok(Arc::new(AnnotatedFile { inner, path: path.into() }))
    }

    pub fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        annotate("rename", from, self.get_writable().and_then(|fs| fs.rename(from, to)))
    }

    pub fn remove_if_present(&self, path: &Path) -> io::Result<()> {
        annotate("remove", path, self.get_writable().and_then(|fs| fs.remove_if_present(path)))
    }

    pub fn list(&self, directory: &Path) -> io::Result<Vec<PathBuf>> {
        annotate("list", directory, self.inner.list(directory))
    }

    pub fn sync_directory(&self, directory: &Path) -> io::Result<()> {
        annotate("sync", directory, self.get_writable().and_then(|fs| fs.sync_directory(directory)))
    }
}

struct AnnotatedFile {
    inner: Box<dyn File>,
    path: PathBuf,
}

impl File for AnnotatedFile {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        annotate("read", &self.path, self.inner.read_at(buffer, offset))
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        annotate("write", &self.path, self.inner.write_at(bytes, offset))
    }

    fn size(&self) -> io::Result<u64> {
        annotate("get the size of", &self.path, self.inner.size())
    }

    fn truncate(&self, bytes: u64) -> io::Result<()> {
        annotate("truncate", &self.path, self.inner.truncate(bytes))
    }

    fn sync(&self) -> io::Result<()> {
        annotate("sync", &self.path, self.inner.sync())
    }

    fn drop_cache(&self) -> io::Result<()> {
        annotate("drop the cache of", &self.path, self.inner.drop_cache())
    }
}
