//! A store's directory: its lock, its manifest, and the paths of its log and engine.

mod access;
mod location;
mod scratch;
mod staging_engine;

pub use scratch::ScratchEngine;
pub use staging_engine::StagingEngine;

use std::ffi::OsStr;
use std::fs;
use std::fs::{DirBuilder, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use applyonce_audit::fs::{FileSystem, UNFINISHED};
use applyonce_audit::{Position, log};
use applyonce_engine::{Driver, Engine};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::location::Location;
use super::io_context::IoContext;
use super::large_values::ValueFiles;
use crate::error::{Error, Result};

const MANIFEST: &str = "store.json";
const LOG_DIRECTORY: &str = "log";
const ENGINE_PREFIX: &str = "engine-";
const FORMAT: u64 = 2;
/// The contents of `store.json`, which is read before the engine and the log are opened.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    format: u64,
    pub engine: String,
    pub node: String,
    /// The engine's files are in `engine-N`. It is 0 while the store is being created.
    #[serde(rename = "engine_folder")]
    pub engine_number: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    location: Option<Location>,
}

/// A locked directory, before it is known to hold a store. Read-only handles share the lock.
pub struct LockedDirectory {
    pub fs: Arc<dyn FileSystem>,
    pub path: PathBuf,
    pub values: Arc<ValueFiles>,
    lock: fs::File,
    read_only_reason: Option<String>,
}

impl LockedDirectory {
    pub fn new(fs: Arc<dyn FileSystem>, path: &Path, may_create: bool) -> Result<Self> {
        let build_not_a_store_error = |reason| Error::NotAStore { path: path.into(), reason };
        if !path_exists(path)? {
            if !may_create {
                return Err(build_not_a_store_error("there is no such directory"));
            }
            create_directory(path)?;
        } else if !path.is_dir() {
            return Err(build_not_a_store_error("it is a file"));
        }
        let lock = fs::File::open(path).with_path("open", path)?;
        let canonical_path = fs::canonicalize(path).with_path("resolve", path)?;
        let read_only_reason = access::find_read_only_reason(&canonical_path);
        let locked =
            if read_only_reason.is_some() { lock.try_lock_shared() } else { lock.try_lock() };
        match locked {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(Error::InUse(path.into())),
            Err(TryLockError::Error(error)) => Err(error).with_path("lock", path)?,
        }
        let values = Arc::new(ValueFiles::new(Arc::clone(&fs), &canonical_path)?);
        Ok(Self { fs, path: canonical_path, values, lock, read_only_reason })
    }

    pub fn is_read_only(&self) -> bool {
        self.read_only_reason.is_some()
    }

    pub fn check_writable(&self) -> Result<()> {
        let Some(reason) = &self.read_only_reason else { return Ok(()) };
        Err(Error::ReadOnly { path: self.path.as_path().into(), reason: reason.as_str().into() })
    }

    /// Makes the directory's entries durable.
    pub fn sync(&self) -> Result<()> {
        Ok(self.fs.sync_directory(&self.path).with_path("sync", &self.path)?)
    }

    /// The manifest, or `None` if the directory is empty.
    pub fn read_manifest(&self) -> Result<Option<Manifest>> {
        let path = self.path.join(MANIFEST);
        let text = match self.fs.read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.check_empty()?;
                return Ok(None);
            }
            text => text.with_path("read", &path)?,
        };
        let json: serde_json::Value = serde_json::from_slice(&text).unwrap_or_default();
        if let Some(format) = json["format"].as_u64()
            && format > FORMAT
        {
            return Err(Error::Format(format));
        }
        let manifest = serde_json::from_value(json)
            .map_err(|_| self.build_not_a_store_error("its store.json is damaged"))?;
        Ok(Some(manifest))
    }

    fn check_empty(&self) -> Result<()> {
        let is_ignored = |path: &PathBuf| {
            path.ends_with("lost+found")
                || path.extension().is_some_and(|extension| extension == UNFINISHED)
        };
        if self.fs.list(&self.path).with_path("list", &self.path)?.iter().all(is_ignored) {
            return Ok(());
        }
        Err(self.build_not_a_store_error("it holds other files and no store.json"))
    }

    pub fn build_not_a_store_error(&self, reason: &'static str) -> Error {
        Error::NotAStore { path: self.path.as_path().into(), reason }
    }

    pub fn save(&self, manifest: &Manifest) -> Result<()> {
        self.check_writable()?;
        let text = serde_json::to_string_pretty(manifest).map_err(std::io::Error::from)? + "\n";
        let path = self.path.join(MANIFEST);
        let replaced = self.fs.replace(&path, |file| file.write_at(text.as_bytes(), 0));
        Ok(replaced.with_path("write", &path)?)
    }

    pub fn log(&self) -> log::LogDirectory {
        log::LogDirectory::new(Arc::clone(&self.fs), self.log_path())
    }

    pub fn log_path(&self) -> PathBuf {
        self.path.join(LOG_DIRECTORY)
    }

    pub fn engine_path(&self, number: u64) -> PathBuf {
        self.path.join(format!("{ENGINE_PREFIX}{number}"))
    }
}

