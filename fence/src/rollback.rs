//! Detects that an older copy has replaced the store's directory.
//!
//! A copy has the same bytes, but it cannot have a file's inode number and birth time, which a
//! restart and a rename keep. The store records those of a marker file. Each change that must not
//! be undone replaces the marker, so that copying into the existing files is detected too.
//!
//! A counter file outside the directory covers what a marker cannot: a copy that predates the first
//! marker, an empty replacement, and the original directory after a copy has run in its place.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::UNIX_EPOCH;

use applyonce::Store;
use applyonce::integration::codec;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

const STATE_NAME: &str = "fence marker";
const STATE_KEY: &[u8] = b"current";
const MARKER_PREFIX: &str = "fence-marker-";
const COUNTER_FILE_EXTENSION: &str = "fence-counter";
/// The mode bit of a directory that all users share, such as `/tmp`.
const STICKY_BIT: u32 = 0o1000;

#[derive(PartialEq, Serialize, Deserialize)]
struct FileIdentity {
    inode: u64,
    created_seconds: i64,
    created_nanoseconds: i64,
}

/// The store's record of the current marker file.
#[derive(Serialize, Deserialize)]
struct Marker {
    /// The number in the file's name, which rises with each replacement.
    counter: u64,
    identity: FileIdentity,
}

pub(crate) struct RollbackDetector {
    store: Store,
    /// Holds the counter outside the store's directory.
    counter_file: Option<PathBuf>,
    replacement_lock: Mutex<()>,
    read_only_warning: Once,
}

impl RollbackDetector {
    /// Counts a restore if the store is a copy, or older than `counter_file` records.
    pub fn open(store: &Store, counter_file: Option<PathBuf>) -> Result<Self> {
        let detector = Self {
            store: store.clone(),
            counter_file,
            replacement_lock: Mutex::new(()),
            read_only_warning: Once::new(),
        };
        // A store that is open read-only, such as another user's, must get no new file.
        if let Err(error @ applyonce::Error::ReadOnly { .. }) = store.check_health() {
            return Err(error.into());
        }
        if detector.is_rolled_back()? {
            tracing::warn!(
                path = %store.path().display(),
                counter_file = ?detector.counter_file,
                "the store is a copy or has been rolled back, which counts as a restore"
            );
            store.note_restore()?;
        }
        // The last process may have stopped between a change and its `invalidate_copies`.
        detector.invalidate_copies()?;
        Ok(detector)
    }

    /// Makes every existing copy of the store detectable. Call it after a change is stored, and
    /// before the change is reported.
    pub fn invalidate_copies(&self) -> Result<()> {
        let _lock = self.replacement_lock.lock();
        let old_counters = self.list_marker_counters()?;
        let stored_counter = self.load_marker()?.map_or(0, |marker| marker.counter);
        let counter = stored_counter.max(self.read_counter_file()?).saturating_add(1);

        let path = self.build_marker_path(counter);
        let identity = create_marker(&path).map_err(Error::with_path(&path))?;
        let row = codec::encode(&Marker { counter, identity });
        self.store.set_node_state(STATE_NAME, &[(STATE_KEY.into(), Some(row))])?;

        for old_counter in old_counters.into_iter().filter(|old_counter| *old_counter != counter) {
            let old_path = self.build_marker_path(old_counter);
            fs::remove_file(&old_path).map_err(Error::with_path(&old_path))?;
        }
        sync_parent(&path).map_err(Error::with_path(&path))?;
        self.write_counter_file(counter)
    }

    fn is_rolled_back(&self) -> Result<bool> {
        let marker = self.load_marker()?;
        let stored_counter = marker.as_ref().map_or(0, |marker| marker.counter);
        // A crash in `invalidate_copies` can leave the next marker, but no later one.
        let highest_counter = self.list_marker_counters()?.into_iter().max().unwrap_or(0);
        let has_later_marker = highest_counter > stored_counter.saturating_add(1);
        if has_later_marker || self.read_counter_file()? > stored_counter {
            return Ok(true);
        }
        let Some(marker) = marker else { return Ok(false) };
        let path = self.build_marker_path(marker.counter);
        match read_identity(&path) {
            Ok(identity) => Ok(identity != marker.identity),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(true),
            Err(error) => Err(Error::with_path(&path)(error)),
        }
    }

