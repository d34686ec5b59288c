//! `applyonce restore`, which creates a store from a backup.

use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

use applyonce::{Markers, Store};
use applyonce_server::config::Engine;
use applyonce_server::store;
use serde::Serialize;

use crate::closing;
use crate::error::{Error, Result};
use crate::input::Input;
use crate::output::Output;
use crate::store::ExistingStore;

/// Create a new store from a backup
///
/// A backup does not reflect later forgets, so a restore requires either the current forget markers
/// or --without-markers.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("forgets").required(true))]
pub struct Args {
    /// The new store's directory, which must be missing or empty
    store: PathBuf,
    /// The backup; `-` is standard input
    file: PathBuf,
    /// The current forget markers: a file from `applyonce markers`, or another store's directory
    #[arg(long, value_name = "FILE|STORE", group = "forgets")]
    markers: Option<PathBuf>,
    /// Accept that records forgotten since the backup are restored
    #[arg(long, group = "forgets")]
    without_markers: bool,
    /// The new store's engine [default: that of the store that was backed up]
    #[arg(long)]
    engine: Option<Engine>,
}

impl Args {
    pub fn run(self, output: &mut Output) -> Result {
        let mut builder = Store::builder(&self.store);
        if let Some(engine) = self.engine {
            builder = engine.configure(builder)?;
        }
        let backup = Input::new(&self.file)?;
        let mut markers = self.markers.as_ref().map(|path| self.open_markers(path)).transpose()?;
        let markers = markers.as_mut().map_or(Markers::Waived, |source| Markers::From(source));
        let restored = builder.restore(backup.open_binary()?, markers);
        let store = store::add_path_context(&self.store, restored)?;
        let status = store.status()?;
        let report = Report {
            node: status.node,
            engine: status.engine,
            markers_waived: self.without_markers,
        };
        closing::finish_write(store, report, output)
    }

    fn open_markers(&self, path: &Path) -> Result<Box<dyn Read>> {
        let resolve = |path: &Path| fs::canonicalize(path).unwrap_or_else(|_| path.into());
        if resolve(path) == resolve(&self.file) {
            return Err(Error::Message(
                "--markers names the backup itself, which contains no later forget",
            ));
        }
        if !path.is_dir() {
            return Ok(Box::new(Input::new(path)?.open_binary()?));
        }
        let add_file_context = || Error::in_file("a temporary file");
        let mut file = tempfile::tempfile().map_err(add_file_context())?;
        ExistingStore::new(path).open()?.export_markers(&file)?;
        file.rewind().map_err(add_file_context())?;
        Ok(Box::new(file))
    }
}

#[derive(Serialize)]
struct Report {
    node: String,
    engine: String,
    markers_waived: bool,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "restored node {:?} on {}", self.node, self.engine)?;
        if self.markers_waived {
            f.write_str("; any record forgotten since the backup is restored too")?;
        }
        Ok(())
    }
}
