//! An output file that has no name until it is complete, so that a kill leaves no payloads behind.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, linkat};
use tempfile::{NamedTempFile, TempPath};

/// A temporary file with mode 0600.
pub enum PartialFile {
    Unnamed(File),
    /// For a file system without `O_TMPFILE`.
    Named(NamedTempFile),
}

impl PartialFile {
    pub fn create(directory: &Path) -> io::Result<Self> {
        match create_unnamed(directory) {
            Some(file) => Ok(Self::Unnamed(file)),
            None => Ok(Self::Named(create_builder().tempfile_in(directory)?)),
        }
    }

    pub fn as_file(&self) -> &File {
        match self {
            Self::Unnamed(file) => file,
            Self::Named(file) => file.as_file(),
        }
    }

    /// Gives the file a temporary name in `directory`, from which it can be renamed.
    pub fn into_named(self, directory: &Path) -> io::Result<TempPath> {
        let file = match self {
            Self::Unnamed(file) => file,
            Self::Named(file) => return Ok(file.into_temp_path()),
        };
        let source = get_descriptor_path(&file);
        let link = |path: &Path| Ok(linkat(CWD, &source, CWD, path, AtFlags::SYMLINK_FOLLOW)?);
        Ok(create_builder().make_in(directory, link)?.into_temp_path())
    }
}

fn create_builder() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix("applyonce-").suffix(".partial");
    builder
}

fn get_descriptor_path(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

#[cfg(target_os = "linux")]
fn create_unnamed(directory: &Path) -> Option<File> {
    use rustix::fs::{Mode, OFlags};

    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(directory, flags, Mode::RUSR | Mode::WUSR).ok()?);
    // Without `/proc` the file could never be linked.
    Path::new(&get_descriptor_path(&file)).exists().then_some(file)
}

#[cfg(not(target_os = "linux"))]
fn create_unnamed(_directory: &Path) -> Option<File> {
    None
}