    fn load_marker(&self) -> Result<Option<Marker>> {
        let row = self.store.node_state(STATE_NAME, STATE_KEY)?;
        row.map(|row| codec::decode(&row).ok_or_else(Error::build_corrupt_state_error)).transpose()
    }

    fn build_marker_path(&self, counter: u64) -> PathBuf {
        self.store.path().join(format!("{MARKER_PREFIX}{counter}"))
    }

    fn list_marker_counters(&self) -> Result<Vec<u64>> {
        let directory = self.store.path();
        let mut counters = Vec::new();
        for entry in fs::read_dir(directory).map_err(Error::with_path(directory))? {
            let name = entry.map_err(Error::with_path(directory))?.file_name();
            let digits = name.to_str().and_then(|name| name.strip_prefix(MARKER_PREFIX));
            counters.extend(digits.and_then(|digits| digits.parse::<u64>().ok()));
        }
        Ok(counters)
    }

    fn read_counter_file(&self) -> Result<u64> {
        let Some(path) = &self.counter_file else { return Ok(0) };
        let counter = match fs::read_to_string(path) {
            Ok(text) => text.trim().parse().map_err(io::Error::other),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(0),
            Err(error) => Err(error),
        };
        counter.map_err(Error::with_path(path))
    }

    fn write_counter_file(&self, counter: u64) -> Result<()> {
        let Some(path) = &self.counter_file else { return Ok(()) };
        let Err(error) = replace_file(path, &format!("{counter}\n")) else { return Ok(()) };
        if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) {
            self.read_only_warning.call_once(|| {
                let path = path.display();
                tracing::warn!(%path, %error, "cannot write the fence's counter file");
            });
            return Ok(());
        }
        Err(Error::with_path(path)(error))
    }
}

/// Returns `STORE_DIRECTORY.fence-counter`, or `None` if any user could create that file.
pub(crate) fn find_default_counter_file(store: &Store) -> Result<Option<PathBuf>> {
    let directory = fs::canonicalize(store.path()).map_err(Error::with_path(store.path()))?;
    let Some(parent) = directory.parent() else { return Ok(None) };
    let mode = fs::metadata(parent).map_err(Error::with_path(parent))?.mode();
    if mode & STICKY_BIT != 0 {
        return Ok(None);
    }
    Ok(Some(directory.with_added_extension(COUNTER_FILE_EXTENSION)))
}

fn create_marker(path: &Path) -> io::Result<FileIdentity> {
    // An existing file would keep an identity that some copy of the store may have recorded.
    if path.try_exists()? {
        fs::remove_file(path)?;
    }
    File::create_new(path)?.sync_all()?;
    sync_parent(path)?;
    read_identity(path)
}

/// Leaves out the device number, which can change at a reboot.
fn read_identity(path: &Path) -> io::Result<FileIdentity> {
    let metadata = fs::metadata(path)?;
    let birth_time = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let (created_seconds, created_nanoseconds) = match birth_time {
        Some(time) => (time.as_secs().cast_signed(), time.subsec_nanos().into()),
        // No copy can set the change time either, but `chown` and `chmod` alter it.
        None => (metadata.ctime(), metadata.ctime_nsec()),
    };
    Ok(FileIdentity { inode: metadata.ino(), created_seconds, created_nanoseconds })
}

fn replace_file(path: &Path, text: &str) -> io::Result<()> {
    let temporary_path = path.with_added_extension("new");
    let mut file = File::create(&temporary_path)?;
    file.write_all(text.as_bytes())?;
    file.sync_all()?;
    fs::rename(&temporary_path, path)?;
    sync_parent(path)
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.with_file_name("."))?.sync_all()
}
