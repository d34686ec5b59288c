//! A store in a directory of its own, which a test can reopen, copy and crash.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};

use applyonce::{Builder, Lmdb, Store};
use tempfile::TempDir;

/// A temporary directory; on tmpfs if that exists, so that syncs are fast.
pub fn create_temp_directory() -> TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

/// Sets buffer and segment sizes that a few transactions fill.
pub fn set_tiny_sizes(builder: Builder) -> Builder {
    builder.buffer_bytes(8 << 10).segment_bytes(512)
}

/// The engine that a test runs on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Engine {
    /// LMDB.
    Lmdb,
    /// RocksDB.
    #[cfg(feature = "rocksdb")]
    RocksDb,
}

impl Engine {
    /// The engines in this build.
    pub const ALL: &[Self] = &[
        Self::Lmdb,
        #[cfg(feature = "rocksdb")]
        Self::RocksDb,
    ];

    /// The engine's name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Lmdb => "lmdb",
            #[cfg(feature = "rocksdb")]
            Self::RocksDb => "rocksdb",
        }
    }

    /// A builder for a store on this engine.
    pub fn builder(self, path: &Path) -> Builder {
        match self {
            Self::Lmdb => Store::builder(path).engine(Lmdb::default()),
            #[cfg(feature = "rocksdb")]
            Self::RocksDb => Store::builder(path).engine(applyonce::RocksDb::default()),
        }
    }

    /// A new store with the default settings.
    pub fn open(self) -> TestStore {
        self.open_with(|builder| builder)
    }

    /// Opens a new store. `configure` is applied at each open.
    pub fn open_with(
        self,
        configure: impl Fn(Builder) -> Builder + Send + Sync + 'static,
    ) -> TestStore {
        let configure = Arc::new(configure);
        let mut node =
            TestStore { store: None, directory: create_temp_directory(), engine: self, configure };
        node.reopen();
        node
    }
}

/// A [`Store`] and its directory, which is removed on drop.
pub struct TestStore {
    store: Option<Store>,
    directory: TempDir,
    engine: Engine,
    configure: Arc<dyn Fn(Builder) -> Builder + Send + Sync>,
}

impl TestStore {
    /// The store's directory.
    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// A builder for this store, with its settings.
    pub fn builder(&self) -> Builder {
        (self.configure)(self.engine.builder(self.path()))
    }

    /// Closes the store, if it is open.
    pub fn close_store(&mut self) {
        if let Some(store) = self.store.take() {
            store.close().unwrap();
        }
    }

    /// Closes the store cleanly and opens it again.
    pub fn reopen(&mut self) {
        self.close_store();
        self.store = Some(self.builder().open().unwrap());
    }

    /// As [`reopen`](Self::reopen), with other settings from now on.
    pub fn reopen_with(&mut self, configure: impl Fn(Builder) -> Builder + Send + Sync + 'static) {
        self.configure = Arc::new(configure);
        self.reopen();
    }

    /// Reads a consistent image of the store's files.
    pub fn files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        // A checkpoint or compaction may be running. Two equal consecutive reads are consistent.
        for _ in 0..10_000 {
            if let Ok(first) = read_files(self.path())
                && let Ok(second) = read_files(self.path())
                && first == second
            {
                return first;
            }
        }
        panic!("the files in {} changed during each of 10,000 reads", self.path().display())
    }

    /// The files as a kill would leave them now, in another directory and not yet opened.
    pub fn copy(&self) -> Self {
        let directory = create_temp_directory();
        for (path, bytes) in self.files() {
            let path = directory.path().join(path.strip_prefix(self.path()).unwrap());
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        Self { store: None, directory, engine: self.engine, configure: Arc::clone(&self.configure) }
    }

    /// Simulates a crash: reopens a [`copy`](Self::copy), which replays the log after the checkpoint.
    pub fn crash(&mut self) {
        *self = self.copy();
        self.reopen();
    }

    /// The log's files with this extension, oldest first.
    pub fn log_files(&self, extension: &str) -> Vec<PathBuf> {
        let files = read_files(&self.path().join("log")).unwrap().into_keys();
        files.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
    }

    /// Whether any file of the store holds `text`, uncompressed.
    pub fn files_contain(&self, text: &str) -> bool {
        let files = self.files();
        files
            .values()
            .any(|bytes| bytes.windows(text.len()).any(|window| window == text.as_bytes()))
    }
}

impl fmt::Debug for TestStore {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("TestStore")
            .field("path", &self.path())
            .field("engine", &self.engine)
            .field("is_open", &self.store.is_some())
            .finish_non_exhaustive()
    }
}

impl Deref for TestStore {
    type Target = Store;

    fn deref(&self) -> &Store {
        self.store.as_ref().expect("the store should be open")
    }
}

fn read_files(directory: &Path) -> io::Result<BTreeMap<PathBuf, Vec<u8>>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(read_files(&path)?);
        } else {
            files.insert(path.clone(), fs::read(path)?);
        }
    }
    Ok(files)
}
