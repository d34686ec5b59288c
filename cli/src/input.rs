//! Input files and standard input.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use crate::error::{Error, Result};
use crate::progress;

/// Why a binary stream is neither read from nor written to a terminal.
pub const TERMINAL_REASON: &str = "it is a terminal; specify a file, or use a pipe";

/// Standard input or a file.
pub enum Input {
    Stdin,
    File { path: PathBuf, size_bytes: Option<u64> },
}

impl Input {
    /// Checks that `path` can be read; `-` is standard input. The file is not kept open, as there
    /// may be more inputs than file descriptors.
    pub fn new(path: &Path) -> Result<Self> {
        if path == "-" {
            return Ok(Self::Stdin);
        }
        let size_bytes = check_readable(path).map_err(Error::in_file(path.display()))?;
        Ok(Self::File { path: path.into(), size_bytes })
    }

    pub fn size_bytes(&self) -> Option<u64> {
        if let Self::File { size_bytes, .. } = self { *size_bytes } else { None }
    }

    pub fn open(&self) -> io::Result<Box<dyn Read>> {
        Ok(match self {
            Self::Stdin => Box::new(io::stdin()),
            Self::File { path, .. } => Box::new(File::open(path)?),
        })
    }

    pub fn is_terminal(&self) -> bool {
        matches!(self, Self::Stdin) && io::stdin().is_terminal()
    }

    /// Opens a snapshot, a backup or a list of markers, with a progress bar.
    pub fn open_binary(&self) -> Result<impl Read + use<>> {
        if self.is_terminal() {
            return Err(Error::unusable(self, TERMINAL_REASON));
        }
        let source = self.open().map_err(Error::in_file(self))?;
        Ok(progress::start_byte_counter(self.size_bytes()).wrap_read(source))
    }
}

/// Checks that a regular file opens, and returns its size. Returns `None` for a pipe or device.
fn check_readable(path: &Path) -> io::Result<Option<u64>> {
    match fs::metadata(path)? {
        metadata if metadata.is_dir() => Err(ErrorKind::IsADirectory.into()),
        metadata if metadata.is_file() => File::open(path).map(|_| Some(metadata.len())),
        // Opening and closing a named pipe would send SIGPIPE to its writer.
        _ => Ok(None),
    }
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Stdin => f.write_str("standard input"),
            Self::File { path, .. } => path.display().fmt(f),
        }
    }
}
