//! Writing a backup, a snapshot or the forget markers to a file or to standard output.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, IsTerminal, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};
use std::{fmt, path};

use applyonce::Store;
use applyonce_server::client::{Method, encode_component};
use applyonce_server::store::check_not_read_only;
use rustix::process::geteuid;
use serde::Serialize;

use crate::error::{Error, Result};
use crate::input::TERMINAL_REASON;
use crate::output::{Output, format_count};
use crate::partial_file::PartialFile;
use crate::progress;
use crate::source::{Source, StoreOrNode};

const STDOUT: &str = "standard output";

/// The source and the destination of an export.
#[derive(clap::Args)]
pub struct Export {
    #[command(flatten)]
    source: StoreOrNode,
    /// The file to write, outside the store's directory; `-` is standard output
    file: PathBuf,
    /// Replace FILE if it exists
    #[arg(long)]
    force: bool,
}

/// An export that contains payloads, which the certificates of later forgets therefore list.
#[derive(clap::Args)]
pub struct LabelledExport {
    #[command(flatten)]
    export: Export,
    /// This copy's name in the certificates of later forgets [default: the file's path]
    #[arg(long)]
    label: Option<String>,
}

impl LabelledExport {
    /// Downloads the export from `route` of a running node, or calls `write` with a store.
    pub fn run(
        self,
        output: &mut Output,
        route: &str,
        write: impl FnOnce(&Store, &str, &mut dyn Write) -> applyonce::Result<()>,
    ) -> Result {
        let label = match self.label {
            Some(label) => label,
            None => self.export.get_absolute_name()?,
        };
        let request = (Method::POST, &*format!("{route}?label={}", encode_component(&label)));
        self.export.run(output, request, |store, out| write(store, &label, out))
    }
}

impl Export {
    pub fn run(
        &self,
        output: &mut Output,
        (method, path): (Method, &str),
        write: impl FnOnce(&Store, &mut dyn Write) -> applyonce::Result<()>,
    ) -> Result {
        if self.is_stdout() && io::stdout().is_terminal() {
            return Err(Error::unusable(STDOUT, TERMINAL_REASON));
        }
        let name = self.get_absolute_name()?;
        let source = self.source.open()?;
        let write = |out: &mut dyn Write| {
            let bar = progress::start_byte_counter(None);
            let mut out = bar.wrap_write(out);
            match &source {
                Source::Store(store) => write(store, &mut out).map_err(|error| match error {
                    applyonce::Error::Io(cause) => {
                        // The store's message does not identify the destination, so use `name`.
                        let root = std::error::Error::source(&cause).unwrap_or(&cause);
                        Error::in_file(&name)(io::Error::new(cause.kind(), root.to_string()))
                    }
                    other => other.into(),
                })?,
                Source::Node(client) => {
                    let mut response =
                        BufReader::with_capacity(64 << 10, client.open_response(method, path)?);
                    io::copy(&mut response, &mut out).map_err(Error::in_file(&name))?;
                }
            }
            Ok(bar.position())
        };
        if self.is_stdout() {
            // A closed pipe is a failure here, because a partial export is unusable.
            write(&mut io::stdout().lock())?;
        } else {
            let bytes = self.write_file(&self.get_store_directory(&source), write)?;
            output.write_report(&Report { file: name, bytes })?;
        }
        if let Source::Store(store) = source {
            // A stopped member's store may be deleted before the member next runs.
            if check_not_read_only(&store).is_ok() {
                applyonce_mesh::record_copies(&store, None)?;
            }
            store.close()?;
        }
        Ok(())
    }

    fn get_store_directory(&self, source: &Source) -> PathBuf {
        match source {
            Source::Store(_) => self.source.path().into(),
            Source::Node(client) => client.file.resolve(&client.file.config.store),
        }
    }

    fn is_stdout(&self) -> bool {
        self.file == Path::new("-")
    }

    fn get_absolute_name(&self) -> Result<String> {
        if self.is_stdout() {
            return Ok(STDOUT.into());
        }
        Ok(path::absolute(&self.file).map_err(self.add_file_context())?.display().to_string())
    }

    /// Writes a temporary file with mode 0600, syncs it and renames it. Returns its size.
    fn write_file(
        &self,
        store: &Path,
        write: impl FnOnce(&mut dyn Write) -> Result<u64>,
    ) -> Result<u64> {
        let directory = self.check_destination(store)?;
        let partial = PartialFile::create(&directory).map_err(self.add_file_context())?;
        let bytes = write(&mut partial.as_file())?;
        self.preserve_owner(partial.as_file()).map_err(self.add_file_context())?;
        partial.as_file().sync_all().map_err(self.add_file_context())?;
        let partial = partial.into_named(&directory).map_err(self.add_file_context())?;
        let persisted = if self.force {
            partial.persist(&self.file)
        } else {
            partial.persist_noclobber(&self.file)
        };
        persisted.map_err(|error| self.add_file_context()(error.error))?;
        File::open(directory)
            .and_then(|directory| directory.sync_all())
            .map_err(self.add_file_context())?;
        Ok(bytes)
    }

    /// Root's replacement of another user's file would be unreadable for that user.
    fn preserve_owner(&self, replacement: &File) -> io::Result<()> {
        match fs::symlink_metadata(&self.file) {
            Ok(replaced) if geteuid().is_root() => {
                fchown(replacement, Some(replaced.uid()), Some(replaced.gid()))
            }
            _ => Ok(()),
        }
    }

    /// Checks that the file may be written, and returns its canonical parent directory.
    fn check_destination(&self, store: &Path) -> Result<PathBuf> {
        let name = self.file.display();
        match fs::symlink_metadata(&self.file) {
            Ok(metadata) if !metadata.is_file() => {
                return Err(Error::unusable(
                    name,
                    "it is not a regular file; `-` writes to a pipe",
                ));
            }
            Ok(_) if !self.force => return Err(Error::Exists(name.to_string())),
            Err(error) if error.kind() != ErrorKind::NotFound => {
                return Err(self.add_file_context()(error));
            }
            _ => {}
        }
        let file = path::absolute(&self.file).map_err(self.add_file_context())?;
        let directory =
            fs::canonicalize(file.parent().unwrap_or(&file)).map_err(self.add_file_context())?;
        // There it could replace a file of the store, and would invalidate the store's certificates.
        if fs::canonicalize(store).is_ok_and(|store| directory.starts_with(store)) {
            return Err(Error::unusable(name, "it is inside the store's directory"));
        }
        Ok(directory)
    }

    fn add_file_context(&self) -> impl FnOnce(io::Error) -> Error {
        Error::in_file(self.file.display())
    }
}

#[derive(Serialize)]
struct Report {
    file: String,
    bytes: u64,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "wrote {} to {}", format_count(self.bytes, "byte"), self.file)
    }
}