/// A child process that has been forked shares the lock until it executes, so closing the file
/// would not be enough.
impl Drop for LockedDirectory {
    fn drop(&mut self) {
        let _ = self.lock.unlock();
    }
}

impl Manifest {
    pub fn new(engine: &str, node: &str) -> Self {
        Self {
            format: FORMAT,
            engine: engine.into(),
            node: node.into(),
            engine_number: 0,
            location: None,
        }
    }

    pub fn with_engine_number(self, engine_number: u64) -> Self {
        Self { engine_number, ..self }
    }
}

/// The locked directory of a store, with its manifest and engine driver.
pub struct StoreDirectory {
    pub locked: LockedDirectory,
    pub driver: Arc<dyn Driver>,
    pub manifest: Mutex<Manifest>,
    /// Whether the manifest on disk may name another engine directory than `manifest` does.
    needs_manifest_rewrite: AtomicBool,
}

impl StoreDirectory {
    /// Creates the log and the engine if the store is new, or if its creation was interrupted.
    pub fn new(
        locked: LockedDirectory,
        mut manifest: Manifest,
        driver: Arc<dyn Driver>,
    ) -> Result<Self> {
        if manifest.engine_number == 0 {
            // A corrupt `engine_number` must not cause an existing store to be reinitialized.
            if path_exists(&locked.log_path())? && locked.log().has_been_used()? {
                return Err(locked.build_not_a_store_error("its store.json is damaged"));
            }
            manifest.format = FORMAT;
            locked.save(&manifest)?;
            create_directory(&locked.log_path())?;
            locked.log().start_segment(Position(1))?;
            manifest.engine_number = 1;
            let engine_path = locked.engine_path(1);
            if path_exists(&engine_path)? {
                fs::remove_dir_all(&engine_path).with_path("remove", &engine_path)?;
            }
            create_directory(&engine_path)?;
            drop(driver.open(&engine_path)?);
            manifest.location = Some(Location::read(&locked)?);
            locked.save(&manifest)?;
        }
        Ok(Self { locked, driver, manifest: manifest.into(), needs_manifest_rewrite: false.into() })
    }

    /// Makes a store of format 1 one of format 2, before anything else is written to it. Format 2
    /// reads the files of format 1 as they are, so one atomic rename is the whole migration.
    pub fn migrate(&self) -> Result<()> {
        let mut manifest = self.manifest.lock();
        if manifest.format < FORMAT {
            let migrated = Manifest { format: FORMAT, ..manifest.clone() };
            self.locked.save(&migrated)?;
            *manifest = migrated;
        }
        Ok(())
    }

    pub fn open_engine(&self) -> Result<Box<dyn Engine>> {
        let path = self.locked.engine_path(self.manifest.lock().engine_number);
        if !path_exists(&path)? {
            return Err(self.locked.build_not_a_store_error("its engine's directory is missing"));
        }
        if path.is_symlink() {
            let reason = "its engine's directory is a link, and a purge would remove only the link";
            return Err(self.locked.build_not_a_store_error(reason));
        }
        if self.locked.is_read_only() {
            return Ok(self.driver.open_read_only(&path)?);
        }
        Ok(self.driver.open(&path)?)
    }

    /// The total size of the log's, the engine's and the large values' files.
    pub fn measure_bytes(&self) -> Result<u64> {
        let value_bytes = measure_files(self.locked.values.get_directory())?;
        Ok(measure_files(&self.locked.log_path())? + value_bytes + self.measure_engine_bytes()?)
    }

    pub fn measure_engine_bytes(&self) -> Result<u64> {
        let engine_number = self.manifest.lock().engine_number;
        measure_files(&self.locked.engine_path(engine_number))
    }

    pub fn engine_name(&self) -> &str {
        self.driver.name()
    }

    pub fn unlock(&self) {
        // An error is harmless: closing the file also releases the lock.
        let _ = self.locked.lock.unlock();
    }
}

/// Durably creates a directory and its missing parents, with mode 0700.
pub fn create_directory(path: &Path) -> Result<()> {
    let path = std::path::absolute(path).with_path("resolve", path)?;
    let missing_count = path.ancestors().take_while(|ancestor| !ancestor.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(&path).with_path("create", &path)?;
    for parent in path.ancestors().skip(1).take(missing_count.max(1)) {
        let synced = fs::File::open(parent).and_then(|directory| directory.sync_all());
        synced.with_path("sync", parent)?;
    }
    Ok(())
}

fn measure_files(directory: &Path) -> Result<u64> {
    let entries = match fs::read_dir(directory) {
        // A purge has just replaced the engine, or the store has no large value.
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(0),
        entries => entries.with_path("list", directory)?,
    };
    // A file that is deleted meanwhile counts as empty.
    let files = entries.flatten().filter_map(|entry| entry.metadata().ok());
    Ok(files.map(|metadata| metadata.len()).sum())
}

fn path_exists(path: &Path) -> Result<bool> {
    Ok(path.try_exists().with_path("access", path)?)
}

/// The N of a directory called `engine-N`.
fn parse_engine_number(name: &OsStr) -> Option<u64> {
    name.to_str()?.strip_prefix(ENGINE_PREFIX)?.parse().ok()
}
